"""The time that a script waits for a loader's batches, and the line that says so if the data is the bottleneck."""

import os
from time import perf_counter
from typing import Any

from ..messages import inform_once

_MOST_SHARE = 1 / 5  # of a step
_NOTHING_ELSE = 0.95  # A loop that only counts its batches, or fetches its first window, waits nearly all the time.
# The wait has to stay above that for some stretches in a row, so that a slow start or one slow file says nothing.
_STRETCHES = 3
_STRETCH_STEPS = 4  # optimizer steps, where the script takes their batches at once
_STRETCH_SECONDS = 0.5


class Bottleneck:
    """Watches one pass, from its first batch on."""

    def __init__(self) -> None:
        self._slow_stretches = 0
        self._begin_stretch(None)

    def _begin_stretch(self, now: float | None) -> None:
        self._began = now
        self._steps = 0
        self._waited = 0.0

    def note(self, waited: float, window: int, has_trained: bool) -> float | None:
        """After each batch. Returns the wait's share of the time, when that is found to stay too high."""
        if self._began is None:
            self._begin_stretch(perf_counter())
            return None
        self._steps += 1
        self._waited += waited
        if self._steps % (_STRETCH_STEPS * window):
            return None
        now = perf_counter()
        if now - self._began < _STRETCH_SECONDS:
            return None
        share = self._waited / (now - self._began)
        has_steps = has_trained or share < _NOTHING_ELSE
        self._slow_stretches = self._slow_stretches + 1 if share > _MOST_SHARE and has_steps else 0
        self._begin_stretch(now)
        return share if self._slow_stretches == _STRETCHES else None


def report_bottleneck(share: float, loader: Any, reads_for_others: bool) -> None:
    remedy = _remedy(loader, reads_for_others)
    inform_once(f"The loop waits for its data {share:.0%} of the time. {remedy}", topic=remedy)


def _remedy(loader: Any, reads_for_others: bool) -> str:
    workers = getattr(loader, "num_workers", None)
    if workers is None:
        return "Give the loader more workers."
    if workers == 0:
        return "With num_workers=1, a worker reads while the model trains, and keeps the order."
    cores = os.cpu_count() or 1
    files = getattr(getattr(loader, "dataset", None), "n_shards", cores)  # `datasets` gives each worker whole ones
    if workers < min(cores, files):
        return f"Use more workers than num_workers={workers}. A stream has to split itself among them."
    if reads_for_others:
        return "Rank 0 can use no more workers. Pass dispatch_batches=False, to read on every rank."
    if workers < cores:
        return "The stream has no files for more workers. Split it into more, or prepare its samples beforehand."
    return "There are no cores for more workers. Prepare the samples beforehand."
