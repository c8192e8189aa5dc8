"""Seconds per step, and memory, after a split stream has changed its number of ranks in mid-epoch.

The costly `map` sleeps, because each rank would have its own cores. Both contenders run on the new ranks.
"""

import os
import statistics
import tempfile
import time
from collections import deque
from itertools import islice
from pathlib import Path

import datasets
import psutil
import webdataset
from torch.utils.data import DataLoader

from tests.support.harness import alone, in_step, make_accelerator, on_ranks

from .timing import interleave

FILES, ROWS = 160, 50  # rows in each file
ROW_BYTES = 20_000
BUFFER = 250  # rows, so a shuffle buffer holds 5 MB
BATCH, STEPS = 8, 40
SECONDS_PER_ROW = 0.005
MANY_FILES, MANY_SHARDS = 30_000, 100_000


def _rows(files):
    for file in files:
        yield from ({"id": file * ROWS + row, "text": f"{row:{ROW_BYTES}}"} for row in range(ROWS))


def _costly(row):
    time.sleep(SECONDS_PER_ROW)
    return row


def _start(workers, load=None):
    accelerator = make_accelerator(stateful=True, dispatch_batches=False)
    rows = datasets.IterableDataset.from_generator(_rows, gen_kwargs={"files": list(range(FILES))})
    rows = rows.shuffle(seed=0, buffer_size=BUFFER).map(_costly)
    loader = accelerator.prepare(DataLoader(rows, BATCH, num_workers=workers, collate_fn=len))
    if load:
        accelerator.load_state(load)
    return accelerator, iter(loader)


def _save(workers, folder):
    accelerator, batches = _start(workers)
    deque(islice(batches, 10), 0)
    accelerator.save_state(folder)


def _train(workers, load):
    """Seconds per step, and the megabytes that this rank and its workers hold for themselves."""
    accelerator, batches = _start(workers, load)
    deque(islice(batches, 5), 0)  # The resume itself is timed elsewhere.
    accelerator.wait_for_everyone()
    start = time.perf_counter()
    for _ in islice(batches, STEPS):
        accelerator.wait_for_everyone()  # as the gradients do
    seconds = (time.perf_counter() - start) / STEPS
    processes = [psutil.Process(), *psutil.Process().children()]
    return seconds, sum(process.memory_full_info().uss for process in processes) / 1e6


def _compare(before, after, workers, folder):
    on_ranks(before, _save, workers, folder)
    memory = {"fresh": [], "resized": []}

    def contender(name, load):
        def measure():
            seconds, megabytes = zip(*on_ranks(after, _train, workers, load), strict=True)
            memory[name].append(max(megabytes))
            return max(seconds)

        return measure

    times = interleave({"fresh": contender("fresh", None), "resized": contender("resized", folder)}, 3)
    return times | {f"{name}, MB per rank": statistics.median(each) for name, each in memory.items()}


def _first_batch(paths, shuffles, load, save=None):
    """Seconds from the load to the first batch, of a stream with many small files."""
    accelerator = make_accelerator(stateful=True, dispatch_batches=False)
    rows = datasets.IterableDataset.from_json(paths, cache_dir=str(Path(paths[0]).parent / "cache"))
    loader = accelerator.prepare(DataLoader(rows.shuffle(seed=0, buffer_size=20) if shuffles else rows, 2))
    accelerator.wait_for_everyone()
    start = time.process_time()
    if load:
        accelerator.load_state(load)
    batches = iter(loader)
    next(batches)
    seconds = time.process_time() - start
    if save:
        deque(islice(in_step(batches), 50), 0)
        accelerator.save_state(save)
    return seconds


def _many_files(root):
    paths = [str(root / f"{number}.jsonl") for number in range(MANY_FILES)]
    for path in paths:
        Path(path).write_text('{"id": 0}\n' * 10)
    results = {}
    for name, shuffles in (("in order", False), ("shuffled", True)):
        on_ranks(2, _first_batch, paths, shuffles, None, root / name, timeout=300)
        results[f"first batch of {MANY_FILES} files, {name}, 2 to 3 ranks"] = {
            contender: max(on_ranks(3, _first_batch, paths, shuffles, load, timeout=300))
            for contender, load in (("fresh", None), ("resized", root / name))
        }
    return results


def _batch_of_many_shards(root, batch, resumes):
    accelerator = make_accelerator(stateful=True)
    data = webdataset.WebDataset([f"{root}/{number}.tar" for number in range(MANY_SHARDS)], shardshuffle=False)
    loader = accelerator.prepare(DataLoader(data, batch, collate_fn=len))
    if resumes:
        accelerator.load_state(root / "shards")
    batches = iter(loader)
    deque(islice(batches, 2), 0)
    start = time.process_time()
    deque(islice(batches, 200), 0)
    seconds = (time.process_time() - start) / 200
    if not resumes:
        accelerator.save_state(root / "shards")
    return seconds


def _many_shards(root):
    with webdataset.TarWriter(str(root / "0.tar")) as shard:
        for row in range(20):
            shard.write({"__key__": str(row), "cls": row})
    for number in range(1, 200):  # No more are opened.
        os.link(root / "0.tar", root / f"{number}.tar")
    times = {
        "fresh": alone(_batch_of_many_shards, root, 5, False),
        "resized": alone(_batch_of_many_shards, root, 4, True),
    }
    return {f"a batch of a WebDataset with {MANY_SHARDS} shards": times}


def run():
    with tempfile.TemporaryDirectory() as root:
        return (
            _many_files(Path(root))
            | _many_shards(Path(root))
            | {
                f"{before} to {after} ranks, {workers} workers": _compare(
                    before, after, workers, Path(root, f"{before}-{workers}")
                )
                for before, after in ((2, 4), (4, 2))
                for workers in (0, 2)
            }
        )
