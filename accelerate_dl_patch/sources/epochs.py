"""Telling samplers and datasets the epoch.

Stock looks at fixed depths, so a sampler under one more wrapper gives the same order in every epoch. An epoch that the
script names reaches any depth. One that the loader has only counted goes no deeper than on stock: a script with a
checkpoint of its own restarts that count, and would skip through another order.
"""

from collections.abc import Iterator
from enum import Enum, auto
from functools import partial
from typing import Any

from accelerate.data_loader import IterableDatasetShard

from ..state.walk import Part, walk

_SAMPLER_NAMES = ("batch_sampler", "sampler", "samplers")


class Reach(Enum):
    """Who hears of an epoch."""

    AS_STOCK = auto()  # The script has never called `set_epoch`.
    ALL = auto()  # It is calling now.
    ALL_BEHIND = auto()  # It has called before, and may have moved a wrapped dataset further on by itself.


def _wrapped(names: tuple[str, ...], part: Part) -> Iterator[Part]:
    """The values of the attributes `names`. One with a plural name may be a collection of them."""
    for name in names:
        child = getattr(part.value, "__dict__", {}).get(name)
        if name.endswith("s") and isinstance(child, (list, tuple, dict)):
            entries = child.values() if isinstance(child, dict) else child
            yield from (Part(name, entry) for entry in entries)
        elif child is not None:
            yield Part(name, child)


def samplers_of(loader: Any) -> list[Any]:
    """Its batch samplers and samplers, outermost first."""
    parts = walk(loader, partial(_wrapped, _SAMPLER_NAMES))
    return [part.value for part in parts if part.value is not loader]


def _inner_samplers(part: Part) -> Iterator[Part]:
    # A sampler that has `set_epoch` decides what its own children hear. Stock tells a batch sampler's child anyway.
    if part.path.endswith("batch_sampler") or not part.path or not hasattr(part.value, "set_epoch"):
        yield from _wrapped(_SAMPLER_NAMES, part)


def _inner_datasets(part: Part) -> Iterator[Part]:
    if isinstance(part.value, IterableDatasetShard):
        yield Part(part.path, part.value.dataset)  # Accelerate's own wrapper does not count as one.
    elif not hasattr(part.value, "set_epoch"):  # One that has it decides what its own children hear.
        yield from _wrapped(("dataset", "datasets"), part)


def set_dataset_epoch(dataset: Any, epoch: int, reach: Reach) -> None:
    for path, inner, _ in walk(dataset, _inner_datasets):
        if isinstance(inner, IterableDatasetShard):
            inner.epoch = epoch
        elif hasattr(inner, "set_epoch") and (not path or _hears_through_wrappers(inner, epoch, reach)):
            inner.set_epoch(epoch)


def _hears_through_wrappers(dataset: Any, epoch: int, reach: Reach) -> bool:
    present = getattr(dataset, "epoch", None)
    is_further_on = isinstance(present, int) and present > epoch
    return reach is Reach.ALL or (reach is Reach.ALL_BEHIND and not is_further_on)


def _samplers_that_stock_tells(loader: Any) -> list[Any]:
    outer = getattr(loader, "batch_sampler", None)
    inner = getattr(outer, "batch_sampler", None)
    return [outer, getattr(outer, "sampler", None), getattr(inner, "sampler", None)]


def set_epoch(loader: Any, epoch: int, reach: Reach) -> None:
    if reach is Reach.AS_STOCK:
        samplers = _samplers_that_stock_tells(loader)
    else:
        samplers = [part.value for part in walk(loader, _inner_samplers) if part.value is not loader]
    for sampler in samplers:
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
    set_dataset_epoch(loader.dataset, epoch, reach)
