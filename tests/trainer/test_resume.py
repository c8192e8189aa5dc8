"""`transformers.Trainer`, with nothing but `apply()`."""

import itertools
import shutil
import time

import datasets
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import accelerate_dl_patch
from tests.support.data import StatefulStream, reads
from tests.support.harness import alone, messages, on_ranks, outcome, rank
from tests.support.trainer import pack, pad_and_mask, shuffled, stream, table, tokenize, train

transformers = pytest.importorskip("transformers")
from transformers import Trainer  # noqa: E402

pytestmark = pytest.mark.matrix


# Transformers 4 takes the batch size from the checkpoint.
RESIZES = [((1, 2), (2, 3)), ((2, 2), (3, 1)), ((4, 3), (1, 2))]
if transformers.__version__.startswith("4."):
    RESIZES = [((1, 4), (2, 4)), ((2, 2), (3, 2)), ((4, 3), (1, 3))]


class Endless(StatefulStream):
    def __iter__(self):
        while True:
            self.done += 1
            yield tokenize({"id": self.done})


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(DataLoader(self.train_dataset, 3, shuffle=True, collate_fn=pad_and_mask))


ACCUMULATE = {"gradient_accumulation_steps": 3}
PERSISTENT = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}
CASES = {
    "map-style": (1, table, {"per_device_train_batch_size": 9}),
    "map-style, by epochs": (2, table, {"max_steps": -1, "num_train_epochs": 3, **ACCUMULATE}),
    "map-style, workers": (
        1,
        table,
        {**PERSISTENT, **ACCUMULATE, "eval_strategy": "steps", "eval_steps": 4},
    ),
    "own loader": (3, table, {"kind": OwnLoader}),
    "evaluation by steps": (2, shuffled, {"eval_strategy": "steps", "eval_steps": 2, "per_device_train_batch_size": 4}),
    "evaluation by epochs": (1, table, {"eval_strategy": "epoch", "per_device_train_batch_size": 11}),
    "evaluation by passes": (1, shuffled, {"eval_strategy": "epoch", "per_device_train_batch_size": 11}),
    "saved by passes": (
        1,
        shuffled,
        {"eval_strategy": "epoch", "save_strategy": "epoch", **ACCUMULATE, "max_steps": 30},
    ),
    "stream, later passes": (2, shuffled, ACCUMULATE),
    "stream, workers": (3, shuffled, {"dataloader_num_workers": 2}),
    "stream, sharded": (3, shuffled, {"accelerator_config": {"dispatch_batches": False}}),
    "packed": (1, lambda: shuffled().map(pack, batched=True, batch_size=7), ACCUMULATE),
    "interleaved": (2, lambda: datasets.interleave_datasets([shuffled(), stream(20, 44)], [0.7, 0.3], seed=2), {}),
    "endless": (2, lambda: Endless(0), ACCUMULATE),
}


@pytest.mark.parametrize("case", CASES)
def test_every_checkpoint_resumes_to_the_same_weights(case, tmp_path):
    world, data, options = CASES[case]
    whole = on_ranks(world, lambda: train(tmp_path / "whole", data, **options))
    checkpoints = sorted((tmp_path / "whole").glob("checkpoint-*"), key=lambda path: int(path.name[11:]))[:-1]
    checkpoints = checkpoints[:: 3 if "workers" in case else 1]
    assert len(checkpoints) > 2
    unsaved = options | {"save_strategy": "no"}
    resumed = on_ranks(world, lambda: [train(tmp_path / "again", data, each, **unsaved) for each in checkpoints])
    for wanted, results in zip(whole, resumed, strict=True):
        for checkpoint, result in zip(checkpoints, results, strict=True):
            assert result["seen"] == wanted["seen"][-len(result["seen"]) :], checkpoint.name
            assert result["weights"] == wanted["weights"], checkpoint.name


LONG = {
    "map-style": (
        2,
        lambda: datasets.Dataset.from_dict({"id": range(900)}).with_transform(
            lambda rows: {"tokens": [tokenize({"id": index})["tokens"] for index in rows["id"]]}
        ),
        {},
    ),
    "shuffled, packed, workers": (
        1,
        lambda: stream(900).shuffle(seed=1, buffer_size=8).map(pack, batched=True, batch_size=7),
        {"dataloader_num_workers": 2},
    ),
    "interleaved, later pass": (
        2,
        lambda: datasets.interleave_datasets([stream(200), stream(200)]),
        {"eval_strategy": "steps", "eval_steps": 1000},
    ),
    "endless, accumulated": (3, lambda: Endless(0), ACCUMULATE),
}


