"""`torchdata.nodes`.

Its `Loader` has `state_dict` and `load_state_dict`, so the defaults of `LoaderAdapter` do most of the work. This file
adds two things. It finds the batch size, which is set in a node and not in the loader. And it mends two flags that a
restore leaves wrong, with which a resumed run would repeat an epoch.
"""

import gc
from collections.abc import Iterator
from typing import Any

from ..sources.adapted.adapter import LoaderAdapter, derives_from

_MOST_SOURCES = 1000  # Longer collections are data.


class NodesAdapter(LoaderAdapter):
    # A state from after the end leads some nodes into the same epoch again, so a resume reads up to the end instead.
    retraces = True

    @classmethod
    def matches(cls, loader: Any) -> bool:
        return derives_from(loader, "torchdata.nodes", "Loader")

    def pipeline_settings(self) -> dict[str, Any]:
        batchers = [node for node in _nodes(self.loader.root) if derives_from(node, "torchdata.nodes", "Batcher")]
        return {"batch sizes": sorted(node.batch_size for node in batchers)}

    def iterate(self) -> Iterator[Any]:
        restores = self.loaded_state() is not None  # Ask first, because `iter` uses the state up.
        batches = iter(self.loader)
        if restores:
            iterator = getattr(self.loader, "_it", None)  # A subclass may hand out a wrapper around it.
            _drop_stale_cached_state(iterator)
            _mark_restored_nodes_as_started(iterator)
        return batches

    def loaded_state(self) -> Any:
        return getattr(self.loader, "_next_iter_state_dict", None)


def _drop_stale_cached_state(iterator: Any) -> None:
    """After a state from an epoch's end, the iterator would go on returning that state."""
    has_cached_state = getattr(iterator, "_cached_state_dict", None) is not None
    if has_cached_state and iterator._cached_item is None:
        iterator._cached_state_dict = None


def _mark_restored_nodes_as_started(iterator: Any) -> None:
    """A node that is not read again would take its epoch for one that it has yet to begin, and repeat it."""
    for node in _nodes(iterator):
        if getattr(node, "_started", None) is False and getattr(node, "_num_yielded", None):
            node._started = True


def _nodes(root: Any) -> list[Any]:
    """`root` and every node that it reads from, each once."""
    found = [root]
    for node in found:  # The list grows as we go.
        found += [source for source in _sources(node) if not any(source is known for known in found)]
    return found


def _sources(holder: Any, levels: int = 2) -> Iterator[Any]:
    """The nodes in the attributes of `holder`, also inside a list or a dict."""
    # `vars` would make Python slower at a node's attributes from then on. The first level may be their dict.
    for value in gc.get_referents(holder):
        if derives_from(value, "torchdata.nodes", "BaseNode"):
            yield value
        elif levels and isinstance(value, (dict, list, tuple)) and len(value) <= _MOST_SOURCES:
            yield from _sources(value, levels - 1)
