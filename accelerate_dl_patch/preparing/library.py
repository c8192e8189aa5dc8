"""What `prepare` has to know about the datasets of another library, and the table of those libraries."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

OfRankZero = Callable[[str, Any], Any]  # from a value's name and this rank's value to that of rank 0


class Certainty(Enum):
    """How sure it is that a dataset gives each rank only its own part."""

    CERTAIN = auto()
    CALLED = auto()  # The script has cut some dataset into that many parts. The ranks compare their samples.
    INSIDE = auto()  # A part of it splits by rank if it is iterated. The ranks compare their samples.
    UNTESTABLE = auto()  # The same, but to read that part would change it.


class SplitSign(NamedTuple):
    cause: str  # for the log
    certainty: Certainty


class DatasetLibrary:
    """Each method is asked about every loader, and has to leave those of other libraries alone."""

    def split_sign(self, loader: DataLoader, world: int) -> SplitSign | None:
        """What shows that the loader's dataset is split over `world` ranks, beyond `StreamKind.own_split`."""
        return None

    def share_shuffles(self, loader: DataLoader, is_split: bool, of_rank_zero: OfRankZero) -> None:
        """Give shuffles that were made without a seed the order that they have on rank 0.

        Args:
            loader: The script's loader, before Accelerate has split it.
            is_split: Whether its data is split by rank already.
            of_rank_zero: It waits for rank 0, so call it only for a dataset that needs it.
        """


LIBRARIES: list[DatasetLibrary] = []  # `integrations/` fills it.


def split_sign(loader: DataLoader, world: int) -> SplitSign | None:
    return next(filter(None, (library.split_sign(loader, world) for library in LIBRARIES)), None)
