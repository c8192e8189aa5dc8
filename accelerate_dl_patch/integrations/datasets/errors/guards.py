"""Catching a sample's error inside the step that meets it, to name the sample or to leave it out.

A step's state counts what the step gives. So a sample that is left out stays in that count as a *gap*, a row that only
says so, and is taken out straight afterwards. That keeps the state right.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from itertools import chain
from typing import Any

from datasets import iterable_dataset as steps

from ....settings import settings
from ....sources.bad_samples import tally
from ....sources.faults import may_pass
from .. import rebatch, tree
from ..edits.former import CannotRepeat
from .places import Finder

GAP = "===LEFT OUT==="


def guard(root: Any) -> None:
    """In place, on a copy of a tree that is about to be read."""
    for step in tree.walk(root):
        if type(step) is steps.FormattedExamplesIterable:
            step.__class__ = GuardedDecoding
        elif type(step) in (steps.MappedExamplesIterable, steps.FilteredExamplesIterable):
            _guard_function(step)
        else:
            rebatch.keep_linked(step)


def _leave_out(error: Exception, finder: Finder, row: dict[str, Any], is_latest: bool) -> None:
    if may_pass(error) or isinstance(error, CannotRepeat):  # Neither is the sample's fault.
        raise error
    sample = finder.find(row, is_latest)
    tally.leave_out(error, sample.name, sample.identity)


# `map` and `filter`


class MapWithGaps(steps.MappedExamplesIterable):
    def _iter(self) -> Iterator[Any]:
        return (row for row in super()._iter() if GAP not in row[1])


def _guard_function(step: Any) -> None:
    is_async = inspect.iscoroutinefunction(step.function)
    takes_tables = step.formatting and step.formatting.is_table
    if takes_tables or (is_async and step.batched) or vars(step).get("is_guarded"):
        return
    function = _Function(step)
    step.is_guarded = True
    step.function = function.on_batch if step.batched else function.on_row_async if is_async else function.on_row
    step.input_columns = None  # The guard needs the whole row.
    if settings.skip_errors and step.batched:
        step.remove_columns = [*(step.remove_columns or ()), GAP]
    elif settings.skip_errors and type(step) is steps.MappedExamplesIterable:
        step.__class__ = MapWithGaps


class _Function:
    """Each `on_` method takes the place of a step's function."""

    def __init__(self, step: Any) -> None:
        self._function = step.function
        self._columns = step.input_columns
        self._removed = step.remove_columns or ()
        self._mask = getattr(step, "mask_column_name", None)  # a filter's
        self._finder = Finder(step.ex_iterable)

    def _call(self, inputs: dict[str, Any], *indices: Any, **options: Any) -> Any:
        if self._columns is None:
            return self._function(inputs, *indices, **options)
        return self._function(*(inputs[name] for name in self._columns), *indices, **options)

    def _gap(self) -> dict[str, bool]:
        return {GAP: True} if self._mask is None else {self._mask: False}

    def on_row(self, row: dict[str, Any], /, *index: int, **options: Any) -> Any:
        try:
            if not (index or options or self._columns):  # This runs for every row, and the common call is quicker.
                return self._function(row)
            return self._call(row, *index, **options)
        except Exception as error:
            _leave_out(error, self._finder, row, is_latest=True)
        return self._gap()

    async def on_row_async(self, row: dict[str, Any], /, *index: int, **options: Any) -> Any:
        try:
            return await self._call(row, *index, **options)
        except Exception as error:
            _leave_out(error, self._finder, row, is_latest=False)
        return self._gap()

    def on_batch(self, batch: dict[str, Any], /, *indices: list[int], **options: Any) -> Any:
        before = dict(batch)  # The function may change it, and then fail.
        size = len(next(iter(batch.values()), ()))
        gaps = before.pop(GAP, None)
        good = [place for place in range(size) if gaps is None or not gaps[place]]

        def call(places: list[int]) -> Any:
            part = {name: _at(places, column) for name, column in before.items()}
            return self._call(part, *(_at(places, each) for each in indices), **options)

        try:
            if gaps is None:
                return self._call(batch, *indices, **options)
            return self._without_the_rest(before, good, size, call)
        except Exception as error:
            errors = {} if may_pass(error) else _errors_of(call, good)
            if not errors or isinstance(error, CannotRepeat):
                raise
            for place, own in errors.items():
                row = {name: column[place] for name, column in before.items()}
                _leave_out(error if place == min(errors) else own, self._finder, row, is_latest=False)
        return self._without_the_rest(before, [place for place in good if place not in errors], size, call)

    def _without_the_rest(
        self, batch: dict[str, Any], good: list[int], size: int, call: Callable[[list[int]], Any]
    ) -> dict[str, Any]:
        """`datasets` adds the whole batch's columns to the result, unless that has them."""
        result = call(good) if good else {}
        if self._mask is not None:
            verdicts = dict(zip(good, result.get(self._mask, ()), strict=True))
            return {self._mask: [verdicts.get(place, False) for place in range(size)]}
        return {name: _at(good, column) for name, column in batch.items() if name not in self._removed} | dict(result)


def _at(places: list[int], column: Any) -> Any:
    return [column[place] for place in places] if isinstance(column, list) else column[places]


def _errors_of(call: Callable[[list[int]], Any], places: list[int]) -> dict[int, Exception]:
    """Of the rows that fail on their own. One more than may be left out is enough."""
    errors = {}
    for place in places:
        try:
            call([place])
        except Exception as error:
            errors[place] = error
            if len(errors) > settings.skip_errors:
                break
    return errors


# Decoding


class _Inputs:
    """Passes for a step that is like another, and gives these rows or tables."""

    def __init__(self, like: Any, items: Iterable[Any]) -> None:
        self.is_typed = like.is_typed
        self.features = like.features
        self.iter_arrow = bool(like.iter_arrow)
        self._items = chain(items)  # A reader that fails would close a generator.

    def __iter__(self) -> Iterator[Any]:
        return self._items

    _iter_arrow = __iter__


class GuardedDecoding(steps.FormattedExamplesIterable):
    latest_input: Any = None  # a key with a row or a table; None while the next is being read

    def __iter__(self) -> Iterator[Any]:
        inputs = _Inputs(self.ex_iterable, self._noting_inputs())
        finder = Finder(self.ex_iterable)
        while True:
            try:
                yield from self._decoded(inputs)
                return
            except Exception as error:
                if self.latest_input is None:  # It has come from below.
                    raise
                rest = self._without_bad_rows(error, finder, *self.latest_input)
            yield from rest

    def _noting_inputs(self) -> Iterator[Any]:
        below = self.ex_iterable
        for item in below.iter_arrow() if below.iter_arrow else below:
            self.latest_input = item
            yield item
            self.latest_input = None

    def _decoded(self, inputs: _Inputs) -> Iterator[Any]:
        stock: Any = copy(self)
        stock.__class__ = steps.FormattedExamplesIterable
        stock.ex_iterable = inputs
        return iter(stock)

    def _without_bad_rows(self, error: Exception, finder: Finder, key: Any, failed: Any) -> list[Any]:
        """`failed` is a row or a table. A batched function counts on a row for each of a table's."""
        if isinstance(failed, dict):
            _leave_out(error, finder, failed, is_latest=True)
            return []
        rows: list[Any] = []
        for place in range(len(failed)):
            one = failed.slice(place, 1)
            try:
                rows += self._decoded(_Inputs(self.ex_iterable, [(key, one)]))
            except Exception as own:
                _leave_out(own, finder, one.to_pylist()[0], is_latest=False)
                rows += [(key, {GAP: True})] if len(failed) > 1 else []
        return rows
