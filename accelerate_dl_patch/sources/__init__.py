"""Where batches come from, and how to get back to a place in them. Start with `contract.py`."""

from torch.utils.data import DataLoader, IterableDataset

from .adapted.adapter import LoaderAdapter
from .adapted.source import AdaptedSource
from .contract import Sharding, Source
from .indexed.source import IndexedSource
from .stream.source import StreamSource


def source_for(loader: DataLoader | LoaderAdapter, sharding: Sharding) -> Source:
    """`loader` is a `DataLoader`, or the adapter of another library's loader."""
    if isinstance(loader, LoaderAdapter):
        return AdaptedSource(loader, sharding)
    if isinstance(loader.dataset, IterableDataset):
        return StreamSource(loader, sharding)
    return IndexedSource(loader, sharding)