@pytest.mark.parametrize("case", LONG)
@pytest.mark.thorough
def test_what_is_read_again_does_not_grow_with_the_step(case, tmp_path):
    world, data, options = LONG[case]
    on_ranks(world, lambda: train(tmp_path, data, max_steps=120, save_steps=40, **options))

    def one_more_step(step):
        train(tmp_path / "again", data, tmp_path / f"checkpoint-{step}", max_steps=step + 1, **options)

    for step in (40, 120):
        reads.reset()
        on_ranks(world, one_more_step, step)
        assert 0 < reads.count - 5 * world <= 40 * 2 * world


@pytest.mark.parametrize(
    "data", [lambda: table(60), lambda: stream(60).shuffle(seed=1, buffer_size=8)], ids=["map-style", "stream"]
)
@pytest.mark.parametrize(("before", "after"), RESIZES, ids=str)
def test_another_world_size_and_batch_size_finishes_the_epoch(data, before, after, tmp_path):
    def run(batch, resume):
        sized = {"max_steps": -1, "num_train_epochs": 1}
        steps = 3 + (60 - 3 * before[0] * before[1]) // (after[0] * after[1])
        limit = {"max_steps": steps} if isinstance(data(), IterableDataset) else sized
        return train(tmp_path / str(bool(resume)), data, resume, per_device_train_batch_size=batch, **limit)["seen"]

    first = [seen[: 3 * before[1]] for seen in on_ranks(before[0], run, before[1], None)]
    rest = on_ranks(after[0], run, after[1], tmp_path / "False" / "checkpoint-3")
    assert sorted(itertools.chain(*first, *rest)) == list(range(60))


def test_the_position_is_on_disk_before_older_checkpoints_are_deleted(tmp_path):
    def run():
        remove, found = shutil.rmtree, []

        def look_first(path, *args, **kwargs):
            found.append(sorted(each.name for each in (tmp_path / f"checkpoint-{len(found) + 2}").glob("dl_*")))
            remove(path, *args, **kwargs)

        shutil.rmtree = look_first
        if rank() == 1:
            save = torch.save
            torch.save = lambda *args, **kwargs: (time.sleep(0.2), save(*args, **kwargs))
        train(tmp_path, shuffled, max_steps=3, save_total_limit=1)
        return found

    records = ["dl_complete_rank0.json", "dl_complete_rank1.json"]
    assert on_ranks(2, run)[0] == [[*records, "dl_position_0_rank0.bin", "dl_position_0_rank1.bin"]] * 2


def test_an_unfinished_checkpoint_is_refused_or_passed_over(tmp_path):
    whole = alone(train, tmp_path, shuffled)
    (tmp_path / "checkpoint-12" / "trainer_state.json").unlink()
    (tmp_path / "checkpoint-11" / "dl_complete_rank0.json").unlink()
    assert "is incomplete" in alone(outcome, train, tmp_path, shuffled, tmp_path / "checkpoint-11")
    assert alone(train, tmp_path, shuffled, True) == {"weights": whole["weights"], "seen": whole["seen"][20:]}


def test_ignore_data_skip_and_save_only_model_keep_their_meaning(tmp_path):
    whole = alone(train, tmp_path, stream)
    restarted = alone(
        lambda: train(
            tmp_path / "again", stream, tmp_path / "checkpoint-4", ignore_data_skip=True, save_only_model=True
        )
    )
    assert restarted["seen"] == whole["seen"][:16]
    assert list((tmp_path / "again").glob("checkpoint-*"))
    assert not list((tmp_path / "again").glob("*/dl_*"))


def test_checkpoints_pass_between_stock_and_the_patch(tmp_path, capfd):
    stock = alone(train, tmp_path / "stock", stream, patched=False)
    assert alone(train, tmp_path / "patched", stream) == stock

    def resume(name):
        with messages() as heard:
            return train(tmp_path / "again", stream, tmp_path / name / "checkpoint-4"), heard

    wanted, _ = alone(resume, "stock", patched=False)
    assert alone(resume, "patched", patched=False)[0] == wanted
    result, heard = alone(resume, "stock")
    assert result == wanted
    assert "written without accelerate_dl_patch" in heard[0]
    assert "Replaying" in capfd.readouterr().err


def test_a_trainer_whose_hooks_do_not_fit_is_left_alone():
    def run():
        del Trainer.get_batch_samples
        original = Trainer.train
        with messages() as heard:
            accelerate_dl_patch.apply()
        return Trainer.train is original, accelerate_dl_patch.status().applied, heard

    untouched, accelerate_is_patched, heard = alone(run, patched=False)
    assert untouched
    assert accelerate_is_patched
    assert "has no get_batch_samples" in heard[0]
