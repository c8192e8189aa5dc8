"""Telling the user at a save which of the script's objects the position has had to leave out."""

from collections.abc import Iterator
from typing import Any

from ..messages import warn_once
from ..state.changes import Attributes
from .position import Position
from .states import WorkerSnapshot, WorkerState
from .stored import thaw


def warn_of_losses(position: Position) -> None:
    in_epoch = position.in_epoch
    records = (position.carry_over, in_epoch and in_epoch.start, in_epoch and in_epoch.cursor)
    lost = sorted({name for record in filter(None, records) for name in _lost_in(record)})
    if lost:
        warn_once(
            f"Reading has changed {', '.join(lost)}, which cannot be saved, so a resume does not restore the rest of "
            "that object either. If the data depends on it, a resume is not exact. Keep what it opens or caches "
            "outside of the object, or give a sampler or a dataset state_dict() and load_state_dict()."
        )


def _lost_in(record: Any) -> Iterator[str]:
    """In one of the records of `states.py`, or in the snapshots of its workers."""
    for value in vars(record).values():
        if isinstance(value, Attributes):
            yield from value.lost
    for worker in getattr(record, "workers", ()):
        for snapshot in (worker.start, worker.snapshot) if isinstance(worker, WorkerState) else (worker,):
            if snapshot is not None and snapshot.is_whole:
                objects = thaw(snapshot, WorkerSnapshot)
                yield from (*objects.lost, *_lost_in(objects))
