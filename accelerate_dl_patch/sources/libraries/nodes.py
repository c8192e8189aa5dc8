"""`torchdata.nodes`."""

from typing import Any

from .adapter import LoaderAdapter, derives_from


class NodesAdapter(LoaderAdapter):
    @classmethod
    def matches(cls, loader: Any) -> bool:
        return derives_from(loader, "torchdata.nodes", "Loader")
