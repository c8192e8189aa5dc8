"""The records that say where a WebDataset is. Their field names are the keys in a checkpoint.

No record holds a sample or a path. Samples are named by where they lie, and shards by their place in the dataset's
list, so a state is small and still fits after the data has been moved.
"""

import random
import struct
from array import array
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...state.rng import RngState

_PACKED_SPAN = struct.Struct("<IQQQI")
NO_HEADER = 0  # `Span.header`, for a header that was not seen


class Span(NamedTuple):
    """A byte range of a shard that begins at a tar header, with what it takes to notice that the shard has changed."""

    shard: int  # its index in the dataset's list
    shard_size: int
    start: int
    stop: int
    header: int  # a checksum of the header at `start`

    def packed(self) -> bytes:
        """Packed spans can be joined at the speed of a copy, however large the shuffle buffer is."""
        return _PACKED_SPAN.pack(*self)

    def and_later(self, byte_ranges: list["Span"]) -> list["Span"]:
        """What is left of a shard's `byte_ranges`, if this is the rest of one of them."""
        return [self, *(byte_range for byte_range in byte_ranges if byte_range.start >= self.stop)]


def pack_spans(spans: list[Span]) -> bytes:
    return b"".join(span.packed() for span in spans)


def unpack_spans(packed: bytes) -> list[Span]:
    return [Span(*fields) for fields in _PACKED_SPAN.iter_unpack(packed)]


def pack_generator(generator: random.Random) -> bytes:
    return array("I", generator.getstate()[1]).tobytes()


def restore_generator(generator: random.Random, packed: bytes) -> None:
    generator.setstate((random.Random.VERSION, tuple(array("I", packed)), None))


@dataclass(frozen=True)
class TarState:
    shards_done: int
    rest: bytes | None  # the packed span of what is left of the next shard, or of a byte range in it; None for all
    ended: bool


BEFORE_ALL_SHARDS = TarState(shards_done=0, rest=None, ended=False)


@dataclass(frozen=True)
class ShuffleState:
    spans: bytes  # of the samples in the buffer, in its order
    generator: bytes
    draining: bool  # whether its input has ended


@dataclass(frozen=True)
class SweepState:
    """A place in one run through the stages."""

    shard_seeds: list[Any]  # one for each stage that orders the shards
    tar: TarState
    shuffles: tuple[ShuffleState, ...]
    # `batched` holds the first sample of its next batch. The fields above are then from just before it took that
    # sample, and this is what the global generators held at that moment.
    rng_before_held: RngState | None
    ranges: bytes | None = None  # packed, to read in place of its own shards if the epoch began on other hardware


@dataclass(frozen=True)
class RepeatState:
    sweeps_done: int
    items: int  # yielded in this epoch, over all sweeps


@dataclass(frozen=True)
class PipelineCarryOver:
    """What a copy of the dataset keeps from one epoch to the next."""

    epochs: list[int]  # of the stages that count them
    generators: list[bytes]  # that the script has given to shuffles
    rng: RngState | None  # a worker's global generators; None in the training process


@dataclass(frozen=True)
class PipelineState:
    """Where one worker is, or the training process if there are no workers."""

    summary: str  # of the pipeline that this state fits
    carry_over: PipelineCarryOver
    repeat: RepeatState | None  # None once the worker has no more batches in this epoch
    sweep: SweepState | None  # None if the latest sweep has no more items


@dataclass(frozen=True)
class LoaderState:
    workers: tuple[PipelineState, ...]
    seeding: bytes | None  # the generator state that the workers' seeds were drawn from
    repeat: RepeatState | None  # of the loader itself; None between epochs
