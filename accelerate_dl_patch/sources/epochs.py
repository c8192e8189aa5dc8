"""Telling samplers and datasets the epoch, however deeply they are wrapped.

Stock looks at fixed depths, so a sampler under one more wrapper gives the same order in every epoch.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from accelerate.data_loader import IterableDatasetShard

from ..state.walk import Part, walk

_SAMPLER_NAMES = ("batch_sampler", "sampler", "samplers")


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


def set_dataset_epoch(dataset: Any, epoch: int, asked: bool = True) -> None:
    """Unless the script has `asked`, a wrapped dataset that it has moved further on by itself is left there."""
    for path, inner, _ in walk(dataset, _inner_datasets):
        if isinstance(inner, IterableDatasetShard):
            inner.epoch = epoch
        elif hasattr(inner, "set_epoch"):
            present = getattr(inner, "epoch", None)
            is_further_on = path and isinstance(present, int) and present > epoch
            if asked or not is_further_on:
                inner.set_epoch(epoch)


def set_epoch(loader: Any, epoch: int, asked: bool = True) -> None:
    for _, sampler, _ in walk(loader, _inner_samplers):
        if sampler is not loader and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
    set_dataset_epoch(loader.dataset, epoch, asked)
