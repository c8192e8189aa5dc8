"""The part of a position that may be published, because it holds no training sample.

A shuffle buffer holds samples, and so do the rows that will pad an epoch's last step. What the user's own `state_dict`
holds cannot be known, so it counts as samples unless it is nothing but single numbers. A position without all that
still leads to the same place, by reading the data again.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from ..state.changes import Attributes
from ..state.generators import GENERATOR_TYPES
from ..state.snapshot import Snapshot
from ..state.values import measure
from .position import InEpoch, Padding, Position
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
    return snapshot is None or (snapshot.is_whole and not snapshot.parts and _is_counters(snapshot.thaw()))


def _is_public_anchor(anchor: Snapshot | None) -> bool:
    if anchor is None:
        return True
    if not anchor.is_whole or anchor.parts:
        return False
    worker = thaw(anchor, WorkerSnapshot)
    return (
        _is_counters(worker.dataset) and _is_counters(worker.iterator) and _public(worker.collator) is worker.collator
    )


def without_samples(position: Position) -> Position:
    """`position` itself if it holds none."""
    if position.layout is not None and not position.layout.state_may_hold_samples:
        return _with_public_attributes(position)
    remover = _Remover(position)
    public = replace(position, carry_over=remover.carry_over(), in_epoch=remover.in_epoch())
    if not remover.has_removed:
        return position
    return replace(public, lacks_samples=position.lacks_samples or remover.has_removed_the_place)


def _with_public_attributes(position: Position) -> Position:
    """For a library whose own states hold no samples."""
    carry_over = _public_history(position.carry_over)
    in_epoch = position.in_epoch and _without_padding(position.in_epoch)
    if in_epoch is not None and (start := _public_history(in_epoch.start)) is not in_epoch.start:
        in_epoch = replace(in_epoch, start=start)
    if carry_over is position.carry_over and in_epoch is position.in_epoch:
        return position
    return replace(position, carry_over=carry_over, in_epoch=in_epoch)


def _public_history(record: Any) -> Any:
    if not isinstance(record, AdaptedHistory):
        return record
    attributes = _public(record.attributes)
    return record if attributes is record.attributes else replace(record, attributes=attributes)


def _without_padding(in_epoch: InEpoch) -> InEpoch:
    has_rows = in_epoch.padding is not None and in_epoch.padding.head is not None
    return replace(in_epoch, padding=Padding(None)) if has_rows else in_epoch


class _Remover:
    def __init__(self, position: Position) -> None:
        self._position = position
        self.has_removed = False
        self.has_removed_the_place = False

    def carry_over(self) -> Any:
        carry_over = self._position.carry_over
        if isinstance(carry_over, StreamCarryOver):
            return replace(carry_over, workers=tuple(map(self._inheritance, carry_over.workers)))
        if isinstance(carry_over, AdaptedHistory):
            return self._history(carry_over, self._position.next_epoch)
        if isinstance(carry_over, IndexedCarryOver) and not _is_public(carry_over.dataset):
            self.has_removed = True
            carry_over = replace(carry_over, dataset=None)
        return self._with_public_workers(carry_over)

    def _with_public_workers(self, record: Any) -> Any:
        """Of map-style data. The sampler gives the right samples without the dataset's own state."""
        if not isinstance(record, (IndexedStart, IndexedCursor, IndexedCarryOver)):
            return record
        if not isinstance(record, IndexedCursor):
            samplers = _public_of_samplers(record.samplers)
            self.has_removed |= samplers is not record.samplers
            record = replace(record, samplers=samplers)
        return replace(record, workers=tuple(map(self._without_dataset, record.workers)))

    def _without_dataset(self, snapshot: Snapshot | None) -> Snapshot | None:
        if snapshot is None or _is_public_anchor(snapshot):
            return snapshot
        self.has_removed = True
        if not snapshot.is_whole:
            return None
        worker = thaw(snapshot, WorkerSnapshot)
        dataset = worker.dataset if _is_counters(worker.dataset) else None
        return freeze(replace(worker, dataset=dataset, collator=_public(worker.collator)))

    def in_epoch(self) -> InEpoch | None:
        if self._position.in_epoch is None:
            return None
        in_epoch = _without_padding(self._position.in_epoch)
        self.has_removed |= in_epoch is not self._position.in_epoch
        cursor = in_epoch.cursor
        if isinstance(cursor, StreamCursor):
            return replace(in_epoch, cursor=self._stream_cursor(cursor))
        if isinstance(in_epoch.start, AdaptedHistory):
            in_epoch = replace(in_epoch, start=self._history(in_epoch.start, self._position.epoch))
        if isinstance(cursor, AdaptedCursor) and not _is_public(cursor.place.anchor):
            self.has_removed = self.has_removed_the_place = True
            return replace(in_epoch, cursor=cursor.replayable())
        return replace(
            in_epoch, start=self._with_public_workers(in_epoch.start), cursor=self._with_public_workers(cursor)
        )

    def _stream_cursor(self, cursor: StreamCursor) -> StreamCursor:
        keeps_anchors = all(_is_public_anchor(state.anchor) for state in cursor.workers)
        self.has_removed_the_place = not keeps_anchors
        self.has_removed |= not keeps_anchors or any(state.head is not None for state in cursor.workers)
        workers = []
        for state in cursor.workers:
            kept = state._replace(head=None) if keeps_anchors else WorkerState(state.samples)
            workers.append(kept._replace(start=self._inheritance(state.start)))
        return replace(cursor, workers=tuple(workers))

    def _inheritance(self, snapshot: Snapshot | None) -> Snapshot | None:
        """What one copy of a stream passes on from one epoch to the next."""
        if snapshot is None:
            return None
        if not snapshot.is_whole:
            self.has_removed = True
            return None
        worker = thaw(snapshot, WorkerSnapshot)
        attributes = _public(worker.attributes)
        collator = _public(worker.collator)
        ending = worker.ending
        if ending is not None and not _is_public_anchor(ending.state.anchor):
            ending = ending._replace(state=WorkerState(ending.state.samples))
        if attributes is worker.attributes and collator is worker.collator and ending is worker.ending:
            return snapshot
        self.has_removed = True
        return freeze(replace(worker, attributes=attributes, collator=collator, ending=ending))

    def _history(self, history: AdaptedHistory, epochs: int) -> AdaptedHistory:
        """In place of the library's state, the `epochs` that led to it are read again."""
        if (public := _public_history(history)) is not history:
            self.has_removed = True
            history = public
        if history.origin is not None and not _is_public(history.origin.anchor):
            self.has_removed = True
            history = replace(history, origin=history.origin._replace(anchored=0, anchor=None))
        if _is_public(history.between):
            return history
        self.has_removed = True
        return replace(history, between=None, passes=tuple((epoch, None) for epoch in range(epochs)))


def _public(attributes: Attributes | None) -> Attributes | None:
    """Of objects that samples pass through. `attributes` itself if it holds none."""
    if attributes is None:
        return None
    private = [slot for slot, value in attributes.values.items() if not _is_counter(value)]
    return attributes.without(private) if private else attributes


def _public_of_samplers(attributes: Attributes) -> Attributes:
    """The numbers that a sampler works out are indices. Its text, or a list that the script fills, may be data."""
    private = [
        slot
        for slot, value in attributes.values.items()
        if measure(value).has_text or (slot in attributes.by_script and not _is_counter(value))
    ]
    return attributes.without(private) if private else attributes
