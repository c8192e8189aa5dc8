"""Interleaved measurements, each group in processes of its own."""

import contextlib
import gc
import statistics
import time
from itertools import islice

import torch
import torch.distributed as dist

import accelerate_dl_patch
from tests.support.harness import make_accelerator

FIRST_QUARTILE, THIRD_QUARTILE = 0, 2


def summary(values):
    quartiles = statistics.quantiles(values, n=4, method="inclusive")
    return {"median": statistics.median(values), "q1": quartiles[FIRST_QUARTILE], "q3": quartiles[THIRD_QUARTILE]}


def summaries(rounds):
    """Of each contender's seconds, and of its ratio to the first contender in the same round, which drifts less."""
    first = next(iter(rounds[0]))
    return {
        name: summary([times[name] for times in rounds])
        | {"ratio": summary([times[name] / times[first] for times in rounds])}
        for name in rounds[0]
    }


def interleave(contenders, rounds):
    """Each contender returns one measurement. They take turns, after one round to warm up."""
    measured = [dict.fromkeys(contenders) for _ in range(rounds + 1)]
    for number, times in enumerate(measured):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            gc.collect()  # Nobody pays for another's garbage.
            times[name] = contenders[name]()
    return summaries(measured[1:])


def epochs_side_by_side(loaders, turn):
    """Seconds per batch over one epoch of each. They take turns of `turn` batches, so all see the same machine."""
    seconds, counts = dict.fromkeys(loaders, 0), dict.fromkeys(loaders, 0)
    running = {name: (batch for each in [loader] for batch in each) for name, loader in loaders.items()}
    while running:
        for name, batches in list(running.items()):
            start = time.perf_counter()
            count = sum(1 for _ in islice(batches, turn))
            seconds[name] += time.perf_counter() - start
            counts[name] += count
            if count < turn:
                del running[name]
        running = dict(reversed(running.items()))
    return {name: seconds[name] / counts[name] for name in loaders}


@contextlib.contextmanager
def accelerator_for(patched, stateful=False, **options):
    if patched:
        accelerate_dl_patch.apply()
    try:
        yield make_accelerator(stateful, **options)
    finally:
        accelerate_dl_patch.revert()


def training_step():
    time.sleep(0.01)  # The CPU is free, as it is while a GPU works.
    dist.all_reduce(torch.zeros(1))  # The gradients keep the ranks in step, with any loader.


def per_batch(loader, pause=None):
    start, count = time.perf_counter(), 0
    for _ in loader:
        count += 1
        if pause:
            pause()
    return (time.perf_counter() - start) / count


def prepared_per_batch(make_loader, patched, stateful=False, pause=None, **options):
    with accelerator_for(patched, stateful, **options) as accelerator:
        loader = accelerator.prepare(make_loader())
        accelerator.wait_for_everyone()
        return per_batch(loader, pause)
