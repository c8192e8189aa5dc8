"""Catching the error of a sample in a `map` or a `filter`."""

import inspect
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from datasets import iterable_dataset as steps

from ....settings import settings
from ....sources.faults import may_pass
from .. import states
from ..edits.former import CannotRepeat
from .gaps import GAP, leave_out
from .places import Finder


class GuardedMap(steps.MappedExamplesIterable):
    state_dict = states.of_step


class MapWithGaps(GuardedMap):
    def _iter(self) -> Iterator[Any]:
        return (row for row in super()._iter() if GAP not in row[1])


def guard_function(step: Any) -> None:
    is_async = inspect.iscoroutinefunction(step.function)
    takes_tables = step.formatting and step.formatting.is_table
    if takes_tables or vars(step).get("is_guarded"):
        return
    function = _Function(step)
    step.is_guarded = True
    if step.batched:
        step.function = function.on_batch_async if is_async else function.on_batch
    else:
        step.function = function.on_row_async if is_async else function.on_row
    step.input_columns = None  # The guard needs the whole row.
    if settings.skip_errors and step.batched:
        step.remove_columns = [*(step.remove_columns or ()), GAP]
    if type(step) is steps.MappedExamplesIterable:
        step.__class__ = MapWithGaps if settings.skip_errors and not step.batched else GuardedMap


class _Function:
    """Each `on_` method takes the place of a step's function."""

    def __init__(self, step: Any) -> None:
        self._function = step.function
        self._columns = step.input_columns
        self._removed = step.remove_columns or ()
        self._mask = getattr(step, "mask_column_name", None)  # a filter's
        self._finder = Finder(step.ex_iterable)

    def _call(self, inputs: dict[str, Any], /, *indices: Any, **options: Any) -> Any:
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
            leave_out(error, self._finder, row, is_latest=True)
        return self._gap()

    async def on_row_async(self, row: dict[str, Any], /, *index: int, **options: Any) -> Any:
        try:
            return await self._call(row, *index, **options)
        except Exception as error:
            leave_out(error, self._finder, row, is_latest=False)
        return self._gap()

    def on_batch(self, columns: dict[str, Any], /, *indices: list[int], **options: Any) -> Any:
        batch = _Batch(columns, indices)
        try:
            if GAP not in columns:
                return self._call(columns, *indices, **options)
            return self._on_good_rows(batch, options)
        except Exception as error:
            errors = {} if may_pass(error) else self._errors_in(batch, options)
            if not errors or isinstance(error, CannotRepeat):
                raise
            for place, own in errors.items():
                leave_out(error if place == min(errors) else own, self._finder, batch.row(place), is_latest=False)
                batch.good.remove(place)
        return self._on_good_rows(batch, options)

    async def on_batch_async(self, columns: dict[str, Any], /, *indices: list[int], **options: Any) -> Any:
        """It is only spared the gaps."""
        if GAP not in columns:
            return await self._call(columns, *indices, **options)
        batch = _Batch(columns, indices)
        return self._result(batch, await self._call(*batch.part(batch.good), **options) if batch.good else {})

    def _on_good_rows(self, batch: "_Batch", options: dict[str, Any]) -> dict[str, Any]:
        return self._result(batch, self._call(*batch.part(batch.good), **options) if batch.good else {})

    def _errors_in(self, batch: "_Batch", options: dict[str, Any]) -> dict[int, Exception]:
        """Of the rows that fail on their own. One more than may be left out is enough."""
        errors = {}
        for place in batch.good:
            try:
                self._call(*deepcopy(batch.part([place])), **options)
            except Exception as error:
                errors[place] = error
                if len(errors) > settings.skip_errors:
                    break
        return errors

    def _result(self, batch: "_Batch", of_good_rows: Any) -> dict[str, Any]:
        """`datasets` adds the whole batch's columns to a result, unless that has them."""
        if self._mask is not None:
            verdicts = dict(zip(batch.good, of_good_rows.get(self._mask, ()), strict=True))
            return {self._mask: [verdicts.get(place, False) for place in range(batch.size)]}
        columns, *_ = batch.part(batch.good)
        return {name: column for name, column in columns.items() if name not in self._removed} | dict(of_good_rows)


class _Batch:
    """A batched function's input, as it was before the function could change it."""

    def __init__(self, columns: dict[str, Any], indices: tuple[list[int], ...]) -> None:
        self._columns = {name: column[:] for name, column in columns.items() if name != GAP}
        self._indices = indices
        self.size = len(next(iter(columns.values()), ()))
        gaps = columns.get(GAP)
        self.good = [place for place in range(self.size) if gaps is None or not gaps[place]]

    def row(self, place: int) -> dict[str, Any]:
        return {name: column[place] for name, column in self._columns.items()}

    def part(self, places: list[int]) -> tuple[Any, ...]:
        """The function's arguments for these rows."""
        columns = {name: _at(places, column) for name, column in self._columns.items()}
        return columns, *(_at(places, indices) for indices in self._indices)


def _at(places: list[int], column: Any) -> Any:
    return [column[place] for place in places] if isinstance(column, list) else column[places]
