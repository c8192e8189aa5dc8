"""Seconds per step, and memory, after a split stream has changed its number of ranks in mid-epoch.

The costly `map` sleeps, because each rank would have its own cores. Both contenders run on the new ranks.
"""

import statistics
import tempfile
import time
from collections import deque
from itertools import islice
from pathlib import Path

import datasets
import psutil
from torch.utils.data import DataLoader

from tests.harness import make_accelerator, on_ranks

from .timing import interleave

FILES, ROWS = 160, 50  # rows in each file
ROW_BYTES = 20_000
BUFFER = 250  # rows, so a shuffle buffer holds 5 MB
BATCH, STEPS = 8, 40
SECONDS_PER_ROW = 0.005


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


def run():
    with tempfile.TemporaryDirectory() as root:
        return {
            f"{before} to {after} ranks, {workers} workers": _compare(
                before, after, workers, Path(root, f"{before}-{workers}")
            )
            for before, after in ((2, 4), (4, 2))
            for workers in (0, 2)
        }
