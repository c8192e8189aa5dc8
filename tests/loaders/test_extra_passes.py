"""Peeks, evaluations and rollbacks, before the training loop and inside it."""

from itertools import islice

import pytest
import torch
from accelerate.utils import set_seed
from torch.utils.data import (
    DataLoader,
)

from accelerate_dl_patch.state import rng
from tests.support.harness import (
    alone,
    make_accelerator,
    messages,
    outcome,
    plain,
    straight_and_resumed,
)
from tests.support.loaders import ALL


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("capped", [False, True])
def test_evaluating_before_the_checkpoint_at_an_epochs_end(stateful, capped, tmp_path):
    def script(save, load):
        accelerator = make_accelerator(stateful)
        torch.manual_seed(0)
        train, evaluation = accelerator.prepare(DataLoader(range(8), shuffle=True), DataLoader(range(6)))
        if load:
            accelerator.load_state(load)
        seen = []
        for epoch in range(bool(load), 3):
            evaluation.set_epoch(0)
            seen.append([plain(batch) for batch in (*train, *islice(evaluation, 3 if capped else None))])
            if save and epoch == 0:
                accelerator.save_state(save)
        return seen[-2:]

    straight, resumed = straight_and_resumed(script, tmp_path)
    assert resumed == straight


@pytest.mark.parametrize("stateful", [False, True])
def test_rolling_back_from_inside_the_loop(stateful, tmp_path):
    def run():
        accelerator, seen = make_accelerator(stateful), []
        loader = accelerator.prepare(DataLoader(range(9), shuffle=True))
        for step, batch in enumerate(loader, 1):
            seen.append(batch.item())
            if step == 2:
                accelerator.save_state(tmp_path)
            if step == 9:
                accelerator.load_state(tmp_path)
                break
        next(iter(loader))  # A look at one batch does not use the position up.
        return seen[2:], [batch.item() for batch in (loader if stateful else accelerator.skip_first_batches(loader, 2))]

    wanted, again = alone(run)
    assert again == wanted


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("loaded_at", [6, 8, 11])
@pytest.mark.parametrize("name", ["in place", "stateful"])
def test_a_training_loop_that_goes_on_after_a_load_keeps_its_data(name, loaded_at, stateful, tmp_path):
    def run(loads):
        accelerator = make_accelerator(stateful)
        set_seed(0)
        loader = accelerator.prepare(ALL[name]())
        weight = torch.ones(1, requires_grad=True)
        seen = []
        with messages() as heard:
            for _ in range(4):
                for batch in loader:
                    accelerator.backward(weight.sum())
                    if len(seen) == 2:
                        accelerator.save_state(tmp_path)
                    if len(seen) == loaded_at and loads:
                        draws = rng.capture()
                        accelerator.load_state(tmp_path)
                        rng.restore(draws)  # What is compared is the loader alone.
                        seen.append(None)
                        continue
                    state = loader.state_dict()
                    seen.append((plain(batch), state["epoch"], state["step"]))
        return seen, heard

    wanted, _ = alone(run, False)
    wanted[loaded_at] = None
    seen, (warning,) = alone(run, True)
    assert seen == wanted
    assert "loaded inside the training loop" in warning


def test_a_whole_pass_inside_the_loop_does_not_move_the_position():
    def run():
        loader, positions = make_accelerator().prepare(DataLoader(range(5))), []
        for step, _ in enumerate(loader, 1):
            if step == 2:
                list(loader)
            positions.append((loader.state_dict()["epoch"], loader.state_dict()["step"]))
        return positions

    assert alone(run) == [(0, step) for step in range(1, 6)]


def test_a_look_at_the_data_before_the_first_checkpoint_costs_no_batch(tmp_path):
    def script(save, load):
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(DataLoader(range(12), 2, shuffle=True))
        next(iter(loader))
        loader.set_epoch(0)
        accelerator.save_state(save) if save else accelerator.load_state(load)
        return [batch.tolist() for batch in loader]

    straight, resumed = straight_and_resumed(script, tmp_path)
    assert len(straight) == 6
    assert resumed == straight


def test_one_step_after_a_resume_is_no_look_if_the_next_epoch_follows():
    def run():
        loader = make_accelerator(stateful=True).prepare(DataLoader(range(12), 2))
        list(islice(loader, 4))
        loader.load_state_dict(loader.state_dict())
        next(iter(loader))
        loader.set_epoch(1)
        return [loader.state_dict()[key] for key in ("epoch", "step")]

    assert alone(run) == [1, 0]


def test_an_iterator_left_over_from_a_look_does_not_hold_the_position():
    def run():
        loader = make_accelerator().prepare(DataLoader(range(5)))
        look = iter(loader)
        next(look)
        list(loader)
        return loader.state_dict()["_iterator_finished"], loader.iteration

    assert alone(run) == (True, 1)


@pytest.mark.parametrize("leave", ["break", "exception"])
def test_a_broken_off_evaluation_does_not_hide_the_last_gradient_sync(leave):
    def run():
        accelerator = make_accelerator(gradient_accumulation_steps=4)
        model, train, evaluation = accelerator.prepare(
            torch.nn.Linear(1, 1), DataLoader(range(6)), DataLoader(range(6))
        )

        def evaluate():
            for _ in evaluation:
                if leave == "break":
                    break
                raise KeyError

        syncs = []
        for _ in train:
            outcome(evaluate)
            next(iter(train))
            with accelerator.accumulate(model):
                syncs.append(accelerator.sync_gradients)
        return syncs, accelerator.gradient_state.in_dataloader

    syncs, still_active = alone(run)
    assert syncs[-1]
    assert not still_active


def test_a_broken_off_evaluation_starts_over_after_a_resume_too(tmp_path):
    def run(resume):
        accelerator = make_accelerator(stateful=True)
        train, evaluation = accelerator.prepare(DataLoader(range(6)), DataLoader(range(6)))
        if resume:
            accelerator.load_state(tmp_path)
        for batch in train:
            seen = batch.item(), next(iter(evaluation)).item()
            accelerator.save_state(tmp_path)
            return seen

    assert [alone(run, False), alone(run, True)] == [(0, 0), (1, 0)]
