"""What differs between kinds of stream. The defaults suit a user's own `IterableDataset`.

The rest of `stream/` asks these methods, and never what a dataset is. The kinds are listed in `kinds.py`.
"""

import copy
from typing import Any, NamedTuple

from ...checkpoint.states import Lane
from ...state.declared import declares_state


class OwnSplit(NamedTuple):
    """How a stream splits itself by rank."""

    cause: str
    ranks: int | None  # None if that does not show


class PipeSetup(NamedTuple):
    seed: int
    rank: int
    world: int


class FileLimit(NamedTuple):
    """The files that one copy of a stream reads, by their numbers."""

    kept: frozenset[int] | None = None  # None for all
    fenced: frozenset[int] = frozenset()  # To pass over one of these raises `ReachedFence`.

    def admits(self, number: int) -> bool:
        return self.kept is None or number in self.kept


class ReachedFence(GeneratorExit):
    """A pipeline's threads may still hold this when it is closed, and Python reports any other exception there."""


class FileQueue(NamedTuple):
    """Files that are read one after the other."""

    files: list[int]
    begun: int  # how many of them


class StreamKind:
    draws_seed = False  # whether torch's iterator draws one more seed, which all workers and ranks share

    def matches(self, dataset: Any) -> bool:
        return True

    def own_split(self, dataset: Any) -> OwnSplit | None:
        return None

    def size(self, dataset: Any) -> Any:
        """Something that changes with the data, for a stream that has no `len`."""
        return None

    def whole_size(self, dataset: Any) -> Any:
        """The same for all ranks' data."""
        return None

    def label(self, dataset: Any) -> str:
        return type(dataset).__name__

    def keeps_own_state(self, dataset: Any) -> bool:
        """If not, what it changes in its attributes is restored."""
        return declares_state(dataset)

    def goes_on_from_its_end(self, dataset: Any) -> bool:
        """Whether its next pass may depend on how the one before ended."""
        return True

    def begin_pass(self, dataset: Any, setup: PipeSetup | None) -> bool:
        """Before `iter`. Returns whether its `state_dict` can be trusted."""
        return True

    def load_state(self, dataset: Any, state: Any) -> None:
        dataset.load_state_dict(state)

    def seeking_note(self, dataset: Any) -> str | None:
        return None

    # The order of an unseeded pipeline

    def order(self, dataset: Any) -> Any:
        """The random states that were fixed when the stream was built."""
        return None

    def restore_order(self, dataset: Any, whole: Any, part: tuple[int, int] | None, order: Any) -> None:
        """`dataset` is `whole`, or the `part` that was cut from it by file."""

    # Other ranks and workers

    def possible_splits(self, dataset: Any, may_dispatch: bool) -> tuple[str, ...]:
        """The values of `Layout.split` that `copy_for` can follow, the likeliest first."""
        return ()

    def copy(self, dataset: Any) -> Any:
        """One that can be read beside the original."""
        return copy.deepcopy(dataset)

    def copy_for(self, whole: Any, lane: Lane) -> Any:
        """A copy that gives what the lane's rank was given."""
        return self.copy(whole)

    def limit_files(self, dataset: Any, limit: FileLimit) -> None:
        """Make a new copy keep to `limit`."""

    def file_queues(self, dataset: Any, state: Any) -> list[FileQueue] | None:
        """This worker's files, as of a `state_dict`. None if they cannot be read apart from each other."""
        return None
