"""Dealing the rest of an epoch to other ranks, where each rank has read a part of its own.

`streams.py` does that for a stream, and `shards.py` for a loader that can name the bytes that it has left. Both are
pure functions of the saved positions, so all ranks work out the same deal without talking.
"""

from dataclasses import dataclass
from typing import Protocol

from ..layout import Layout
from ..position import Position, Saved


@dataclass(frozen=True)
class Resharded:
    position: Position  # in the new layout, as if this rank had saved it
    ranks: frozenset[int]  # whose positions it was made from
    exact: bool = False  # whether its batches are those that the saved run would have had
    warning: str | None = None  # why it may be wrong


class Resharder(Protocol):
    """Each of the two modules is one."""

    def can_reshard(self, saved: Layout, layout: Layout) -> bool:
        """Whether the layouts allow it."""

    def reshard(self, saved: Saved, template: Position, layout: Layout) -> Resharded:
        """The part of the rank that has `layout`, in a copy of `template`. Raises `IncompatibleError`."""
