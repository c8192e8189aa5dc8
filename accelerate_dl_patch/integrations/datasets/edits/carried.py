"""The step that joins what an old pipeline had begun to the steps of the new one, for the rest of the epoch."""

from collections.abc import Iterator
from typing import Any

from datasets import iterable_dataset as steps

from ....state.snapshot import Snapshot

Row = tuple[Any, dict[str, Any]]  # a key and an example, as steps yield them
BELOW = "examples_iterable"  # the key under which a step's state has that of the step below


class Carried(steps._BaseExamplesIterable):
    """Yields the rows that were on their way at the edit, and then those of the step below.

    Many steps can be read as rows or as tables, and their states mean different things in each way. So this reads as
    the old pipeline did. It offers no tables itself, which makes the steps above it go row by row.
    """

    is_added = True

    def __init__(self, ex_iterable: Any, as_tables: bool) -> None:
        """With `as_tables`, the step below has to give tables of one row."""
        super().__init__()
        self.ex_iterable = ex_iterable
        self.as_tables = as_tables

    @property
    def is_typed(self) -> bool:
        return self.ex_iterable.is_typed

    @property
    def features(self) -> Any:
        return self.ex_iterable.features

    @property
    def num_shards(self) -> int:
        return self.ex_iterable.num_shards

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict: Any = {BELOW: self.ex_iterable._init_state_dict(), "rows": None, "given": 0}
        return self._state_dict

    def __iter__(self) -> Iterator[Row]:
        state = self._state_dict
        for row in rows_waiting_in(state):
            state["given"] += 1
            yield row
        state.update(rows=None, given=0)
        yield from rows_of(self.ex_iterable, self.as_tables)


def state_with(rows: list[Row]) -> dict[str, Any]:
    """The part of a `Carried` step's state that makes it yield them first."""
    return {"rows": Snapshot([("carried", example) for _, example in rows]) if rows else None}


def rows_waiting_in(state: dict[str, Any]) -> list[Row]:
    return state["rows"].thaw()[state["given"] :] if state["rows"] else []


def rows_of(step: Any, as_tables: bool) -> Iterator[Row]:
    if not as_tables:
        return iter(step)
    return (row for key, table in step.iter_arrow() for row in rows_in(key, table))


def rows_in(key: Any, table: Any) -> list[Row]:
    """Undecoded, as a source gives them."""
    return [(key, example) for example in table.to_pylist()]
