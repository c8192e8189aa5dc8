"""Mending the steps of a `datasets` pipeline whose state loses samples, or is slow to restore.

A mended pipeline yields what the stock one yields. Mending is done before every pass, and finds nothing to do the
second time.
"""

from typing import Any

from datasets import iterable_dataset as steps

from . import rebatch, shuffle, tree
from .seeking import source


def _is_stock_shuffle(step: Any) -> bool:
    return type(step) is shuffle.Stock


def _maps_unrecorded_rows(step: Any) -> bool:
    """In `datasets` 3, `map` takes rows from tables that the state counts as consumed whole."""
    if not isinstance(step, steps.MappedExamplesIterable) or step.iter_arrow:
        return False
    formatter = step.ex_iterable
    if not isinstance(formatter, steps.FormattedExamplesIterable) or not formatter.ex_iterable.iter_arrow:
        return False
    return not isinstance(formatter.ex_iterable, steps.RebatchedArrowExamplesIterable)


def _record_rows(mapping: Any) -> None:
    """Cut the tables to the size that `map` takes at once, with a step that counts the pieces."""
    rows = mapping.batch_size if mapping.batched else 1
    formatter = mapping.ex_iterable
    formatter.ex_iterable = _mended(rebatch.Stock(formatter.ex_iterable, rows))


def _mended(step: Any) -> Any:
    step = tree.with_children(step, [_mended(child) for child in tree.children(step)])
    if _is_stock_shuffle(step):
        step.__class__ = shuffle.KeptBuffer
    if rebatch.miscounts(step):
        step.__class__ = rebatch.CountedOnce
    if source.could_seek(step):
        source.make_seeking(step)
    if _maps_unrecorded_rows(step):
        _record_rows(step)
    return step


def mend(stream: Any) -> bool:
    """Returns False if the stream's state cannot be made exact without changing what it yields."""
    if not hasattr(stream, "_ex_iterable"):
        return False
    all_steps = list(tree.walk(stream._ex_iterable))
    shuffles = any(map(_is_stock_shuffle, all_steps))
    if shuffles and not shuffle.is_supported():
        return False
    maps = any(map(_maps_unrecorded_rows, all_steps))
    if maps and stream._starting_state_dict:
        # A state that the script has loaded itself would no longer fit a pipeline with another step.
        return False
    others = any(rebatch.miscounts(step) or source.could_seek(step) for step in all_steps)
    if shuffles or maps or others:
        stream._ex_iterable = _mended(stream._ex_iterable)
    return True


def seek_limits(stream: Any) -> list[str]:
    """For each source that a resume reads from its top, a phrase that says so."""
    if not hasattr(stream, "_ex_iterable"):
        return []
    limits = map(source.limit_of, tree.sources(stream._ex_iterable))
    return [limit for limit in limits if limit]
