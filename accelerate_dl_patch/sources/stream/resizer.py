"""What a kind of stream adds to finish an epoch that began with other ranks or workers.

With the defaults, the number of workers may change and the number of ranks may not. `possible_splits` and `copy_for`
let the ranks change. `limit_files` and `file_queues` also give work to ranks that are added.

The kind's `describe` then has to give a `whole_size`. Without it, a change of the data can pass for a resize.
"""

import copy
from typing import Any, NamedTuple

from ...checkpoint.states import LogicalShard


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


class Resizer:
    def copy(self, dataset: Any) -> Any:
        """One that can be read beside the original."""
        return copy.deepcopy(dataset)

    def possible_splits(self, dataset: Any, may_dispatch: bool) -> tuple[str, ...]:
        """The splits that `copy_for` can redo, the likeliest first: `BY_FILE`, or the `cause` of an `OwnSplit`.

        They include those of other world sizes, also if the dataset is not split now.
        `may_dispatch` is False if the script has passed `dispatch_batches=False`.
        """
        return ()

    def copy_for(self, dataset: Any, shard: LogicalShard) -> Any:
        """A copy that gives what rank `shard.rank` of `shard.world` was given, or all of it if `shard.split` is None.

        `dataset` is this rank's, split as it is now, or else the one that Accelerate has cut it from by file. Leave the
        workers to `get_worker_info`, which tells the copy that it is in its old worker.
        """
        return self.copy(dataset)

    def cut_by_file(self, dataset: Any, rank: int, world: int) -> Any | None:
        """For `shard()`: the rank's part under `BY_FILE`. None if there are not enough files."""
        return None

    def limit_files(self, dataset: Any, limit: FileLimit) -> None:
        """Make a new copy keep to `limit`."""

    def file_queues(self, dataset: Any, state: Any) -> list[FileQueue] | None:
        """This worker's files as of `state`, which is None at the top. None if they cannot be read apart."""
        return None

    # A stream that was shuffled without a seed has another order in every run.

    def order(self, dataset: Any) -> Any:
        """The random states that were fixed when the stream was built, as plain values. None if there are none."""
        return None

    def restore_order(self, dataset: Any, whole: Any, part: tuple[int, int] | None, order: Any) -> None:
        """Give it an earlier run's `order`. `dataset` is `whole`, or the `part` that was cut from it by file."""
