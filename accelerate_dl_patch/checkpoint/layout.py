"""The shape of a loader's data, and of its spread over ranks and workers.

A position counts samples and batches, so it means something only together with a layout. `decide.py` compares the saved
layout with the present one, to learn whether the position still fits.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

# `Layout.kind`. For another library's loader it is the name of that loader's class.
INDEXED = "indexed"
STREAM = "stream"

# `Layout.mode`: who gives each rank its batches.
BY_ACCELERATE = "sharded by Accelerate"  # All ranks go through one order, and each keeps its share of every step.
BY_THE_DATA = "sharded by the data"  # Each rank reads a part of its own.
DISPATCHED = "dispatched"  # Rank 0 reads for all.

# `Layout.split`: how a stream was cut into the ranks' parts, where the patch can cut it that way again.
BY_FILE = "by file"  # as Accelerate does. A kind of stream may add ways of its own.
UNRECORDED = "not recorded"  # The likeliest of the `possible_splits` is taken for it.

# The key in `Layout.settings` for the workers of a loader that has them inside its pipeline, as a list of numbers.
WORKERS = "workers"


class Pipeline(NamedTuple):
    """Of a stream whose steps are known."""

    outlines: tuple[bytes, ...]  # which only its kind can read
    sources: tuple[int, ...]  # checksums


@dataclass(frozen=True)
class Layout:
    kind: str
    batch_size: int | None  # on one rank
    workers: int | None
    length: int | str | None  # of the data, as of now; None if unknown
    elastic: bool  # whether one rank's position tells where all ranks are
    shares: int = 1  # ranks among which the source itself divides each step; 1 if it is dispatched or split already
    mode: str = BY_ACCELERATE
    world: int = 1  # data-parallel ranks
    rank: int = 0
    split_batches: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # others that decide what a batch is, by name
    prepared_length: int | str | None = None  # of all ranks' data, as of `prepare`
    length_follows_epoch: bool = False  # whether `set_epoch` may change the length
    label: str | None = None  # tells apart the loaders of a script where all else is equal
    split: str | None = None
    possible_splits: tuple[str, ...] = ()  # that this stream could be given, the likeliest first
    state_may_hold_samples: bool = True  # False for a library whose states only name them
    pipeline: Pipeline | None = None

    @property
    def samples_per_step(self) -> int | None:
        """Over all ranks. None if batches have no fixed size."""
        if self.batch_size is None:
            return None
        if self.mode == DISPATCHED and self.split_batches:
            return self.batch_size
        return self.batch_size * self.world

    def has_other_mix_than(self, other: "Layout") -> bool:
        """Whether a stream has some of the same sources, and some others."""
        if self.pipeline is None or other.pipeline is None:
            return False
        own, others = set(self.pipeline.sources), set(other.pipeline.sources)
        return own != others and not own.isdisjoint(others)

    @property
    def is_split_stream(self) -> bool:
        return self.kind == STREAM and self.mode == BY_THE_DATA
