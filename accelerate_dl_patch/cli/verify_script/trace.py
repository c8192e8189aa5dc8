"""What a rank has seen the script do, and how that reaches the command.

Each rank appends its events to a file of its own, which the command reads as it grows. A file needs no help from the
script, whose output and sockets stay its own, and it keeps what a rank had written when it was killed.
"""

import pickle
from dataclasses import dataclass, field
from pathlib import Path

from ..checksums import Checksums


@dataclass(frozen=True)
class Batch:
    epoch: int  # as the loader counts
    number: int  # in that epoch, from 1
    checksums: Checksums

    @property
    def place(self) -> tuple[int, int]:
        return self.epoch, self.number


@dataclass(frozen=True)
class Step:
    """The script has trained on new batches: one in most loops, and an optimizer step's under Trainer."""

    batches: tuple[Batch, ...]
    draws: int  # a checksum of torch's global generator


@dataclass(frozen=True)
class Checkpoint:
    folder: str
    identity: str | None  # a checksum of its first position file, which stays the same if the folder is moved
    after_steps: int  # that this run had taken

    def is_same(self, other: "Checkpoint") -> bool:
        if self.identity is None or other.identity is None:
            return self.folder == other.folder
        return self.identity == other.identity


@dataclass(frozen=True)
class Saved(Checkpoint):
    """The script has written a checkpoint."""


@dataclass(frozen=True)
class Loaded(Checkpoint):
    """The script has asked for a checkpoint."""


@dataclass(frozen=True)
class Warned:
    message: str


@dataclass(frozen=True)
class Held:
    """The rank goes no further, and waits to be killed."""

    reason: str  # completes "It was stopped because ..."


Event = Step | Saved | Loaded | Warned | Held


def append(path: Path, event: Event) -> None:
    with path.open("ab") as file:
        file.write(pickle.dumps(event))


@dataclass
class Trace:
    """One rank's events so far."""

    path: Path
    steps: list[Step] = field(default_factory=list)
    saves: list[Saved] = field(default_factory=list)
    loads: list[Loaded] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    held: Held | None = None
    exit_status: int | None = None  # if the script has ended by itself
    _offset: int = 0

    @property
    def is_over(self) -> bool:
        return self.held is not None or self.exit_status is not None

    def read_on(self) -> None:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self._offset)
            while True:
                try:
                    event = pickle.load(file)
                except (EOFError, pickle.UnpicklingError):  # The rest is still being written.
                    return
                self._offset = file.tell()
                self._add(event)

    def _add(self, event: Event) -> None:
        if isinstance(event, Step):
            self.steps.append(event)
        elif isinstance(event, Saved):
            self.saves.append(event)
        elif isinstance(event, Loaded):
            self.loads.append(event)
        elif isinstance(event, Warned):
            self.warnings.append(event.message)
        else:
            self.held = event
