"""Catching the error of a sample that cannot be decoded."""

from collections.abc import Iterable, Iterator
from copy import copy
from itertools import chain
from typing import Any

from datasets import iterable_dataset as steps

from .gaps import GAP, leave_out
from .places import Finder


def decoded(step: Any, formatter: Any) -> Iterator[Any]:
    """The rows of a step's tables, which have one each."""
    finder = Finder(step)
    for key, table in step.iter_arrow():
        try:
            row = formatter.format_row(table)
        except Exception as error:
            leave_out(error, finder, table.to_pylist()[0], is_latest=True)
        else:
            yield key, row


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
            leave_out(error, finder, failed, is_latest=True)
            return []
        rows: list[Any] = []
        for place in range(len(failed)):
            one = failed.slice(place, 1)
            try:
                rows += self._decoded(_Inputs(self.ex_iterable, [(key, one)]))
            except Exception as own:
                leave_out(own, finder, one.to_pylist()[0], is_latest=False)
                rows += [(key, {GAP: True})] if len(failed) > 1 else []
        # A gap that looks like a good row lets the batch's columns be stacked.
        good: dict[str, Any] = next((row for _, row in rows if GAP not in row), {})
        return [(key, good | row if GAP in row else row) for _, row in rows]
