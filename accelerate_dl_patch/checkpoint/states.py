"""What each kind of source needs to get back to a place in its data.

Every kind has three records. Its *start* is all that decides one epoch's order. Its *cursor* is a place in that order.
Its *carry-over* is what the next epoch inherits from those before, such as a sampler's generator.

`replayable` gives a record without its snapshots of the user's objects. That is what remains when they cannot be
stored, and it is small enough for all ranks to exchange.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..errors import CheckpointError
from ..state.changes import Attributes
from ..state.effects import Effects
from ..state.generators import GeneratorStates, Seeds
from ..state.rng import LogEntry, RngState
from ..state.snapshot import Snapshot
from .remainder import Remainder

Snapshots = tuple[Snapshot | None, ...]  # of a `WorkerSnapshot` for each worker, or for the training process


class WorkerState(NamedTuple):
    """Where one worker's copy of a stream is. The samples after `snapshot_at` have to be read again."""

    samples: int = 0
    snapshot_at: int = 0
    snapshot: Snapshot | None = None  # the `WorkerSnapshot` after `snapshot_at` samples
    head: Snapshot | None = None  # the first step's samples, which pad the last one
    start: Snapshot | None = None  # the `WorkerSnapshot` that this copy inherited from earlier epochs


class Ending(NamedTuple):
    """How far a stream with `state_dict` was read in its latest pass."""

    epoch: int
    state: WorkerState
    ran_out: bool
    # The passes before it, for a copy that lacks the state: each one's epoch, and its samples if it was broken off.
    earlier: tuple[tuple[int, int | None], ...] | None = None  # None if they are not known, or too many


@dataclass(frozen=True)
class WorkerSnapshot(Effects):
    """The user's objects in one worker, or in the training process."""

    dataset: Any = None  # its own `state_dict()`
    iterator: Any = None  # that of its iterator
    attributes: Attributes | None = None  # of a stream that declares no state
    ending: Ending | None = None

    @property
    def is_taken_over(self) -> bool:
        """Whether a load has restored all but the ending already, and left only that here."""
        return self.generators is None


# Map-style data


@dataclass(frozen=True)
class IndexedStart:
    samplers: Attributes
    draws_seed: bool  # Persistent workers are seeded only in their first epoch.
    has_workers: bool
    workers: Snapshots
    seeding: bytes | None = None  # the random state that the workers' seed came from

    def replayable(self) -> "IndexedStart":
        return replace(self, samplers=Attributes(generators=self.samplers.generators), workers=())


@dataclass(frozen=True)
class SamplerSnapshot:
    """A sampler's own `state_dict()`, from shortly before a cursor."""

    state: Snapshot
    entries: int  # that it had yielded: indices, or batches of them
    samples: int
    checksum: int
    following: tuple[int, int]  # the number and checksum of the next entries, which show whether the state really seeks
    head: list[Any]  # the epoch's first entries, which pad its last step


@dataclass(frozen=True)
class IndexedCursor:
    samples: int
    checksum: int  # of the indices so far
    workers: Snapshots
    turn: int  # the worker that loads the next batch
    order_log: list[LogEntry]
    read_log: list[LogEntry]
    snapshot: SamplerSnapshot | None = None

    can_seek = True  # by the count alone

    def replayable(self) -> "IndexedCursor":
        return replace(self, workers=(), snapshot=None)

    def summary(self) -> None:
        """No rank needs any of another's."""


@dataclass(frozen=True)
class IndexedCarryOver:
    samplers: Attributes
    seeding: bytes | None
    workers: Snapshots
    dataset: Snapshot | None = None  # its own `state_dict()` at the save, if that has changed

    def replayable(self) -> "IndexedCarryOver":
        return IndexedCarryOver(Attributes(generators=self.samplers.generators), self.seeding, ())


# Streams


class LogicalShard(NamedTuple):
    """The samples that one worker of one rank began the epoch with. On other hardware, someone else reads on."""

    split: str | None  # `Layout.split`; None for the whole stream
    rank: int
    world: int
    worker: int
    workers: int  # 0 for the training process itself
    batch_size: int
    order: Any = None  # that rank's `StreamCarryOver.order`


