"""Trainer when its checkpoints are copied, its disks differ, or its data and hardware change."""

import itertools
import json
import os
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import accelerate_dl_patch
from accelerate_dl_patch import PatchError
from accelerate_dl_patch.trainer.resume_step import Budget, EpochAndStep, OverriddenStep
from tests.support.harness import alone, needs_accelerate, on_own_node, on_ranks, outcome, warnings_in
from tests.support.trainer import make_trainer, pad_and_mask, shuffled, stream, table, train

pytest.importorskip("transformers")
from transformers import Trainer, TrainerCallback, TrainingArguments

pytestmark = pytest.mark.matrix
pads_any_batch_sampler = needs_accelerate("1.16")  # Older versions refuse one without a batch size.
BY_EPOCHS = {"max_steps": -1, "num_train_epochs": 2}


def weights(results):
    return [result["weights"] for result in results]


def test_a_copy_that_is_taken_in_on_save_loads(tmp_path):
    class Uploads(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            if state.is_world_process_zero and state.global_step == 5:
                shutil.copytree(f"{args.output_dir}/checkpoint-5", tmp_path / "copy")

    whole = on_ranks(2, lambda: train(tmp_path / "run", shuffled, callbacks=[Uploads()]))
    assert weights(on_ranks(2, train, tmp_path / "again", shuffled, tmp_path / "copy")) == weights(whole)


def test_a_subclass_that_skips_a_save_leaves_no_folder(tmp_path):
    class EveryFifth(Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            if self.state.global_step % 5 == 0:
                super()._save_checkpoint(*args, **kwargs)

    on_ranks(2, lambda: train(tmp_path, table, kind=EveryFifth))
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-10", "checkpoint-5"]


@pytest.mark.parametrize("swapped", [False, True])
def test_with_a_disk_per_node_the_newest_checkpoint_is_taken(swapped, tmp_path):
    def run(resume):
        return train(
            on_own_node(tmp_path, swapped and bool(resume)), shuffled, resume, save_steps=5, save_on_each_node=True
        )

    whole = on_ranks(2, run, None)
    for last in tmp_path.glob("*/checkpoint-12"):
        shutil.rmtree(last)
    assert on_ranks(2, run, True) == [{"weights": each["weights"], "seen": each["seen"][20:]} for each in whole]


def test_a_callback_that_draws_after_the_epoch_is_called_again(tmp_path):
    class Predicts(TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            torch.rand(3)

    run = partial(train, callbacks=[Predicts()], per_device_train_batch_size=11, **BY_EPOCHS)
    whole = alone(run, tmp_path, table)
    assert alone(run, tmp_path / "again", table, tmp_path / "checkpoint-4")["weights"] == whole["weights"]


@pads_any_batch_sampler
def test_a_batch_sampler_that_yields_less_than_its_length_keeps_the_number_of_steps(tmp_path):
    class Short:
        def __len__(self):
            return 16

        def __iter__(self):
            return ([first, first + 1] for first in range(0, 26, 2))

    class WithShort(Trainer):
        def get_train_dataloader(self):
            loader = DataLoader(self.train_dataset, batch_sampler=Short(), collate_fn=pad_and_mask)
            return self.accelerator.prepare(loader)

    def run(resume):
        options = {"max_steps": -1, "num_train_epochs": 3, "accelerator_config": {"even_batches": False}}
        trainer = make_trainer(tmp_path, table, WithShort, **options)
        trainer.accelerator.even_batches = True
        trainer.train(resume)
        return trainer.state.max_steps, [weight.tolist() for weight in trainer.model.parameters()]

    whole = on_ranks(2, run, None)
    assert whole[0][0] == 24
    assert on_ranks(2, run, str(tmp_path / "checkpoint-8")) == whole


def test_data_may_change_between_epochs(tmp_path):
    run = partial(train, per_device_train_batch_size=4, **BY_EPOCHS)
    alone(run, tmp_path, partial(table, 20))
    seen = alone(run, tmp_path / "again", partial(table, 32), tmp_path / "checkpoint-5")["seen"]
    assert sorted(seen) == list(range(32))


def test_data_that_changes_in_an_epoch_is_refused_or_starts_it_again(tmp_path):
    def resume(on_mismatch):
        accelerate_dl_patch.apply(on_mismatch=on_mismatch)
        return train(tmp_path / "again", partial(table, 32), tmp_path / "checkpoint-7", **options)["seen"]

    options = {"per_device_train_batch_size": 4, **BY_EPOCHS}
    alone(lambda: train(tmp_path, partial(table, 20), **options))
    assert "ignore_data_skip" in alone(outcome, resume, "raise")
    seen, (warning,) = alone(warnings_in, resume, "restart")
    assert sorted(seen) == list(range(32))
    assert "starts again" in warning


@needs_accelerate("1.12")  # which splits a stream by file
@pytest.mark.parametrize(("before", "after"), [(2, 4), (4, 1)])
def test_a_split_stream_finishes_its_epoch_on_other_ranks(before, after, tmp_path):
    def run(steps, resume):
        options = {"accelerator_config": {"dispatch_batches": False}, "max_steps": steps, "save_steps": 4}
        return train(tmp_path, lambda: stream(64).shuffle(seed=1, buffer_size=8), resume, **options)["seen"]

    first = on_ranks(before, run, 4, None)
    rest = on_ranks(after, run, 4 + (64 - 8 * before) // (2 * after), True)
    assert sorted(itertools.chain(*first, *rest)) == list(range(64))


def with_lengths():
    return [row | {"input_ids": row["tokens"]} for row in table(60)]


needs_strategies = pytest.mark.skipif(
    not hasattr(TrainingArguments, "train_sampling_strategy"), reason="new in transformers 5"
)


@needs_strategies
@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 1)])
@pads_any_batch_sampler
def test_batch_rebalance_on_other_ranks_is_refused_on_every_rank(before, after, tmp_path):
    run = partial(train, tmp_path, with_lengths, train_sampling_strategy="batch_rebalance", max_steps=4, save_steps=3)
    on_ranks(before, run)
    errors = on_ranks(after, outcome, run, tmp_path / "checkpoint-3")
    assert all(error.startswith("CheckpointError") and "ignore_data_skip" in error for error in errors), errors


@needs_strategies
def test_group_by_length_with_another_accumulation_is_told(tmp_path):
    run = partial(train, tmp_path, with_lengths, train_sampling_strategy="group_by_length", max_steps=4, save_steps=3)
    alone(run)
    _, (warning,) = alone(warnings_in, partial(run, tmp_path / "checkpoint-3", gradient_accumulation_steps=2))
    assert "as group_by_length's does" in warning


def test_a_trainer_that_finds_its_place_in_an_unknown_way_is_an_error():
    with pytest.raises(PatchError, match="set_initial_training_values returned"):
        Budget(("three", None, 8, 24))
    step = OverriddenStep(7, EpochAndStep(epoch=2, steps=1))
    with pytest.raises(PatchError, match="does not find its place by dividing"):
        step.check_obeyed(steps_per_epoch=5)
    assert (step // 5, step % 5) == (2, 1)
    step.check_obeyed(steps_per_epoch=5)


def test_the_number_of_steps_may_be_numpys(tmp_path):
    run = partial(train, tmp_path, table, max_steps=np.int64(3), save_strategy="no")
    assert alone(warnings_in, run) == (alone(run, patched=False), [])


def test_a_trainer_whose_budget_is_not_understood_trains_and_resumes_as_stock(tmp_path):
    class ReturnsAList(Trainer):
        def set_initial_training_values(self, *args, **kwargs):
            return list(super().set_initial_training_values(*args, **kwargs))

    def run(name, step):
        resume = step and tmp_path / name / f"checkpoint-{step}"
        return train(tmp_path / name, table, resume, kind=ReturnsAList, max_steps=3)

    for step in (None, 2):
        result, (warning,) = alone(warnings_in, run, "patched", step)
        assert result == alone(run, "stock", step, patched=False)
        assert "saves and resumes as stock does" in warning


def _by_islice(self, dataloader, num_batches):
    return itertools.islice(dataloader, num_batches, None)


def _by_next(self, dataloader, num_batches):
    batches = iter(dataloader)
    for _ in range(num_batches):
        next(batches)
    return batches


def _by_a_new_loader(self, dataloader, num_batches):
    rest = self.train_dataset[2 * num_batches :]
    return self.accelerator.prepare(DataLoader(rest, 2, collate_fn=pad_and_mask))


def _by_an_offset(self, dataloader, num_batches):
    self.sampler.first = 2 * num_batches
    return dataloader


class _From:
    def __init__(self):
        self.first = 0

    def __len__(self):
        return 44

    def __iter__(self):
        first, self.first = self.first, 0
        return iter(range(first, 44))


class _InOrder(Trainer):
    def get_train_dataloader(self):
        self.sampler = _From()
        return self.accelerator.prepare(
            DataLoader(self.train_dataset, 2, sampler=self.sampler, collate_fn=pad_and_mask)
        )


@pytest.mark.skipif(not hasattr(Trainer, "get_resumed_dataloader"), reason="new in transformers 5")
@pytest.mark.parametrize(
    "override", [_by_islice, _by_next, _by_a_new_loader, _by_an_offset, lambda self, dataloader, _: dataloader]
)
def test_an_override_of_get_resumed_dataloader_skips_once_from_checkpoint_to_checkpoint(override, tmp_path):
    options = {"kind": type("Own", (_InOrder,), {"get_resumed_dataloader": override}), "gradient_accumulation_steps": 3}
    whole = alone(lambda: train(tmp_path, table, **options))["seen"]
    for step in (2, 7, 8, 10):  # Each run overwrites the later checkpoints. The epoch's last step is the eighth.
        seen = alone(lambda step=step: train(tmp_path, table, tmp_path / f"checkpoint-{step}", **options))["seen"]
        assert seen == whole[6 * step - 4 * (step >= 8) :]


@pytest.mark.parametrize(("data", "edited"), [(table, 5), (table, 1), (table, 22), (table, 24), (shuffled, 5)])
def test_a_global_step_that_the_user_has_edited_counts(data, edited, tmp_path):
    whole = alone(lambda: train(tmp_path, data, max_steps=26, save_steps=3))["seen"]
    path = tmp_path / "checkpoint-3" / "trainer_state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"global_step": edited}))
    assert alone(lambda: train(tmp_path, data, path.parent, max_steps=26, save_steps=3))["seen"] == whole[2 * edited :]
