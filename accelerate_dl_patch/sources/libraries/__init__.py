"""The table of outside libraries."""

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
    return webdataset.splits_by_node(stream) or any(
        parts_from(stream, *kind) for kind in (litdata.DATASET, mosaic.DATASET)
    )


for _adapter in (NodesAdapter, WebDatasetAdapter, LitDatasetAdapter, LitDataAdapter, MosaicAdapter, EnergonAdapter):
    register_adapter(_adapter)
