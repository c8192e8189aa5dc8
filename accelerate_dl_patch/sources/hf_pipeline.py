"""Mending the steps of a `datasets` pipeline whose state loses samples."""

from collections.abc import Iterator
from copy import copy
from typing import Any

from datasets import iterable_dataset as steps

from . import hf_shuffle


def _children(node: Any) -> list[Any]:
    return [node.ex_iterable] if hasattr(node, "ex_iterable") else list(getattr(node, "ex_iterables", ()))


def _all(node: Any) -> Iterator[Any]:
    yield node
    for child in _children(node):
        yield from _all(child)


def _maps_unrecorded_rows(node: Any) -> bool:
    """In `datasets` 3, `map` takes rows from tables that the state counts as consumed whole."""
    if not isinstance(node, steps.MappedExamplesIterable) or node.iter_arrow:
        return False
    source = node.ex_iterable
    if not isinstance(source, steps.FormattedExamplesIterable) or not source.ex_iterable.iter_arrow:
        return False
    return not isinstance(source.ex_iterable, steps.RebatchedArrowExamplesIterable)


def _mended(node: Any) -> Any:
    node, children = copy(node), [_mended(child) for child in _children(node)]  # Datasets share their steps.
    if hasattr(node, "ex_iterable"):
        node.ex_iterable = children[0]
    elif children:
        node.ex_iterables = children
    if type(node) is hf_shuffle.Stock:
        node.__class__ = hf_shuffle.KeptBuffer
    if _maps_unrecorded_rows(node):
        rows = node.batch_size if node.batched else 1
        node.ex_iterable.ex_iterable = steps.RebatchedArrowExamplesIterable(node.ex_iterable.ex_iterable, rows)
    return node


def mend(stream: Any) -> bool:
    """Returns False if the stream's state cannot be made exact without changing what it yields."""
    if not hasattr(stream, "_ex_iterable"):
        return False
    nodes = list(_all(stream._ex_iterable))
    shuffles, maps = any(type(node) is hf_shuffle.Stock for node in nodes), any(map(_maps_unrecorded_rows, nodes))
    # A state that the script has loaded itself would no longer fit a pipeline with another step.
    if (shuffles and not hf_shuffle.is_supported()) or (maps and stream._starting_state_dict):
        return False
    if shuffles or maps:
        stream._ex_iterable = _mended(stream._ex_iterable)
    return True
