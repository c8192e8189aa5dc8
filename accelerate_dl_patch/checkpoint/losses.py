"""Telling the user at a save which of the script's objects the position has had to leave out."""

from collections.abc import Iterator

from ..messages import warn_once
from ..state.changes import Attributes
from ..state.snapshot import Snapshot
from .position import Position
from .states import (
    AdaptedHistory,
    IndexedCarryOver,
    IndexedCursor,
    IndexedStart,
    StreamCarryOver,
    StreamCursor,
    WorkerSnapshot,
)
from .stored import thaw


def warn_of_losses(position: Position) -> None:
    lost = sorted(set(_lost_in(position)))
    if lost:
        warn_once(
            f"Reading has changed {', '.join(lost)}, which cannot be saved, so a resume does not restore the rest of "
            "that object either. If the data depends on it, a resume is not exact. Keep what it opens or caches "
            "outside of the object, or give a sampler or a dataset state_dict() and load_state_dict()."
        )


def _lost_in(position: Position) -> Iterator[str]:
    carry_over = position.carry_over
    cursor = position.in_epoch and position.in_epoch.cursor
    records: list[Attributes | None] = []
    snapshots: list[Snapshot | None] = []
    for each in (carry_over, position.in_epoch and position.in_epoch.start):
        if isinstance(each, AdaptedHistory):
            records.append(each.attributes)
        if isinstance(each, (IndexedStart, IndexedCarryOver)):
            records.append(each.samplers)
    if isinstance(carry_over, (IndexedCarryOver, StreamCarryOver)):
        snapshots += carry_over.workers
    if isinstance(cursor, IndexedCursor):
        snapshots += cursor.workers
    if isinstance(cursor, StreamCursor):
        snapshots += [each for worker in cursor.workers for each in (worker.start, worker.anchor)]

    for snapshot in snapshots:
        if snapshot is not None and snapshot.is_whole:
            worker = thaw(snapshot, WorkerSnapshot)
            records += [worker.attributes, worker.collator]
            yield from worker.lost
    for record in filter(None, records):
        yield from record.lost
