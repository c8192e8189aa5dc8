"""The shape of a loader's data, and of its spread over ranks and workers.

A position counts samples and batches, so it means something only together with a layout. Comparing the saved layout
with the present one is how a load learns whether the position still fits.
"""

from dataclasses import dataclass, field
from typing import Any

# `Layout.kind`. For another library's loader it is the name of that loader's class.
INDEXED = "indexed"
STREAM = "stream"

# `Layout.mode`: who gives each rank its batches.
BY_ACCELERATE = "sharded by Accelerate"  # All ranks go through one order, and each keeps its share of every step.
BY_THE_DATA = "sharded by the data"  # Each rank reads a part of its own.
DISPATCHED = "dispatched"  # Rank 0 reads for all.

# `Layout.split`: how a stream was cut into the ranks' parts, where the patch can cut it that way again.
BY_FILE = "by file"  # as Accelerate does. A kind of stream may add ways of its own.

# The key in `Layout.settings` for the workers of a loader that has them inside its pipeline, as a list of numbers.
WORKERS = "workers"

# The fields that decide how ranks and workers read, and what an error message calls each.
_COMPARED_FIELDS = {
    "mode": "way of spreading batches over ranks",
    "workers": "number of workers",
    "world": "world size",
    "batch_size": "batch size",
    "split_batches": "split_batches setting",
    "shares": "number of shares",
}


@dataclass(frozen=True)
class Layout:
    kind: str
    batch_size: int | None  # on one rank
    workers: int | None
    length: Any  # of the data, as of now; None if unknown
    elastic: bool  # whether one rank's position tells where all ranks are
    shares: int = 1  # ranks among which the source itself divides each step; 1 if it is dispatched or split already
    mode: str = BY_ACCELERATE
    world: int = 1  # data-parallel ranks
    rank: int = 0
    split_batches: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # others that decide what a batch is, by name
    prepared_length: Any = None  # of all ranks' data, as of `prepare`
    length_follows_epoch: bool = False  # whether `set_epoch` may change the length
    label: str | None = None  # tells apart the loaders of a script where all else is equal
    split: str | None = None
    possible_splits: tuple[str, ...] = ()  # that this stream could be given, the likeliest first
    state_may_hold_samples: bool = True  # False for a library whose states only name them

    @property
    def samples_per_step(self) -> int | None:
        """Over all ranks. None if batches have no fixed size."""
        if self.batch_size is None:
            return None
        if self.mode == DISPATCHED and self.split_batches:
            return self.batch_size
        return self.batch_size * self.world

    @property
    def is_split_stream(self) -> bool:
        return self.kind == STREAM and self.mode == BY_THE_DATA

    @property
    def is_adapted(self) -> bool:
        """Whether this is another library's loader."""
        return self.kind not in (INDEXED, STREAM)

    def is_resized_from(self, saved: "Layout") -> bool:
        """Whether a step now means other samples."""
        return any(self._differs(saved, name) for name in ("world", "batch_size", "split_batches", "shares"))

    def reads_as(self, saved: "Layout") -> bool:
        """Whether ranks and workers read as they did, so that even their random draws can go on."""
        return self.kind == saved.kind and not any(self._differs(saved, name) for name in _COMPARED_FIELDS)

    def has_parts_of(self, saved: "Layout") -> bool:
        """Whether each rank reads the same part of the data as it did."""
        return self.mode == saved.mode and self.world == saved.world

    def reads_part_of(self, saved: "Layout") -> bool:
        """Whether this rank reads the very part that the rank with `saved` did."""
        return self.rank == saved.rank and self.has_parts_of(saved)

    def resembles(self, saved: "Layout") -> tuple[bool, ...]:
        """How likely this is the loader that `saved` came from. A greater result is likelier."""
        same_data = self.other_data_than(saved) is None
        return same_data, self.label == saved.label, self.batch_size == saved.batch_size

    def other_data_than(self, saved: "Layout") -> str | None:
        """What shows that the data has changed."""
        if self.kind != saved.kind:
            return f"the kind of data was {saved.kind} and is {self.kind}"
        if self.mode == BY_THE_DATA and self.has_parts_of(saved) and self.rank != saved.rank:
            return None  # The lengths are those of different parts.
        if saved.prepared_length is not None and self.prepared_length == saved.prepared_length:
            return None  # Any other difference is the run's own doing, as with a curriculum.
        if self.is_split_stream or saved.is_split_stream:
            if saved.prepared_length is None and not self.has_parts_of(saved):
                return None  # Only the lengths of the ranks' parts are known, and those are other parts now.
            if saved.prepared_length is not None:
                return f"the dataset length was {saved.prepared_length} and is {self.prepared_length}"
        if self.length == saved.length or (saved.prepared_length is None and self.length_follows_epoch):
            return None
        return f"the dataset length was {saved.length} and is {self.length}"

    def obstacle_to(self, saved: "Layout") -> str | None:
        """Why an epoch that began under `saved` cannot be finished under this layout."""
        other_data = self.other_data_than(saved)
        if other_data and not self._is_explained_by_world_size(saved):
            return other_data
        for name, before in saved.settings.items():
            if self.settings.get(name, before) != before:
                return f"{name} {before} became {self.settings[name]}"
        changed = [
            name for name in _COMPARED_FIELDS if self._differs(saved, name) and not self._may_change(saved, name)
        ]
        if len(changed) > 1 and "shares" in changed:
            changed.remove("shares")  # It follows from the rest.
        return ", ".join(self._describe(saved, name) for name in changed) or None

    def may_reshard_adapted(self, saved: "Layout") -> bool:
        """Whether this is another library's loader as it was, on ranks that each read a part of their own."""
        return self.is_adapted and self.mode == saved.mode == BY_THE_DATA and self.other_data_than(saved) is None

    def has_batches_of(self, saved: "Layout") -> bool:
        """Whether all but the workers is as it was."""
        others = {WORKERS: None}
        return not self.is_resized_from(saved) and self.settings | others == saved.settings | others

    def split_of(self, saved: "Layout") -> str | None:
        """How to cut this stream into the parts that the ranks had under `saved`. None if that cannot be done."""
        if saved.split is not None:
            return saved.split if saved.split in self.possible_splits else None
        is_before_format_3 = saved.label is None  # It did not record the split.
        return self.possible_splits[0] if is_before_format_3 and self.possible_splits else None

    def _is_explained_by_world_size(self, saved: "Layout") -> bool:
        """If the world size has changed and may not, each rank's data is bound to differ. It is the cause to name."""
        return self.kind == saved.kind and self.world != saved.world and not self._may_change(saved, "world")

    def _may_change(self, saved: "Layout", name: str) -> bool:
        if self.kind == STREAM:
            return name not in ("mode", "world") or self._can_reshard_stream(saved)
        if name == "workers":
            return self.kind == INDEXED
        if name == "mode" and DISPATCHED in (saved.mode, self.mode):
            return False
        return saved.elastic and self.elastic

    def _can_reshard_stream(self, saved: "Layout") -> bool:
        """Whether this stream can stand in for the one that any rank read under `saved`."""
        if saved.is_split_stream:
            return self.split_of(saved) is not None
        return not self.is_split_stream or self.split is not None

    def _differs(self, saved: "Layout", name: str) -> bool:
        return getattr(self, name) != getattr(saved, name)

    def _describe(self, saved: "Layout", name: str) -> str:
        return f"the {_COMPARED_FIELDS[name]} was {getattr(saved, name)} and is {getattr(self, name)}"
