"""`Accelerator.join_uneven_inputs`, which sets `even_batches` on Accelerate's shard wrapper in every loader.

A loader whose data is split already has no such wrapper, so stock's method is shown something in its place.
"""

import copy
import functools
from types import SimpleNamespace
from typing import Any

from accelerate import Accelerator

from ..patches import Function
from .shard import DataLoaderShard
from .spread import EachReads


class _Switch:
    def __init__(self, spread: EachReads) -> None:
        self._spread = spread

    @property
    def even_batches(self) -> bool:
        return self._spread.talks

    @even_batches.setter
    def even_batches(self, value: bool) -> None:
        self._spread.talks = value


def _as_stock_expects(loader: Any) -> Any:
    if not isinstance(loader, DataLoaderShard) or hasattr(getattr(loader, "batch_sampler", None), "even_batches"):
        return loader
    spread: Any = loader.patch_core.spread
    # As on stock, the setting is for map-style data only.
    return SimpleNamespace(batch_sampler=_Switch(spread if loader.patch_core.source.traits.jumps else EachReads()))


def patched_join_uneven_inputs(stock: Function) -> Function:
    @functools.wraps(stock)
    def join_uneven_inputs(self: Accelerator, *args: Any, **kwargs: Any) -> Any:
        view = copy.copy(self)
        view._dataloaders = [_as_stock_expects(loader) for loader in self._dataloaders]  # noqa: SLF001  Accelerate's.
        return stock(view, *args, **kwargs)

    return join_uneven_inputs
