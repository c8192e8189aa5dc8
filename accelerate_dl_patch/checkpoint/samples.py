"""The part of a position that may be published, because it holds no training sample.

A shuffle buffer holds samples, and so do the rows that will pad an epoch's last step. What the user's own `state_dict`
holds cannot be known, so it counts as samples unless it is nothing but single numbers. A position without all that
still leads to the same place, by reading the data again.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ..state.changes import Attributes
from ..state.generators import GENERATOR_TYPES
from ..state.snapshot import Snapshot
from ..state.values import measure
from .position import Position
from .states import (
    AdaptedCursor,
    AdaptedHistory,
    IndexedCarryOver,
    IndexedCursor,
    IndexedStart,
    StreamCarryOver,
    StreamCursor,
    WorkerSnapshot,
    WorkerState,
)
from .stored import freeze, thaw

T = TypeVar("T")

_NO_SAMPLES = (type(None), int, float, np.number, np.bool_, range, *GENERATOR_TYPES)


def _is_counter(value: Any) -> bool:
    """A list of numbers may be tokens, a string may be text, and a dict may be a row."""
    if isinstance(value, (list, tuple)):
        return all(isinstance(entry, GENERATOR_TYPES) for entry in value)
    return isinstance(value, _NO_SAMPLES) or (isinstance(value, dict) and not value)


def _is_counters(state: Any) -> bool:
    if not isinstance(state, dict):
        return _is_counter(state)
    return all(isinstance(name, str) and name.isidentifier() and _is_counter(item) for name, item in state.items())


def _is_public(snapshot: Snapshot | None) -> bool:
    if snapshot is None:
        return True
    return snapshot.is_whole and not snapshot.parts and _is_counters(snapshot.thaw())


def _is_public_snapshot(snapshot: Snapshot | None) -> bool:
    if snapshot is None:
        return True
    if not snapshot.is_whole or snapshot.parts:
        return False
    worker = thaw(snapshot, WorkerSnapshot)
    has_public_collator = _public(worker.collator) is worker.collator
    return has_public_collator and _is_counters(worker.dataset) and _is_counters(worker.iterator)


def without_samples(position: Position) -> Position:
    """`position` itself if it holds none. Each function below keeps to that too."""
    trusted = position.layout is not None and not position.layout.state_may_hold_samples

    def public(record: Any, epochs: int) -> Any:
        if isinstance(record, AdaptedHistory):
            record = _with(record, attributes=_public(record.attributes))
            return record if trusted else _history(record, epochs)
        return record if trusted or type(record) not in _PUBLIC_FORMS else _PUBLIC_FORMS[type(record)](record)

    position = _with(position, carry_over=public(position.carry_over, position.next_epoch))
    whole = position.in_epoch
    if whole is None:
        return position
    padding = whole.padding and _with(whole.padding, head=None)
    cursor = public(whole.cursor, position.epoch)
    in_epoch = _with(whole, start=public(whole.start, position.epoch), cursor=cursor, padding=padding)
    has_lost_the_place = whole.cursor is not None and whole.cursor.can_seek and not cursor.can_seek
    return _with(position, in_epoch=in_epoch, lacks_samples=position.lacks_samples or has_lost_the_place)


def _with(record: Any, **fields: Any) -> Any:
    if all(getattr(record, name) is value for name, value in fields.items()):
        return record
    return record._replace(**fields) if hasattr(record, "_replace") else replace(record, **fields)


def _each(change: Callable[[T], T], entries: tuple[T, ...]) -> tuple[T, ...]:
    changed = tuple(map(change, entries))
    return entries if all(map(operator.is_, changed, entries)) else changed


def _public(attributes: Attributes | None) -> Attributes | None:
    """Of objects that samples pass through."""
    if attributes is None:
        return None
    private = [slot for slot, value in attributes.values.items() if not _is_counter(value)]
    return attributes.without(private) if private else attributes


# Map-style data. The sampler gives the right samples without the dataset's own state.


def _samplers(attributes: Attributes) -> Attributes:
    """The numbers that a sampler works out are indices. Its text, or a list that the script fills, may be data."""
    private = [
        slot
        for slot, value in attributes.values.items()
        if measure(value).has_text or (slot in attributes.by_script and not _is_counter(value))
    ]
    return attributes.without(private) if private else attributes


def _fetcher(snapshot: Snapshot | None) -> Snapshot | None:
    if snapshot is None or _is_public_snapshot(snapshot):
        return snapshot
    if not snapshot.is_whole:
        return None
    worker = thaw(snapshot, WorkerSnapshot)
    dataset = worker.dataset if _is_counters(worker.dataset) else None
    return freeze(replace(worker, dataset=dataset, collator=_public(worker.collator)))


def _indexed_start(start: IndexedStart | IndexedCarryOver) -> Any:
    return _with(start, samplers=_samplers(start.samplers), workers=_each(_fetcher, start.workers))


def _indexed_carry_over(carry_over: IndexedCarryOver) -> IndexedCarryOver:
    return _with(_indexed_start(carry_over), dataset=carry_over.dataset if _is_public(carry_over.dataset) else None)


# Streams


def _stream_cursor(cursor: StreamCursor) -> StreamCursor:
    keeps_snapshots = all(_is_public_snapshot(state.snapshot) for state in cursor.workers)

    def public(state: WorkerState) -> WorkerState:
        start = _inherited(state.start)
        return _with(state, head=None, start=start) if keeps_snapshots else WorkerState(state.samples, start=start)

    return _with(cursor, workers=_each(public, cursor.workers))


def _inherited(snapshot: Snapshot | None) -> Snapshot | None:
    """What one copy of a stream passes on from one epoch to the next."""
    if snapshot is None or not snapshot.is_whole:
        return None
    worker = thaw(snapshot, WorkerSnapshot)
    ending = worker.ending
    if ending is not None and not _is_public_snapshot(ending.state.snapshot):
        ending = ending._replace(state=WorkerState(ending.state.samples))
    public = _with(worker, attributes=_public(worker.attributes), collator=_public(worker.collator), ending=ending)
    return snapshot if public is worker else freeze(public)


# Other libraries' loaders


def _history(history: AdaptedHistory, epochs: int) -> AdaptedHistory:
    """In place of the library's state, the `epochs` that led to it are read again."""
    if history.origin is not None and not _is_public(history.origin.snapshot):
        history = replace(history, origin=history.origin._replace(snapshot_at=0, snapshot=None))
    if _is_public(history.between):
        return history
    return replace(history, between=None, passes=tuple((epoch, None) for epoch in range(epochs)))


_PUBLIC_FORMS: dict[type, Callable[[Any], Any]] = {
    IndexedStart: _indexed_start,
    IndexedCursor: lambda cursor: _with(cursor, workers=_each(_fetcher, cursor.workers)),
    IndexedCarryOver: _indexed_carry_over,
    StreamCursor: _stream_cursor,
    StreamCarryOver: lambda carry_over: _with(carry_over, workers=_each(_inherited, carry_over.workers)),
    AdaptedCursor: lambda cursor: cursor if _is_public(cursor.place.snapshot) else cursor.replayable(),
}
