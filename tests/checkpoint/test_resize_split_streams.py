"""A stream that is split over ranks and workers resumes in mid-epoch on other hardware."""

import json
import random
import shutil
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

import datasets
import pytest
from accelerate.utils import set_seed
from datasets.distributed import split_dataset_by_node
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

import accelerate_dl_patch
from accelerate_dl_patch import already_sharded
from tests.support.data import SelfShufflingStream, StatefulStream, Stream, noisy_collate, reads
from tests.support.format_cases import CUT, rest_of, shuffled_rows
from tests.support.harness import (
    Script,
    alone,
    make_accelerator,
    needs_accelerate,
    on_ranks,
    outcome,
    rank,
    thorough_except,
    warnings_in,
    world_size,
)
from tests.support.paths import FIXTURES, ROOT

pytestmark = [pytest.mark.matrix, needs_accelerate("1.12")]  # which splits a stream by file
SIZE = 156


def table(first=0, size=SIZE, files=12):
    return datasets.Dataset.from_dict({"id": range(first, first + size)}).to_iterable_dataset(files)


def shuffled():
    return table().map(reads.note).shuffle(seed=1, buffer_size=7)


def by_node(stream):
    return split_dataset_by_node(stream, rank(), world_size())


class Buffers(IterableDataset):
    """A user's wrapper with a shuffle buffer of its own, which draws from the global generator."""

    def __init__(self, inner):
        self.inner, self.buffer = inner, []

    def __iter__(self):
        for row in self.inner:
            self.buffer.append(row)
            if len(self.buffer) > 3:
                yield self.buffer.pop(random.randrange(4))
        while self.buffer:
            yield self.buffer.pop()

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "buffer": self.buffer}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.buffer = state["buffer"]


class Rows(StatefulStream):
    def __iter__(self):
        return ({"id": sample} for sample in super().__iter__())


STREAMS = {
    "by file": shuffled,
    "many files": lambda: table(files=48),
    "many files, shuffled": lambda: table(files=78).shuffle(seed=1, buffer_size=7),
    "filtered": lambda: table(size=2 * SIZE).filter(lambda row: row["id"] < SIZE),
    "few files": lambda: table(files=2).shuffle(seed=1, buffer_size=7),
    "by node": lambda: by_node(shuffled()),
    "by stride": lambda: by_node(table(files=5).shuffle(seed=1, buffer_size=7)),
    "concatenated": lambda: datasets.concatenate_datasets([table(size=96), table(96, 60)]),
    "interleaved": lambda: datasets.interleave_datasets(
        [table(size=72), table(72, 84)], stopping_strategy="all_exhausted_without_replacement"
    ),
    "wrapped": lambda: Buffers(by_node(table())),
    "own": lambda: Rows(SIZE),
}


def leg(stream, workers, batch, load, steps=None, save=None):
    """The samples of each step over all ranks, and if the epoch ends those of the next."""
    accelerator = make_accelerator(stateful=True, dispatch_batches=False)
    set_seed(0)
    loader = accelerator.prepare(DataLoader(stream(), batch, num_workers=workers))
    if load:
        accelerator.load_state(load() if callable(load) else load)

    def gathered(batches):
        return [accelerator.gather_for_metrics(batch["id"]).tolist() for batch in batches]

    batches = iter(loader)
    seen = gathered(islice(batches, steps))
    if save:
        accelerator.save_state(save() if callable(save) else save)
        return seen, None
    loader.set_epoch(1)
    return seen, gathered(loader)


def flat(steps):
    return sorted(sample for step in steps for sample in step)


layouts = st.tuples(st.integers(1, 4), st.integers(0, 2), st.integers(1, 3))  # ranks, workers, batch size


@pytest.mark.parametrize("name", thorough_except(STREAMS, "many files, shuffled", "own"))
@settings(max_examples=3, phases=["generate"])
@given(st.lists(st.tuples(layouts, st.integers(0, 4)), min_size=2, max_size=3), layouts)
def test_over_any_chain_of_layouts_each_sample_comes_once(name, legs, last):
    seen, load = [], None
    with tempfile.TemporaryDirectory() as folder:
        for number, ((world, workers, batch), steps) in enumerate(legs):
            save = Path(folder, str(number))
            seen += on_ranks(world, leg, STREAMS[name], workers, batch, load, steps + (number == 0), save)[0][0]
            load = save
        world, workers, batch = last
        rest, next_epoch = on_ranks(world, leg, STREAMS[name], workers, batch, load)[0]
    assert flat(seen + rest) == flat(next_epoch) == list(range(SIZE))


