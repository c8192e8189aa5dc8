"""What a rank has done in one run, and the first step at which two runs differ.

A rank appends its trace to a file piece by piece, and the command reads that as it grows. A file needs no help from a
script, whose output and sockets stay its own, and it keeps what a rank had written when it was killed.
"""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from .checksums import Checksums


@dataclass(frozen=True)
class TrainedStep:
    """One batch in most loops, and an optimizer step's under Trainer.

    Only the batches' contents make two steps equal. The rest merely explains a difference, because a script that
    positions its own sampler gets the right batches under other numbers.
    """

    batches: list[Checksums]
    places: list[tuple[int, int]] = field(default_factory=list, compare=False)  # each one's epoch and number, from 1
    rng_state: int = field(default=0, compare=False)  # a checksum of torch's global generator


class TracedCheckpoint(NamedTuple):
    folder: str
    after_steps: int  # that the run had taken
    identity: str | None  # a checksum of its first position file, which stays the same if the folder is moved

    def is_same(self, other: "TracedCheckpoint") -> bool:
        if self.identity is None or other.identity is None:
            return self.folder == other.folder
        return self.identity == other.identity


@dataclass
class RankTrace:
    steps: list[TrainedStep] = field(default_factory=list)
    saves: list[TracedCheckpoint] = field(default_factory=list)
    loads: list[TracedCheckpoint] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # the patch's
    stopped: str | None = None  # why the rank waits to be killed; completes "It was stopped because ..."
    result: Any = None  # of a function that the rank was to run
    exit_status: int | None = None  # if the rank has ended by itself
    output: str = ""  # a script's last lines
    _bytes_read: int = 0

    @property
    def is_over(self) -> bool:
        return self.stopped is not None or self.exit_status is not None

    def append_to(self, path: Path) -> None:
        with path.open("ab") as file:
            file.write(pickle.dumps(self))

    def read_on(self, path: Path) -> None:
        """Add the pieces that are new. The last may still be being written."""
        with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
            file.seek(self._bytes_read)
            while self.stopped is None:
                piece: RankTrace = pickle.load(file)
                self._bytes_read = file.tell()
                self.steps += piece.steps
                self.saves += piece.saves
                self.loads += piece.loads
                self.warnings += piece.warnings
                self.stopped = piece.stopped
                self.result = piece.result


def warnings_of(traces: Sequence[RankTrace]) -> list[str]:
    return list(dict.fromkeys(message for trace in traces for message in trace.warnings))


class StepPair(NamedTuple):
    """The same step on one rank, in two runs. Where a run had ended, its step has no batches."""

    number: int
    rank: int
    wanted: TrainedStep
    found: TrainedStep

    @property
    def fields(self) -> list[str]:
        """Those that differ. There are none if the number of batches does."""
        if len(self.wanted.batches) != len(self.found.batches):
            return []
        names = []
        for one, other in zip(self.wanted.batches, self.found.batches, strict=True):
            names += [name for name in one | other if one.get(name) != other.get(name)]
        return list(dict.fromkeys(names))


def pair_up(wanted: list[list[TrainedStep]], found: list[list[TrainedStep]], steps_before: int) -> list[StepPair]:
    """Pair two runs' steps, which are given by rank. The pairs are in the order of steps, then of ranks."""
    pairs = []
    for rank, both_runs in enumerate(zip(wanted, found, strict=True)):
        for number, (one, other) in enumerate(zip_longest(*both_runs, fillvalue=TrainedStep([])), steps_before + 1):
            pairs.append(StepPair(number, rank, one, other))
    return sorted(pairs, key=lambda pair: pair.number)


def first_difference(pairs: list[StepPair]) -> StepPair | None:
    return next((pair for pair in pairs if pair.wanted != pair.found), None)
