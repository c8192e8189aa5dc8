"""`torchdata.nodes`."""

import gc
from collections.abc import Iterator
from typing import Any

from .adapter import LoaderAdapter, derives_from

_MOST_SOURCES = 1000  # Longer collections are data.


class NodesAdapter(LoaderAdapter):
    retraces = True  # A state from after the end leads some nodes into the same epoch again.

    @classmethod
    def matches(cls, loader: Any) -> bool:
        return derives_from(loader, "torchdata.nodes", "Loader")

    def pipeline_settings(self) -> dict[str, Any]:
        batchers = [node for node in _nodes(self.loader.root) if derives_from(node, "torchdata.nodes", "Batcher")]
        return {"batch sizes": sorted(node.batch_size for node in batchers)}

    def iterate(self) -> Iterator[Any]:
        restores, batches = self.loaded_state() is not None, iter(self.loader)
        if restores:
            _mend_restored(getattr(self.loader, "_it", None))
        return batches

    def loaded_state(self) -> Any:
        return getattr(self.loader, "_next_iter_state_dict", None)


def _mend_restored(iterator: Any) -> None:
    # After a state from an epoch's end, the iterator would go on returning that state.
    if getattr(iterator, "_cached_state_dict", None) is not None and iterator._cached_item is None:
        iterator._cached_state_dict = None
    # A node that is not read again would take its epoch for one that it has yet to begin, and repeat it.
    for node in _nodes(iterator):
        if getattr(node, "_started", None) is False and getattr(node, "_num_yielded", None):
            node._started = True


def _nodes(root: Any) -> list[Any]:
    found = [root]
    for node in found:
        found += [source for source in _sources(node) if not any(source is known for known in found)]
    return found


def _sources(holder: Any, levels: int = 2) -> Iterator[Any]:
    # `vars` would make Python slower at a node's attributes from then on. The first level may be their dict.
    for value in gc.get_referents(holder):
        if derives_from(value, "torchdata.nodes", "BaseNode"):
            yield value
        elif levels and isinstance(value, (dict, list, tuple)) and len(value) <= _MOST_SOURCES:
            yield from _sources(value, levels - 1)