@dataclass(frozen=True)
class ReshardedPart:
    """A logical shard as it was when it changed hands: inside the state of the worker that was reading it."""

    shards: tuple[LogicalShard, ...]  # all of that worker's
    index: int  # which of them is meant
    is_mixed: bool  # whether that worker had itself taken over its logical shards
    state: WorkerState
    # What it takes to read on from the state's snapshot as that worker did:
    batch_size: int
    shares: int
    rng: RngState
    rng_log: list[LogEntry]
    # If several take it over: part 0 reads on, and the others get some of the files that have not been begun.
    part: int = 0
    parts: int = 1


@dataclass(frozen=True)
class MixState:
    """The `state_dict()` of logical shards that fill batches together."""

    inherited: tuple[ReshardedPart, ...] = ()  # until the first snapshot of their own
    shards: tuple[WorkerState, ...] = ()
    ended: tuple[bool, ...] = ()
    files: tuple[frozenset[int] | None, ...] = ()  # of each logical shard; None for all that it began with
    turn: int = 0
    given: int = 0  # samples, in this turn


@dataclass(frozen=True)
class StreamStart:
    pipe_seed: int | None  # a DataPipe's
    seeding: bytes | None
    generator: GeneratorStates  # the loader's
    seeds: Seeds = field(default_factory=dict)

    def replayable(self) -> "StreamStart":
        return self


@dataclass(frozen=True)
class StreamCursor:
    samples: int
    workers: tuple[WorkerState, ...]
    turn: int
    rng_log: list[LogEntry]
    # These two are set if the epoch began on other hardware. Each of `workers` then stands for one of that time.
    began_with_workers: int | None = None
    shards: tuple[tuple[LogicalShard, ...], ...] | None = None  # that each reads, if the ranks have changed

    @property
    def can_seek(self) -> bool:
        return any(state.snapshot for state in self.workers)

    def replayable(self) -> "StreamCursor":
        if self.shards is not None:  # Their samples were counted only from where they changed hands.
            raise CheckpointError("A stream that has changed hands in mid-epoch cannot be replayed.")
        return replace(self, workers=tuple(WorkerState(state.samples) for state in self.workers))

    def summary(self) -> "StreamCursor":
        counts = tuple(WorkerState(state.samples, state.snapshot_at) for state in self.workers)
        return replace(self, workers=counts, rng_log=[])


@dataclass(frozen=True)
class StreamCarryOver:
    seeding: bytes | None
    workers: Snapshots
    generator: GeneratorStates
    seeds: Seeds = field(default_factory=dict)
    order: Any = None  # the random states inside a pipeline that was not seeded

    def replayable(self) -> "StreamCarryOver":
        return replace(self, workers=())


# Other libraries' loaders


class AdaptedPlace(NamedTuple):
    batches: int = 0
    snapshot_at: int = 0  # batches read when `snapshot` was taken
    snapshot: Snapshot | None = None  # the library's own state
    is_end: bool = False


@dataclass(frozen=True)
class AdaptedHistory:
    """Both the start and the carry-over: a state of the library, and the reading that has followed it."""

    between: Snapshot | None
    launch: RngState | None  # from which persistent workers were seeded
    attributes: Attributes | None
    passes: tuple[tuple[int, int | None], ...] = ()  # each one's epoch, and the batches that it read; None for all
    generator: bytes | None = None
    origin: AdaptedPlace | None = None  # where the pass began, if the loader went on from a broken-off one

    def replayable(self) -> "AdaptedHistory":
        return AdaptedHistory(None, self.launch, None, generator=self.generator)


@dataclass(frozen=True)
class AdaptedCursor:
    place: AdaptedPlace
    rng_log: list[LogEntry]
    samples: None = None  # The patch sees only batches.
    remainder: Remainder | None = None  # if the adapter can name it
    is_resharded: bool = False  # whether the epoch began with other ranks, workers or batch sizes

    @property
    def can_seek(self) -> bool:
        return self.place.snapshot is not None

    def replayable(self) -> "AdaptedCursor":
        return replace(self, place=self.place._replace(snapshot_at=0, snapshot=None))

    def summary(self) -> "AdaptedCursor":
        return replace(self.replayable(), rng_log=[], remainder=self.remainder and self.remainder.summary())


Start = IndexedStart | StreamStart | AdaptedHistory
Cursor = IndexedCursor | StreamCursor | AdaptedCursor
CarryOver = IndexedCarryOver | StreamCarryOver | AdaptedHistory
