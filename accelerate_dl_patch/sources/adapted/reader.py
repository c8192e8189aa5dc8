"""One pass over a loader of another library.

A place is the latest snapshot of its state that is safe to resume from, and the batches since (see `../replay.py`).
"""

from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ...checkpoint.states import AdaptedCursor, AdaptedHistory, AdaptedPlace
from ...state import rng
from ...state.snapshot import Snapshot
from ..contract import ContinuingReader, Item, Opening, PassFacts
from ..iterators import only_next, started
from ..replay import SnapshotSchedule, ended_early, repeated_reads
from .adapter import LoaderAdapter
from .history import History, PassRecord
from .resizable import RemainderLater, ResizableAdapter

_END = object()


class _Cursor(NamedTuple):
    place: AdaptedPlace
    remainder: RemainderLater | None


class AdaptedReader(ContinuingReader):
    def __init__(
        self,
        adapter: LoaderAdapter,
        history: History,
        opening: Opening,
        start: AdaptedHistory,
        goal: AdaptedPlace,
        log: rng.RngLog,
        record: PassRecord,
        launch: rng.RngState | None = None,
    ) -> None:
        self._adapter = adapter
        self._history = history
        self._start = start
        self._log = log
        self._record = record
        self._launch = launch
        has_state = adapter.has_state()
        self._every = adapter.snapshot_every if has_state else None
        self._state_follows_count = has_state and adapter.snapshot_every is None
        self._length = goal.batches if goal.is_end else None
        self._last_states: dict[int, Snapshot] = {}
        self._first = goal.anchored  # An adapter counts batches from there.
        saved: AdaptedCursor | None = opening.cursor
        was_redealt = saved is not None and saved.is_redealt
        self._is_redealt = was_redealt and opening.seek
        remainder = saved.remainder if saved is not None and opening.seek else None
        self.cursor = _Cursor(goal, lambda: remainder)
        lacks_samples = opening.resume is not None and opening.resume.position.lacks_samples
        is_mere_count = adapter.may_replay or lacks_samples
        lacks_state = not has_state or (is_mere_count and goal.anchor is None)
        has_reads_to_repeat = goal.batches > 0 and not goal.is_end
        self.facts = PassFacts(has_reads_to_repeat and lacks_state, has_lost_the_order=was_redealt and not opening.seek)
        self.items = self._read(goal)

    def _reach(self, goal: AdaptedPlace) -> Iterator[Any]:
        """The loader's batches after `goal`. It has been restored to the goal's anchor."""
        if self._launch is None:
            batches = only_next(self._adapter.iterate())
        else:
            with rng.Rerun(self._launch).active():
                batches = started(only_next(self._adapter.iterate()))
        for count in repeated_reads(goal.batches - goal.anchored, "batch", self.facts.replays):
            if self._log.run(goal.anchored + count, next, batches, _END) is _END:
                raise ended_early(goal.anchored + count, goal.batches, "batches")
        return batches

    def _read(self, goal: AdaptedPlace) -> Generator[Item, None, None]:
        if goal.is_end:
            return
        adapter = self._adapter
        record = self._record
        batches = self._reach(goal)
        count, anchored, anchor, _ = goal
        first = self._first
        remainder_later = adapter.remainder_later if isinstance(adapter, ResizableAdapter) else None
        record.anchor = anchor
        record.reads = count - anchored
        if not count and self._history.needs_state_at_top:
            state = adapter.state(0)
            if state is not None:
                record.anchor = Snapshot(state)

        schedule = SnapshotSchedule(self._every or 0, None if anchor is None else count - anchored)
        candidate: Snapshot | None = None  # a state that has yet to prove safe
        candidate_count = 0
        while (batch := self._log.run(count, next, batches, _END)) is not _END:
            count += 1
            # Before a newer state is taken, because one from the last batch may mean anything.
            record.anchor = anchor or record.anchor
            record.reads = count - anchored
            is_due = self._every and schedule.count_read() and candidate is None
            state = adapter.state(count - first) if is_due else None
            if state is not None:
                candidate = Snapshot(state)
                candidate_count = count
                schedule.note_snapshot()
            if candidate is not None and adapter.can_rely_on_state():
                anchor = candidate
                anchored = candidate_count
                candidate = None
            remainder = remainder_later() if remainder_later else None
            yield Item(batch, None, None, _Cursor(AdaptedPlace(count, anchored, anchor), remainder))

        self._length = count
        if self._state_follows_count:  # The library moves on to its next epoch, but two batches are not handed out yet.
            for place in range(max(first + 1, count - 2), count):
                self._last_states[place] = Snapshot(adapter.state(place - first))
        self._history.finish(record)

    def complete(self, cursor: _Cursor) -> tuple[AdaptedHistory, AdaptedCursor]:
        place = cursor.place
        count = place.batches
        first = self._first
        if count == self._length:
            place = AdaptedPlace(count, count, None, is_end=True)
        elif self._state_follows_count and count > first:
            state = self._last_states.get(count) or Snapshot(self._adapter.state(count - first))
            place = AdaptedPlace(count, count, state)
        remainder = cursor.remainder() if cursor.remainder and not place.is_end else None
        log = self._log.since(place.anchored)
        return self._start, AdaptedCursor(place, log, remainder=remainder, is_redealt=self._is_redealt)

    def begin_pass(self, cursor: _Cursor) -> None:
        if cursor.place.batches:
            start, completed = self.complete(cursor)
            self._start = replace(start, origin=completed.place)

    def caught_up(self, precisely: bool) -> None:
        self._history.caught_up()
