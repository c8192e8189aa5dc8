"""Telling samplers and datasets the epoch, however deeply they are wrapped."""

from collections.abc import Iterator
from typing import Any

from accelerate.data_loader import IterableDatasetShard


def _wrapped(node: Any, names: tuple[str, ...]) -> Iterator[Any]:
    for name in names:
        child = getattr(node, "__dict__", {}).get(name)
        if name.endswith("s") and isinstance(child, (list, tuple, dict)):
            yield from child.values() if isinstance(child, dict) else child
        elif child is not None:
            yield child


def samplers_of(node: Any) -> list[Any]:
    """The batch samplers and samplers below `node`, outermost first."""
    found = list(_wrapped(node, ("batch_sampler", "sampler", "samplers")))
    found += [inner for outer in found for inner in samplers_of(outer)]
    return list({id(sampler): sampler for sampler in found}.values())


def set_dataset_epoch(dataset: Any, epoch: int, asked: bool = True, wrapped: bool = False) -> None:
    """Unless the script has `asked`, a wrapped dataset that it has moved further on by itself is left there."""
    if isinstance(dataset, IterableDatasetShard):
        dataset.epoch = epoch
        set_dataset_epoch(dataset.dataset, epoch, asked, wrapped)
    elif hasattr(dataset, "set_epoch"):  # It decides what its own children hear.
        now = getattr(dataset, "epoch", None)
        if asked or not (wrapped and isinstance(now, int) and now > epoch):
            dataset.set_epoch(epoch)
    else:
        for child in _wrapped(dataset, ("dataset", "datasets")):
            set_dataset_epoch(child, epoch, asked, wrapped=True)


def set_epoch(loader: Any, epoch: int, asked: bool = True) -> None:
    for sampler in samplers_of(loader):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
    set_dataset_epoch(loader.dataset, epoch, asked)
