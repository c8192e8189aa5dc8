"""The completion record, which a rank writes after all its other files, and what tells one save from another."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .position import Position

RECORD_NAME = re.compile(r"dl_complete_rank(0|[1-9]\d*)\.json")

_LONGEST = 2**20  # bytes
MOST_PROCESSES = 2**20


def digest(value: Any) -> str:
    """A short stand-in for plain values, for ranks to compare."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


class LoaderStep(NamedTuple):
    """How far a loader is whose steps all ranks take together. 0 stands for what this rank cannot say."""

    loader: int
    trained: int  # steps that this process has trained on
    step: int  # of an epoch that is under way

    def contradicts(self, other: "LoaderStep") -> bool:
        pairs = ((self.trained, other.trained), (self.step, other.step))
        return self.loader == other.loader and any(ours and theirs and ours != theirs for ours, theirs in pairs)


class SaveId(NamedTuple):
    """Tells one save from another, although the ranks do not talk while they save."""

    serial: int  # how many saves the run has made
    places: str  # a checksum of each loader's epoch and step
    steps: tuple[LoaderStep, ...] = ()

    @classmethod
    def of(cls, serial: int, positions: Sequence[Position], steps: Sequence[LoaderStep] = ()) -> "SaveId":
        return cls(serial, digest([(position.epoch, position.step) for position in positions]), tuple(steps))

    @classmethod
    def from_stored(cls, stored: Sequence[Any]) -> "SaveId":
        serial, places, *rest = stored
        steps = tuple(LoaderStep(*map(int, step)) for step in (rest[0] if rest else ()))
        return cls(int(serial), str(places), steps)

    def is_same_save(self, other: "SaveId") -> bool:
        if any(ours.contradicts(theirs) for ours in self.steps for theirs in other.steps):
            return False
        # Either may differ alone: some saves are made by one rank, and some loaders are iterated by one.
        return self.serial == other.serial or self.places == other.places


@dataclass(frozen=True)
class Record:
    """That one rank has finished a save."""

    save: SaveId
    processes: int
    checksums: tuple[str, ...]  # of its position files
    loaders: tuple[int, ...]  # their numbers
    all_finished: bool  # whether it waited for all other ranks to finish too
    time: float  # A disk that is used again may hold an older record of the same rank.


def record_path(folder: Path, rank: int) -> Path:
    return folder / f"dl_complete_rank{rank}.json"


def read_record(path: Path) -> Record | None:
    """None if it is cut short, as a kill may leave it, or is no record at all."""
    try:
        with path.open("rb") as file:
            stored = json.loads(file.read(_LONGEST))
        checksums = tuple(map(str, stored["checksums"]))
        record = Record(
            save=SaveId.from_stored(stored["save"]),
            processes=int(stored["processes"]),
            checksums=checksums,
            loaders=tuple(map(int, stored.get("loaders", range(len(checksums))))),  # Format 3 has no gaps.
            all_finished=bool(stored["all_finished"]),
            time=float(stored["time"]),
        )
    except (OSError, ValueError, TypeError, LookupError, OverflowError, RecursionError):
        return None
    is_sound = 0 < record.processes <= MOST_PROCESSES and len(record.loaders) == len(record.checksums)
    return record if is_sound else None
