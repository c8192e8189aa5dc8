"""One order on all ranks, from a sampler that draws from a global generator.

Nothing says beforehand that a sampler will draw, and one that does not must wait for nobody. So each rank runs it with
its own generators, and watches them. After a draw it learns what rank 0's held. If that differs, the sampler is wound
back and run again with those.

Most samplers draw once in an epoch. One that draws a second time is given rank 0's generators at every later read.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from ...state import rng
from ...state.attributes import ChangedAttributes
from ..common_rng import with_rng_of_rank_zero
from ..contract import Relay
from .order import Order

_UNFORESEEN_DRAWS = 2


class _Draw(NamedTuple):
    """A read that has drawn."""

    place: int  # the entries before it, since the order was begun
    entries: int
    state: rng.RngState  # rank 0's, before it


class _Watched(NamedTuple):
    result: Any
    theirs: rng.RngState | None  # rank 0's generators before the work, if that has drawn
    differs: bool  # whether it has drawn from one that is not as rank 0's


class CommonOrder:
    """For one pass."""

    def __init__(self, relay: Relay, samplers: ChangedAttributes, can_rewind: bool, begin: Callable[[], Order]) -> None:
        self._relay = relay
        self._samplers = samplers
        self._begin = begin
        self._chances = _UNFORESEEN_DRAWS if can_rewind else 0
        self._is_on_its_own = False  # for the rest of the pass
        self._place = 0
        self._rng_state: list[_Draw] = []
        # Loading a sampler's own state may mean "go on after this", so only its attributes are wound back.
        self._top = replace(samplers.capture(), declared={}) if can_rewind and not relay.is_sender else None
        self._state_at_top = rng.capture()

    def open(self) -> Order:
        if self._chances:
            order, theirs, differs = self._watched(0, self._begin)
            self._state_at_top = theirs or self._state_at_top
            if differs:
                order, _ = self._again(order)
        else:
            order = with_rng_of_rank_zero(self._relay, 0, self._begin)
        order.reader = self._read
        return order

    def _read(self, order: Order, place: int, count: int) -> list[Any]:
        read = partial(order.pull, count)
        if self._is_on_its_own:
            return read()
        if self._chances:
            entries, theirs, differs = self._watched(place + 1, read)
            if theirs is not None:
                self._rng_state.append(_Draw(self._place, count, theirs))
            if differs:
                again, entries = self._again(order)
                order.entries = again.entries
        else:
            entries = with_rng_of_rank_zero(self._relay, place + 1, read)
        self._place += len(entries)
        self._is_on_its_own |= len(entries) < count  # It has ended.
        return entries

    def _watched(self, number: int, work: Callable[[], Any]) -> _Watched:
        before = rng.capture()
        collective_count = self._relay.collective_count()
        result = work()
        # A sampler that runs a collective sees to the order itself, and cannot be run again on one rank.
        self._is_on_its_own = self._relay.collective_count() != collective_count
        after = rng.capture()
        if after == before or self._is_on_its_own:
            return _Watched(result, None, False)
        self._chances -= 1
        theirs = self._relay.share(number, before)
        differs = any(own not in (later, other) for own, later, other in zip(before, after, theirs, strict=True))
        return _Watched(result, theirs, differs)

    def _again(self, old: Order) -> tuple[Order, list[Any]]:
        """Returns the order after the latest read, and that read's entries."""
        assert self._top is not None
        entries: list[Any] = []
        place = 0
        present = self._samplers.capture()
        with rng.Timeline(self._state_at_top).active():
            old.entries = iter(())  # A generator's `finally` has to run before the sampler is wound back.
            rewound = self._samplers.rewind(self._top)
            order = self._begin()
            for draw in self._rng_state:
                deque(islice(order.entries, draw.place - place), maxlen=0)
                rng.restore(draw.state)
                entries = order.pull(draw.entries)
                place = draw.place + len(entries)
        if self._place:  # The script may have changed the sampler since the epoch began.
            self._samplers.catch_up(rewound, present)
        return order, entries
