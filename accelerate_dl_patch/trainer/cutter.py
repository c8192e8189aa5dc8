"""What the hooks have to know of a back end that cuts each batch into micro-batches on its way to Trainer."""

from collections.abc import Iterator
from typing import Any, Protocol

from ..loaders.base import Loader


class BatchCutter(Protocol):
    def parts_under(self, trainer: Any) -> int:
        """Into how many micro-batches each batch will be cut. 1 if the back end is not in use."""

    def parts_left(self, loader: Loader) -> int:
        """The micro-batches that Trainer has yet to get of the last batch that `loader` handed out."""

    def before_window(self, iterator: Iterator[Any]) -> None:
        """Trainer is about to take the micro-batches of one optimizer step from `iterator`."""

    def on_trainer_resume(self, loader: Loader, lost_parts: int) -> None:
        """`loader` has been given a position, at which `parts_left` was `lost_parts`."""
