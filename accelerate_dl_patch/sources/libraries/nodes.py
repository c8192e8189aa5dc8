"""`torchdata.nodes`."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from .adapter import LoaderAdapter, derives_from


class NodesAdapter(LoaderAdapter):
    retraces = True  # A state from after the end leads some nodes into the same epoch again.

    @classmethod
    def matches(cls, loader: Any) -> bool:
        return derives_from(loader, "torchdata.nodes", "Loader")

    def pipeline_settings(self) -> dict[str, Any]:
        batchers = [node for node in _nodes(self.loader.root) if derives_from(node, "torchdata.nodes", "Batcher")]
        return {"batch sizes": [node.batch_size for node in batchers]}

    def iterate(self) -> Iterator[Any]:
        restores, batches = self.loaded_state() is not None, iter(self.loader)
        # A restored node that is not read again would take its epoch for one that it has yet to begin, and repeat it.
        for node in _nodes(self.loader.root) if restores else ():
            if getattr(node, "_started", None) is False and getattr(node, "_num_yielded", None):
                node._started = True
        return batches

    def loaded_state(self) -> Any:
        return getattr(self.loader, "_next_iter_state_dict", None)


def _is_node(thing: Any) -> bool:
    return derives_from(thing, "torchdata.nodes", "BaseNode")


def _nodes(root: Any) -> list[Any]:
    found = [root]
    for node in found:
        for value in list(vars(node).values()):
            group = (
                value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]
            )
            found += [each for each in takewhile(_is_node, group) if not any(each is known for known in found)]
    return found
