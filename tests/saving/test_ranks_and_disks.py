"""Which ranks save and load, and on which disks."""

import errno
import os
import shutil
from itertools import islice
from pathlib import Path

import datasets
import pytest
from accelerate.utils import ProjectConfiguration
from torch.utils.data import DataLoader

import accelerate_dl_patch
from accelerate_dl_patch import already_sharded, latest_checkpoint
from tests.support.data import StatefulStream
from tests.support.harness import (
    Script,
    alone,
    loads_without_a_random_state,
    make_accelerator,
    on_own_node,
    on_ranks,
    outcome,
    rank,
    warnings_in,
)
from tests.support.loaders import ALL
from tests.support.saves import CUT, saving

pytestmark = pytest.mark.matrix


def own_part(edges=(0, 24, 48)):
    return already_sharded(DataLoader(StatefulStream(edges[rank() + 1], edges[rank()]), 3))


def by_file():
    rows = datasets.Dataset.from_dict({"id": range(48)}).to_iterable_dataset(4)
    return accelerate_dl_patch.shard(DataLoader(rows.shuffle(seed=1, buffer_size=5), 3), rank(), 2)


def rests(logs, fields=4):
    return [[entry[:fields] for entry in log if entry[0] > CUT] for log in logs]


@pytest.mark.parametrize("style", ["stateful", "skip"])
@pytest.mark.parametrize(
    ("loader", "dispatch"),
    [(lambda: ALL["augmented"](num_workers=1), False), (ALL["in place"], False), (ALL["stateful iterator"], True)],
    ids=["workers", "own sampler", "dispatched"],
)
@loads_without_a_random_state
def test_the_main_process_alone_may_save(loader, dispatch, style, tmp_path):
    script = Script(loader, 2, style, {"dispatch_batches": dispatch}, describe=lambda batch: str(batch)[:40])
    whole = on_ranks(2, lambda: script.run(save=saving(lambda: tmp_path, [0])))
    resumed, told = zip(*on_ranks(2, warnings_in, script.run, tmp_path, CUT), strict=True)
    assert (list(resumed), told) == (rests(whole), ([], []))


@loads_without_a_random_state
def test_ranks_with_their_own_seeds_keep_their_samples_and_do_not_share_their_draws(tmp_path):
    script = Script(ALL["drop last"], 2, seed_by_rank=True)
    whole = on_ranks(2, lambda: script.run(save=saving(lambda: tmp_path, [0])))
    (first, _), (second, (warning,)) = on_ranks(2, warnings_in, script.run, tmp_path, CUT)
    assert rests([first, second], 3) == rests(whole, 3)
    assert first[0][3] != second[0][3]
    assert "save on all ranks" in warning


@pytest.mark.parametrize("loader", [by_file, lambda: own_part((0, 45, 48))], ids=["even", "rebalanced"])
@loads_without_a_random_state
def test_a_split_stream_without_its_file_is_replayed_with_one_warning(loader, tmp_path):
    script = Script(loader, 2, epochs=1)
    whole = on_ranks(2, lambda: script.run(save=saving(lambda: tmp_path, [0], (0, 3))))
    results = on_ranks(2, warnings_in, script.run, tmp_path, (0, 3))
    assert [[entry[:3] for entry in log] for log, _ in results] == [[entry[:3] for entry in log[3:]] for log in whole]
    assert ["read again up to step 3" in warning for warning in results[1][1]] == [True]


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("loader", [ALL["augmented"], lambda: own_part((0, 45, 48))], ids=["indexed", "split"])
@loads_without_a_random_state
def test_a_disk_per_node_even_if_the_nodes_come_back_under_other_ranks(loader, swapped, tmp_path):
    script = Script(loader, 2, seed_by_rank=True)
    whole = on_ranks(2, lambda: script.run(save=saving(lambda: on_own_node(tmp_path))))
    assert on_ranks(2, lambda: script.run(on_own_node(tmp_path, swapped), CUT)) == rests(whole)


def automatic(root, swapped=False):
    project = ProjectConfiguration(str(on_own_node(root, swapped)), automatic_checkpoint_naming=True)
    accelerator = make_accelerator(True, project_config=project)
    return accelerator, iter(accelerator.prepare(DataLoader(range(40))))


