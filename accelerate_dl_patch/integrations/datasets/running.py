"""The tree of steps that `datasets` makes for one pass, with a step of the patch's own on top.

The library builds that tree inside its iterator, and cuts it for each worker. The `Root` goes through all that with it,
and so gets to see the tree that really runs. It guards the steps, keeps their outline, and carries over a state that
was made for another tree.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from datasets import iterable_dataset as steps
from datasets.formatting import get_formatter
from torch.utils.data import get_worker_info

from ...errors import CheckpointError, IncompatibleError, LateMismatchError
from ...settings import settings
from ...sources.bad_samples import is_named
from ...sources.faults import add_note
from . import rebatch, states, tree
from .edits import outline
from .edits.carrying import carried_over
from .errors import decoding, functions, places

_PREPARE = "_prepare_ex_iterable_for_iteration"


class _Pass:
    """What the copies of one `Root` share."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.whole = stream._ex_iterable
        self.saved_outline = (stream._starting_state_dict or {}).get(states.OUTLINE)
        # `datasets` decodes a formatted stream's tables itself, where no bad sample could be left out.
        formatting = stream._formatting
        decodes = settings.skip_errors and formatting and not formatting.is_table
        self.formatter = get_formatter(formatting.format_type, features=stream.features) if decodes else None
        self.running: Any = None
        self.table_given: Any = None


class Root(steps._BaseExamplesIterable):
    """It has no state of its own."""

    def __init__(self, ex_iterable: Any, shared: _Pass) -> None:
        super().__init__()
        self.ex_iterable = ex_iterable
        self._pass = shared

    @property
    def num_shards(self) -> int:
        return self.ex_iterable.num_shards

    def shard_data_sources(self, *args: Any, **kwargs: Any) -> "Root":
        return Root(self.ex_iterable.shard_data_sources(*args, **kwargs), self._pass)

    def _init_state_dict(self) -> Any:
        self.ex_iterable = _opened(self.ex_iterable)
        self._note_outline()
        self._state_dict = self.ex_iterable._init_state_dict()
        return self._state_dict

    def _note_outline(self) -> None:
        states.outlines[self._pass.stream] = outline.outline_of(self.ex_iterable, self._pass.whole).packed()

    def load_state_dict(self, state_dict: Any) -> Any:
        shared = self._pass
        try:
            if shared.saved_outline in (None, states.outlines[shared.stream]):
                self._load_as_it_is(state_dict)
            else:
                old = outline.unpacked(shared.saved_outline)
                new = outline.outline_of(self.ex_iterable, shared.whole)
                self.ex_iterable = carried_over(old, state_dict, new, guard)
                self._note_outline()
        except IncompatibleError as error:
            raise LateMismatchError(f"The checkpoint does not fit this loader: {error}.") from error
        self._state_dict = self.ex_iterable._state_dict
        # `datasets` 3 would go on reading the dict from before the load.
        shared.stream._state_dict["examples_iterable"] = self._state_dict
        return self._state_dict

    def _load_as_it_is(self, state_dict: Any) -> None:
        try:
            self.ex_iterable.load_state_dict(state_dict)
        except (LookupError, TypeError) as error:
            raise IncompatibleError("the stream's state was made for other steps or other sources") from error

    def _begin(self) -> Any:
        guard(self.ex_iterable)
        self._pass.running = self.ex_iterable
        return self.ex_iterable

    def __iter__(self) -> Iterator[Any]:
        step = self._begin()
        return decoding.decoded(step, self._pass.formatter) if self._pass.formatter and step.iter_arrow else iter(step)

    @property
    def iter_arrow(self) -> Any:
        return self._iter_arrow if self.ex_iterable.iter_arrow and self._pass.formatter is None else None

    def _iter_arrow(self) -> Iterator[Any]:
        shared = self._pass
        for key, table in self._begin().iter_arrow():
            shared.table_given = table
            yield key, table
            shared.table_given = None


def guard(root: Any) -> None:
    """In place, on a copy of a tree that is about to be read."""
    for step in tree.walk(root):
        if type(step) is steps.FormattedExamplesIterable:
            step.__class__ = decoding.GuardedDecoding
        elif type(step) in (steps.MappedExamplesIterable, steps.FilteredExamplesIterable):
            functions.guard_function(step)
        elif vars(step).get("bool_strategy_func") is np.all:
            # An interleaving asks after each example whether all sources have ended. This stops at the first one.
            step.bool_strategy_func = all
        else:
            rebatch.keep_linked(step)


def _opened(step: Any) -> Any:
    """A copy of the tree in which a shuffle's steps are there for each of its files, as they will be once it runs."""
    if hasattr(step, "_interleave_shards") and step.num_shards:
        step = step._interleave_shards()
        step.is_of_shards = True
    return tree.with_children(step, list(map(_opened, tree.children(step))))


class Reading:
    """A context in which the streams' passes get a `Root`. Outside of it, they are the script's, and left alone."""

    def __init__(self, streams: list[Any]) -> None:
        self._preparers = [_Preparer(stream) for stream in streams if hasattr(stream, _PREPARE)]

    def __enter__(self) -> None:
        for preparer in self._preparers:
            vars(preparer.stream)[_PREPARE] = preparer

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for preparer in self._preparers:
            vars(preparer.stream).pop(_PREPARE, None)
            if isinstance(error, Exception) and not isinstance(error, CheckpointError) and not is_named(error):
                _say_where(error, preparer.latest)


def _say_where(error: Exception, shared: _Pass | None) -> None:
    """For an error that no guard has seen."""
    if shared is None or shared.running is None:
        return
    if not shared.table_given:
        add_note(error, f"The stream has been read up to {places.reached(shared.running)}.")
    else:
        sample = places.Finder(shared.running).find(shared.table_given.to_pylist()[0])
        add_note(error, f"The stream's latest sample is {sample.name}.")


class _Preparer:
    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.latest: _Pass | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stream = self.stream
        if args or kwargs:  # A wrapper reads it by `iter(batch_size)`, which cuts no part for a worker.
            return getattr(type(stream), _PREPARE)(stream, *args, **kwargs)
        shared = self.latest = _Pass(stream)
        # A worker's state fits only its shard of the pipeline, but `datasets` first loads it into the whole.
        state = stream._starting_state_dict
        stream._starting_state_dict = None
        try:
            root = Root(getattr(type(stream), _PREPARE)(stream), shared)
        finally:
            stream._starting_state_dict = state
        if get_worker_info() is None:  # A worker does the same, once it has cut its part.
            stream._state_dict["examples_iterable"] = root._init_state_dict()
            if state and state["epoch"] == stream.epoch:
                root.load_state_dict(state["examples_iterable"])
        return root