@pytest.mark.parametrize(("workers", "batch"), thorough_except([(0, 4), (2, 4), (2, 2)], (2, 4)), ids=str)
def test_on_half_the_ranks_each_optimizer_step_keeps_its_samples(workers, batch, tmp_path):
    def stream():
        return table(size=192, files=8).shuffle(seed=1, buffer_size=7)

    whole, _ = on_ranks(4, leg, stream, workers, 2, None)[0]
    on_ranks(4, leg, stream, workers, 2, None, 5, tmp_path)
    rest, next_epoch = on_ranks(2, leg, stream, 1, batch, tmp_path)[0]
    window = 4 // batch  # of gradient accumulation
    assert [flat(rest[at : at + window]) for at in range(0, len(rest), window)] == [sorted(step) for step in whole[5:]]
    assert next_epoch == on_ranks(2, leg, stream, 1, batch, None)[0][1]


def in_files(folder, files=48, rows=20):
    folder.mkdir(exist_ok=True)
    for file in range(files):
        lines = (f'{{"id": {file * rows + row}}}\n' for row in range(rows))
        (folder / f"{file:03}.jsonl").write_text("".join(lines))
    return datasets.load_dataset("json", data_files=str(folder / "*.jsonl"), split="train", streaming=True)


def signed(row):
    """The last digit tells which rank has done the work."""
    return {"id": row["id"] * 10 + rank()}


