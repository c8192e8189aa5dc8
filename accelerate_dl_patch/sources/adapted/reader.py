"""One pass over a loader of another library.

A place is the latest snapshot of its state that is safe to resume from, and the batches since (see `../replay.py`).
"""

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ...checkpoint.states import AdaptedCursor, AdaptedHistory, AdaptedPlace
from ...state import rng
from ...state.snapshot import Snapshot
from ..contract import ContinuingReader, Item, OpenRequest, PassFacts
from ..iterators import started
from ..replay import SnapshotSchedule, ended_early, repeated_reads
from .adapter import LoaderAdapter
from .history import History, PassRecord
from .resizable import RemainderLater, ResizableAdapter

_END = object()


class _AdaptedMark(NamedTuple):
    place: AdaptedPlace
    remainder: RemainderLater | None


class AdaptedReader(ContinuingReader):
    def __init__(
        self,
        adapter: LoaderAdapter,
        history: History,
        request: OpenRequest,
        start: AdaptedHistory,
        target: AdaptedPlace,
        log: rng.RngLog,
        record: PassRecord,
        replay: Callable[[AdaptedHistory, Snapshot | None], rng.RngState | None],
        launch: rng.RngState | None = None,
    ) -> None:
        self._adapter = adapter
        self._history = history
        self._start = start
        self._log = log
        self._record = record
        self._replay = replay  # `History.replay`, for this pass
        self._launch = launch
        has_state = adapter.has_state()
        self._every = adapter.snapshot_every if has_state else None
        self._state_follows_count = has_state and adapter.snapshot_every is None
        self._length = target.batches if target.is_end else None
        self._last_states: dict[int, Snapshot] = {}
        self._first = target.snapshot_at  # An adapter counts batches from there.
        saved: AdaptedCursor | None = request.cursor
        was_resharded = saved is not None and saved.is_resharded
        self._is_resharded = was_resharded and request.seek
        remainder = saved.remainder if saved is not None and request.seek else None
        self.cursor = _AdaptedMark(target, lambda: remainder)
        lacks_samples = request.resume is not None and request.resume.position.lacks_samples
        is_mere_count = adapter.may_replay or lacks_samples
        lacks_state = not has_state or (is_mere_count and target.snapshot is None)
        has_reads_to_repeat = target.batches > 0 and not target.is_end
        self.facts = PassFacts(
            has_reads_to_repeat and lacks_state, has_lost_the_order=was_resharded and not request.seek
        )
        self.items = self._read(target, self._reach)

    def _reach(self, target: AdaptedPlace) -> Iterator[Any]:
        """The loader's batches after `target`. It has been restored to the target's snapshot."""
        if self._launch is None:
            batches = self._history.iterate()
        else:
            with rng.Timeline(self._launch).active():
                batches = started(self._history.iterate())
        for count in repeated_reads(target.batches - target.snapshot_at, "batch", self.facts.replays):
            if self._log.run(target.snapshot_at + count, next, batches, _END) is _END:
                raise ended_early(target.snapshot_at + count, target.batches, "batches")
        return batches

    def reopen(self, cursor: _AdaptedMark) -> bool:
        if not self._adapter.can_be_reopened or cursor.place.snapshot is None:
            return False
        self._log.take_back_failure()
        self._first = cursor.place.snapshot_at
        self.items = self._read(cursor.place, self._reach_again)
        return True

    def _reach_again(self, target: AdaptedPlace) -> Iterator[Any]:
        with rng.Timeline(rng.capture()).active(), self._history.keeping_generator():
            self._launch = self._replay(self._start, target.snapshot)
            return self._reach(target)

    def _read(
        self, target: AdaptedPlace, reach: Callable[[AdaptedPlace], Iterator[Any]]
    ) -> Generator[Item, None, None]:
        if target.is_end:
            return
        adapter = self._adapter
        record = self._record
        batches = reach(target)
        count, snapshot_at, snapshot, _ = target
        first = self._first
        remainder_later = adapter.remainder_later if isinstance(adapter, ResizableAdapter) else None
        record.snapshot = snapshot
        record.reads = count - snapshot_at
        if not count and self._history.needs_state_at_top:
            state = adapter.state(0)
            if state is not None:
                record.snapshot = Snapshot(state)

        schedule = SnapshotSchedule(self._every or 0, None if snapshot is None else count - snapshot_at)
        candidate: Snapshot | None = None  # a state that has yet to prove safe
        candidate_count = 0
        while (batch := self._log.run(count, next, batches, _END)) is not _END:
            count += 1
            # Before a newer state is taken, because one from the last batch may mean anything.
            record.snapshot = snapshot or record.snapshot
            record.reads = count - snapshot_at
            is_due = self._every and schedule.count_read() and candidate is None
            state = adapter.state(count - first) if is_due else None
            if state is not None:
                candidate = Snapshot(state)
                candidate_count = count
                schedule.note_snapshot()
            if candidate is not None and adapter.can_rely_on_state():
                snapshot = candidate
                snapshot_at = candidate_count
                candidate = None
            remainder = remainder_later() if remainder_later else None
            yield Item(batch, None, None, _AdaptedMark(AdaptedPlace(count, snapshot_at, snapshot), remainder))

        self._length = count
        if self._state_follows_count:  # The library moves on to its next epoch, but two batches are not handed out yet.
            for place in range(max(first + 1, count - 2), count):
                self._last_states[place] = Snapshot(adapter.state(place - first))
        self._history.finish(record)

    def complete(self, cursor: _AdaptedMark) -> tuple[AdaptedHistory, AdaptedCursor]:
        place = cursor.place
        count = place.batches
        first = self._first
        if count == self._length:
            place = AdaptedPlace(count, count, None, is_end=True)
        elif self._state_follows_count and count > first:
            state = self._last_states.get(count) or Snapshot(self._adapter.state(count - first))
            place = AdaptedPlace(count, count, state)
        remainder = cursor.remainder() if cursor.remainder and not place.is_end else None
        log = self._log.since(place.snapshot_at)
        return self._start, AdaptedCursor(place, log, remainder=remainder, is_resharded=self._is_resharded)

    def begin_pass(self, cursor: _AdaptedMark) -> None:
        if cursor.place.batches:
            start, completed = self.complete(cursor)
            self._start = replace(start, origin=completed.place)

    def caught_up(self, precisely: bool) -> None:
        self._history.caught_up()
