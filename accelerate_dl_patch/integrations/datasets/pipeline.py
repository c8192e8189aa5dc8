"""Patching the steps of a `datasets` pipeline whose state loses samples, or is slow to restore.

A patched pipeline yields what the stock one yields. Patching is done before every pass, and finds nothing to do the
second time.
"""

from typing import Any
from weakref import WeakSet

from datasets import iterable_dataset as steps

from ...messages import warn_once
from . import rebatch, shuffle, tree
from .seeking import source
from .streams import streams_in

_holding_our_state: "WeakSet[Any]" = WeakSet()


def make_resumable(dataset: Any) -> bool:
    """Before a pass: make the state of the dataset's streams complete. Returns whether that state can be trusted."""
    trusted = True
    for stream in streams_in(dataset):
        if stream in _holding_our_state:  # A loaded state would apply to every later pass of its epoch too.
            _holding_our_state.discard(stream)
            stream.load_state_dict(None)
        if not _patch(stream):
            trusted = False
            warn_once(
                "This datasets stream keeps its state in a way that the patch does not know, so a resume replays the "
                "stream. Install a version from the support table to resume at once."
            )
    return trusted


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
    formatter.ex_iterable = tree.rebuilt(rebatch.Stock(formatter.ex_iterable, rows), _patched)


def _patched(step: Any) -> Any:
    """`step` is a copy that no other stream shares."""
    if _is_stock_shuffle(step):
        step.__class__ = shuffle.KeptBuffer
    rebatch.patched(step)
    if source.could_seek(step):
        source.make_seeking(step)
    if _maps_unrecorded_rows(step):
        _record_rows(step)
    return step


def _patch(stream: Any) -> bool:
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
        stream._ex_iterable = tree.rebuilt(stream._ex_iterable, _patched)
    return True


def seek_limits(dataset: Any) -> str | None:
    """What a resume has to read from the top, as a phrase for its log line. This opens no file."""
    roots = [stream._ex_iterable for stream in streams_in(dataset) if hasattr(stream, "_ex_iterable")]
    limits = {source.limit_of(step) for root in roots for step in tree.sources(root)}
    return "; ".join(sorted(f"{limit.value} are read again from their top" for limit in limits if limit)) or None


def load_state_once(dataset: Any, state: Any) -> None:
    """Load a state that holds for the next pass only."""
    dataset.load_state_dict(state)
    _holding_our_state.update(streams_in(dataset))