@pytest.mark.parametrize(
    ("workers", "pipeline"),
    [
        (0, lambda rows: rows.map(signed)),
        pytest.param(2, lambda rows: by_node(rows.filter(bool).map(signed)), marks=pytest.mark.thorough),
        pytest.param(1, lambda rows: rows.shuffle(seed=1, buffer_size=7).map(signed), marks=pytest.mark.thorough),
        (0, lambda rows: datasets.concatenate_datasets([rows.shard(3, part) for part in range(3)]).map(signed)),
    ],
    ids=["in the training process", "by node", "shuffled", "concatenated"],
)
def test_new_ranks_take_files_that_nobody_has_begun(workers, pipeline, tmp_path):
    rows = in_files(tmp_path / "data")

    def stream():
        return pipeline(rows).select_columns("id")

    first, _ = on_ranks(2, leg, stream, workers, 2, None, 3, tmp_path / "two")[0]
    second, _ = on_ranks(4, leg, stream, workers, 2, tmp_path / "two", 5, tmp_path / "four")[0]
    rest, _ = on_ranks(5, leg, stream, workers, 2, tmp_path / "four")[0]
    assert all([sample % 10 for sample in step] == [0, 0, 1, 1, 2, 2, 3, 3] for step in second)
    assert [sample // 10 for sample in flat(first + second + rest)] == list(range(960))


def test_no_file_is_handed_on_that_was_begun_since_the_snapshot(tmp_path):
    def stream():
        return table(size=64, files=16)

    # Each rank's snapshot is after its first batch, and it has read six of its eight files by now.
    seen, _ = on_ranks(2, leg, stream, 0, 2, None, 12, tmp_path)[0]
    assert flat(seen + on_ranks(4, leg, stream, 0, 2, tmp_path)[0][0]) == list(range(64))


def test_a_map_that_joins_rows_gives_what_it_would_have_given(tmp_path):
    def stream():
        return table(size=300, files=12).map(lambda rows: {"id": [sum(rows["id"])]}, batched=True, batch_size=7)

    whole, _ = on_ranks(2, leg, stream, 0, 2, None)[0]
    seen, _ = on_ranks(2, leg, stream, 0, 2, None, 1, tmp_path)[0]
    assert flat(seen + on_ranks(4, leg, stream, 0, 2, tmp_path)[0][0]) == flat(whole)


@pytest.mark.parametrize("world", [2, 3])
def test_an_unseeded_shuffle_goes_on_in_its_order(world, tmp_path):
    def stream():
        return table().shuffle(buffer_size=7)

    one_order = stream()  # It is built before the ranks are forked, so they agree.
    seen, _ = on_ranks(2, leg, lambda: one_order, 1, 2, None, 9, tmp_path)[0]
    assert flat(seen + on_ranks(world, leg, stream, 1, 2, tmp_path)[0][0]) == list(range(SIZE))


def test_little_is_read_again_and_a_resized_run_resumes_exactly(tmp_path):
    def loader():
        rows = table(size=600).map(reads.note).shuffle(seed=1, buffer_size=7)
        return DataLoader(
            rows, 2, num_workers=world_size() % 2, collate_fn=lambda rows: noisy_collate([r["id"] for r in rows])
        )

    def saving(name, step):
        return lambda accelerator, cut: cut == (0, step) and accelerator.save_state(tmp_path / name)

    script = Script(loader, options={"dispatch_batches": False}, epochs=1)
    on_ranks(2, lambda: script.run(save=saving("two", 100)))
    reads.reset()
    whole = on_ranks(3, lambda: script.run(tmp_path / "two", (0, 100), saving("three", 120)))
    assert reads.count - 200 <= 2 * 16 * 2
    assert on_ranks(3, script.run, tmp_path / "three", (0, 120)) == [log[20:] for log in whole]


@pytest.mark.parametrize(("before", "after"), [(2, 0), (2, 3), (3, 2), (0, 2)])
@pytest.mark.parametrize("kind", [StatefulStream, SelfShufflingStream])
def test_with_other_workers_every_batch_stays_the_same(kind, before, after, tmp_path):
    def script(workers):
        return Script(lambda: DataLoader(kind(50), 2, num_workers=workers, collate_fn=noisy_collate), epochs=1)

    def saving(name, step):
        return lambda accelerator, cut: cut == (0, step) and accelerator.save_state(tmp_path / name)

    whole = alone(lambda: script(before).run(save=saving("first", 7)))
    assert alone(lambda: script(after).run(tmp_path / "first", (0, 7), saving("second", 12))) == whole[7:]
    assert alone(script(1).run, tmp_path / "second", (0, 12)) == whole[12:]


@pytest.mark.parametrize("world", [1, 3])
def test_a_checkpoint_of_format_2_changes_hands_too(world):
    folder = FIXTURES / "format2" / "split-by-file"
    wanted = flat(batch for log in rest_of(folder) for (epoch, _), (batch,), _, _ in log if epoch == CUT[0])
    rest, _ = on_ranks(world, leg, lambda: shuffled_rows(4).dataset, 0, 3, folder)[0]
    assert flat(rest) == wanted


def test_the_old_ranks_files_may_be_on_any_node_but_must_be_somewhere(tmp_path):
    seen, _ = on_ranks(3, leg, shuffled, 0, 2, None, 4, lambda: tmp_path / f"node{rank() % 2}")[0]
    rest, _ = on_ranks(2, leg, shuffled, 0, 2, lambda: tmp_path / f"node{1 - rank()}")[0]
    assert flat(seen + rest) == list(range(SIZE))
    shutil.rmtree(tmp_path / "node1")
    errors = on_ranks(2, outcome, leg, shuffled, 0, 2, tmp_path / "node0")
    assert all("old rank 1 is not there" in error and 'on_mismatch="restart"' in error for error in errors)


def test_a_job_that_torchrun_has_lost_goes_on_with_more_ranks(tmp_path):
    def launch(ranks, kill_at):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        job = ["--nproc-per-node", str(ranks), "-m", "tests.support.resized_job", str(tmp_path), str(kill_at)]
        return subprocess.run([*torchrun, *job], cwd=ROOT, capture_output=True, text=True, timeout=110)

    assert "SIGKILL" in launch(2, kill_at=13).stderr
    resumed = launch(3, kill_at=0)
    assert resumed.returncode == 0, resumed.stderr
    steps = json.loads((tmp_path / "steps.json").read_text())
    assert [len(step) for step in steps[8:12]] == [6, 6, 9, 9]
    assert flat(steps) == list(range(200))


class NoState(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.parametrize(
    ("loader", "said"),
    [
        (lambda: already_sharded(DataLoader(table().shard(world_size(), rank()), 2)), "world size was 2 and is 3"),
        (lambda: already_sharded(DataLoader(Stream(50 * rank() + 50, 50 * rank()), 2)), "world size was 2 and is 3"),
        (lambda: DataLoader(NoState(by_node(table())), 2), "no state_dict()"),
    ],
    ids=["sharded by hand", "own split", "no state"],
)
def test_what_cannot_change_hands_is_refused_or_restarted(loader, said, tmp_path):
    def load(on_mismatch):
        accelerate_dl_patch.apply(on_mismatch=on_mismatch)
        accelerator, prepared = Script(loader).start()
        accelerator.load_state(tmp_path)
        return prepared.state_dict()["step"]

    on_ranks(2, lambda: Script(loader).run(save=lambda saver, cut: cut == (0, 3) and saver.save_state(tmp_path)))
    results = on_ranks(3, lambda: (outcome(load, "raise"), warnings_in(load, "restart")))
    assert all(error.startswith("CheckpointError") and said in error for error, _ in results), results
    assert [step for _, (step, _) in results] == [0] * 3
    assert "starts again" in results[0][1][1][-1]
