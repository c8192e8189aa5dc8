"""`torchdata.nodes`."""

from typing import Any

from .adapter import LoaderAdapter, derives_from


class NodesAdapter(LoaderAdapter):
    retraces = True  # A state from after the end leads some nodes into the same epoch again.

    @classmethod
    def matches(cls, loader: Any) -> bool:
        return derives_from(loader, "torchdata.nodes", "Loader")
