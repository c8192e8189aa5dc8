"""Loaders of other libraries, and the table that finds the adapter for one.

Such a loader splits, batches and prefetches its data in ways of its own, which rebuilding it would lose. So it is
iterated as it is, and an adapter tells the patch how to save and restore it.

    adapter.py     `LoaderAdapter`, the public protocol
    resizable.py   what an adapter adds to resume on other ranks or workers
    source.py      an adapter as a `Source`, which is all that the rest of the patch sees
    reader.py      one pass over the loader, with a state every few batches
    history.py     what earlier passes have left behind in the loader

Each library has a file or a folder, and its private names appear only there. No library is imported before the script
has built one of its loaders.
"""

from typing import Any

from . import litdata, mosaic, webdataset
from .adapter import LoaderAdapter, parts_from
from .energon import EnergonAdapter
from .litdata import LitDataAdapter, LitDatasetAdapter
from .mosaic import MosaicAdapter
from .nodes import NodesAdapter
from .webdataset import WebDatasetAdapter

_adapters: list[type[LoaderAdapter]] = []


def register_adapter(adapter: type[LoaderAdapter]) -> type[LoaderAdapter]:
    """Make `accelerator.prepare` use `adapter` for the loaders it matches. Later ones win. Works as a decorator."""
    if not (isinstance(adapter, type) and issubclass(adapter, LoaderAdapter)):
        raise TypeError(f"register_adapter takes a subclass of LoaderAdapter, not {adapter!r}.")
    if adapter.matches.__func__ is LoaderAdapter.matches.__func__:  # type: ignore[attr-defined]
        raise TypeError(f"{adapter.__name__} must define the class method matches(loader).")
    _adapters.insert(0, adapter)
    return adapter


def adapter_for(loader: Any) -> type[LoaderAdapter] | None:
    return next((adapter for adapter in _adapters if adapter.matches(loader)), None)


def holds_sharded_dataset(stream: Any) -> bool:
    """Whether it has a part that splits by rank when iterated, but that it might only index, or not read at all."""
    if webdataset.splits_by_node(stream):
        return True
    return any(parts_from(stream, *kind) for kind in (litdata.DATASET, mosaic.DATASET))


for _adapter in (NodesAdapter, WebDatasetAdapter, LitDatasetAdapter, LitDataAdapter, MosaicAdapter, EnergonAdapter):
    register_adapter(_adapter)
