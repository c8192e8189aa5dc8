"""Serving a script that may or may not skip by itself.

At its first `next`, a loop that skips by `continue` looks like one that does not skip at all. So the pass opens at the
position, and for as long as the script does not train, it gets copies of those first batches in place of the ones that
it has had. Either way the first batch that it trains on is the one after the position, and nothing is read twice.
"""

import copy
from collections.abc import Generator, Iterator
from itertools import cycle, islice
from typing import Any, NamedTuple

from ..state import rng
from .in_flight import graph_nodes
from .passes import Pass, StandIns


class _Held(NamedTuple):
    batch: Any
    rng_state: rng.RngState  # as the script first got it


def with_stand_ins(batches: Iterator[Any], current: Pass, wanted: StandIns) -> Iterator[Any]:
    held = []
    for batch in batches:
        held.append(_Held(_copy_of(batch), rng.capture()))
        if (yield from _is_used(batch, current)):
            held = []
        if not held or len(held) == wanted.window or current.finished:
            break
    is_short = len(held) < wanted.window
    if is_short and not wanted.fills_window:
        held = []

    due = held  # once the script has skipped all that it has had
    is_used = False
    for turn in islice(cycle(range(len(held))), wanted.number - len(held)):
        is_used = yield from _is_used(_again(held[turn]), current)
        if is_used:
            due = held[turn + 1 :]
            break
    is_in_step = due is held and bool(held)
    for each in due:
        is_used |= yield from _is_used(each.batch if is_used else _again(each), current)
    del held, due

    # A script that has skipped nothing counts from the wrong place, and would break off its epoch too late.
    end = None if is_in_step else wanted.end
    while current.step != end:
        try:
            yield next(batches)
        except StopIteration:
            return


def _is_used(batch: Any, current: Pass) -> Generator[Any, None, bool]:
    """Hands it out. A script that builds a graph on it is not skipping, even if it then drops a loss that is NaN."""
    before = graph_nodes()
    yield batch
    if current.first_used_step is None and graph_nodes() != before:
        current.first_used_step = current.step
    return current.trained_step is not None or current.first_used_step is not None


def _again(held: _Held) -> Any:
    rng.restore(held.rng_state)
    return _copy_of(held.batch)


def _copy_of(batch: Any) -> Any:
    """The script may change a batch before it decides to skip it."""
    try:
        return copy.deepcopy(batch)
    except Exception:  # Stock hands out batches that cannot be copied, too.
        return batch