@loads_without_a_random_state
def test_ranks_agree_on_the_newest_checkpoint_and_numbering_goes_on(tmp_path):
    def first_run():
        accelerator, batches = automatic(tmp_path)
        for _ in islice(batches, 3):
            accelerator.save_state()

    def next_run():
        accelerator, batches = automatic(tmp_path, swapped=True)
        latest = latest_checkpoint(Path(accelerator.project_dir, "checkpoints"))
        accelerator.load_state(None)
        batch = next(batches).item()
        accelerator.save_state()
        return Path(latest).name, batch, accelerator.save_iteration

    on_ranks(2, first_run)
    # The kill came after rank 1 had written its record, and in the next save before anyone had.
    (tmp_path / "node0/checkpoints/checkpoint_1/dl_complete_rank0.json").write_text("{")
    for record in tmp_path.glob("*/checkpoints/checkpoint_2/dl_complete*"):
        record.unlink()
    assert on_ranks(2, next_run) == [("checkpoint_1", 4, 3), ("checkpoint_1", 5, 3)]


@loads_without_a_random_state
def test_a_complete_checkpoint_is_not_overwritten_and_one_nodes_copy_loads(tmp_path):
    def save():
        accelerator, batches = automatic(tmp_path)
        next(batches)
        return outcome(accelerator.save_state)

    def load():
        accelerator, batches = automatic(tmp_path)
        accelerator.load_state(None)
        return next(batches).item()

    assert on_ranks(2, save) == ["no error"] * 2
    assert all("exists already" in error for error in on_ranks(2, save))
    shutil.rmtree(tmp_path / "node1")
    shutil.copytree(tmp_path / "node0", tmp_path / "node1")
    assert on_ranks(2, load) == [2, 3]


def test_a_mount_without_rename_delete_or_fsync(tmp_path):
    def refuse(*args, **kwargs):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def save_twice():
        os.rename = os.replace = os.fsync = os.unlink = Path.unlink = refuse
        return script.run(save=lambda accelerator, cut: cut in ((0, 1), CUT) and accelerator.save_state(tmp_path))

    script = Script(ALL["augmented"])
    whole = alone(save_twice)
    assert [alone(script.run, tmp_path, CUT)] == rests([whole])


def test_a_copy_counts_only_once_it_has_been_synced_after_the_save(tmp_path):
    def sync(*_):
        shutil.copytree(tmp_path / "local", tmp_path / "bucket", dirs_exist_ok=True)

    def run():
        accelerator = make_accelerator()
        accelerator.prepare(DataLoader(range(8)))
        found = [latest_checkpoint(tmp_path / "bucket")]
        accelerator.register_save_state_pre_hook(sync)
        for step in (9, 10):
            accelerator.save_state(tmp_path / "local" / f"checkpoint-{step}")
            found.append(latest_checkpoint(tmp_path / "bucket"))
        sync()
        for stray in ("dl_position_0_rank0.bin.tmp", "dl_position_unfinished_rankX", "dl_position_0_rank7.bin"):
            (tmp_path / "bucket" / "checkpoint-10" / stray).touch()
        (tmp_path / "bucket" / "logs-99").mkdir()
        accelerator.load_state(latest_checkpoint(tmp_path / "bucket"))
        return [path and Path(path).name for path in (*found, latest_checkpoint(tmp_path / "bucket"))]

    assert alone(run) == [None, None, "checkpoint-9", "checkpoint-10"]


def test_the_main_process_alone_may_load(tmp_path):
    def run():
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(DataLoader(range(8)))
        accelerate_dl_patch.apply(timeout=1.5)
        for batch in loader:
            if accelerator.is_main_process and batch == 2:
                accelerator.save_state(tmp_path)
        if accelerator.is_main_process:
            accelerator.load_state(tmp_path)
        accelerator.wait_for_everyone()
        return loader.state_dict()["step"]

    assert on_ranks(2, run) == [2, 4]


@pytest.mark.parametrize("is_automatic", [False, True])
def test_the_main_process_alone_may_try_a_checkpoint_that_is_not_there(is_automatic, tmp_path):
    def run():
        project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=is_automatic)
        accelerator = make_accelerator(project_config=project)
        loader = accelerator.prepare(DataLoader(range(8)))
        if accelerator.is_main_process:
            with pytest.raises((ValueError, FileNotFoundError)):  # stock's, on which a script starts a new run
                accelerator.load_state(None if is_automatic else tmp_path / "none")
        accelerator.wait_for_everyone()
        return len(list(loader))

    assert on_ranks(2, run, timeout=40) == [4, 4]
