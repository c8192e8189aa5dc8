"""`torchdata.nodes`.

Its `Loader` has `state_dict` and `load_state_dict`, so the defaults of `LoaderAdapter` do most of the work. This file
adds two things. It finds the batch size, which is set in a node and not in the loader. And it corrects two flags that a
restore leaves wrong, with which a resumed run would repeat an epoch.
"""

import gc
from collections.abc import Iterator
from typing import Any

from ..sources.adapted.adapter import LoaderAdapter
from ..state.walk import Part, derives_from, walk

_MOST_SOURCES = 1000  # Longer collections are data.
_MOST_LEVELS = 2  # of collections between two nodes. The first may be the dict of a node's attributes.


class NodesAdapter(LoaderAdapter):
    # A state from after the end leads some nodes into the same epoch again, so a resume reads up to the end instead.
    retraces = True
    can_be_reopened = True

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
    return [part.value for part in walk(root, _held_by) if part.depth == 0]


def _held_by(part: Part) -> Iterator[Part]:
    """The nodes in it, at depth 0, and the collections that may hold more."""
    for value in gc.get_referents(part.value):  # `vars` would make Python slower at a node's attributes from then on.
        is_short_collection = isinstance(value, (dict, list, tuple)) and len(value) <= _MOST_SOURCES
        if derives_from(value, "torchdata.nodes", "BaseNode"):
            yield Part("", value)
        elif is_short_collection and part.depth < _MOST_LEVELS:
            yield Part("", value, part.depth + 1)
