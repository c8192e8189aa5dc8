"""What an adapter adds if its loader can finish an epoch with other ranks, workers or batch sizes.

This is not public API. `checkpoint/reshard/shards.py` decides who reads what. The adapter only names what is left, and
reads what it is given.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from ...checkpoint.remainder import Remainder
from .adapter import LoaderAdapter

RemainderLater = Callable[[], Remainder | None]


class ResizableAdapter(LoaderAdapter, ABC):
    @abstractmethod
    def remainder_later(self) -> RemainderLater:
        """What is left after the latest batch. This is called for every batch, and its result only for a checkpoint."""

    @abstractmethod
    def check(self, remainder: Remainder) -> None:
        """Raises `IncompatibleError` if the loader, as it is now, cannot read `remainder`."""

    @abstractmethod
    def state_for(self, remainder: Remainder, epoch: int, seed: str) -> Any:
        """A state for `restore`, from which the loader reads just `remainder`. No other rank has the same `seed`."""

    @abstractmethod
    def refitted(self, state: Any, epoch: int) -> Any:
        """A state from the middle of `epoch`, made to give the same batches with the present number of workers."""
