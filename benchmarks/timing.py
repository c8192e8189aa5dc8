"""Interleaved measurements, each group in processes of its own."""

import contextlib
import statistics
import time

import accelerate_dl_patch
from tests.harness import make_accelerator

FIRST_QUARTILE, THIRD_QUARTILE = 0, 2


def summary(values):
    quartiles = statistics.quantiles(values, n=4, method="inclusive")
    return {"median": statistics.median(values), "q1": quartiles[FIRST_QUARTILE], "q3": quartiles[THIRD_QUARTILE]}


def interleave(contenders, rounds):
    """Each contender returns one measurement. They take turns, after one round to warm up."""
    values = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            values[name].append(contenders[name]())
    return {name: summary(measured[1:]) for name, measured in values.items()}


@contextlib.contextmanager
def accelerator_for(patched, stateful=False, **options):
    if patched:
        accelerate_dl_patch.apply()
    try:
        yield make_accelerator(stateful, **options)
    finally:
        accelerate_dl_patch.revert()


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
