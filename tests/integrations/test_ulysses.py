"""Sequence parallelism, which makes several micro-batches of each batch."""

import pytest
import torch
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

from tests.support.harness import alone, make_accelerator, messages

# Wrappers around the loader


class Halving:
    """Has the attributes and the behaviour of DeepSpeed's adapter for sequence parallelism, on one rank."""

    def __init__(self, loader):
        self.dl = loader
        self.iter = iter(loader)
        self.micro_batches = []

    def __len__(self):
        return 2 * len(self.dl)

    def __iter__(self):
        return self

    def __next__(self):
        if not self.micro_batches:
            batch = next(self.iter, None)
            if batch is None:
                self.iter = iter(self.dl)
                raise StopIteration
            self.micro_batches = [{key: rows[half::2] for key, rows in batch.items()} for half in (0, 1)]
        return self.micro_batches.pop(0)


def test_a_skip_counts_the_micro_batches_of_ulysses(tmp_path):
    def run(done=None):
        accelerator = make_accelerator()
        set_seed(0)
        adapter = Halving(accelerator.prepare(DataLoader([{"id": n} for n in range(8)], 2, shuffle=True)))
        if done is not None:
            accelerator.load_state(tmp_path / str(done))
        seen = []
        with messages() as heard:
            for loader in (adapter if done is None else accelerator.skip_first_batches(adapter, done), adapter):
                for batch in loader:
                    accelerator.backward(torch.ones((), requires_grad=True))
                    seen.append(batch["id"].item())
                    if done is None:
                        accelerator.save_state(tmp_path / str(len(seen)))
        return seen, [message for message in heard if not message.startswith("Resuming")]

    whole, _ = alone(run)
    assert alone(lambda: [run(done) for done in range(1, 9)]) == [(whole[done:], []) for done in range(1, 9)]


def test_trainer_under_ulysses_is_exact_between_batches_and_warns_inside_one(tmp_path):
    pytest.importorskip("transformers", "5.0")
    from tests.support import trainer as helpers

    class SequenceParallel(helpers.Trainer):
        def get_sp_size(self):
            return 2

        def _prepare_for_training(self, *args):
            model, loader = super()._prepare_for_training(*args)
            return model, Halving(loader)

    def run(step=None):
        options = {"max_steps": 14, "save_strategy": "no" if step else "steps"}
        trainer = helpers.make_trainer(tmp_path, lambda: helpers.table(6), SequenceParallel, **options)
        with messages() as heard:
            trainer.train(step and str(tmp_path / f"checkpoint-{step}"))
        return trainer.model.seen, trainer.model.layers[0].weight.tolist(), " ".join(heard)

    whole, weights, _ = alone(run)
    assert sorted(whole[:6]) == sorted(whole[6:12]) == list(range(6))
    assert len(whole) == 14
    *between, inside = alone(lambda: [run(step) for step in (2, 6, 8, 3)])
    assert [each[:2] for each in between] == [(whole[step:], weights) for step in (2, 6, 8)]
    assert not any("middle of a batch" in each[2] for each in between)
    assert inside[0][:8] == whole[4:12]
    assert "leaves out the last 1 of this one" in inside[2]
