"""Finding the file and the row that a sample of a stream has come from.

Rows carry no mark of that, and to give them one would cost every row of every run. So this is worked out after an
error. Straight from a source, the source's own count tells. Behind a table, a shuffle or a mixture, the sample is
looked for in the rows that the sources have read lately.
"""

import reprlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from itertools import pairwise
from typing import Any, NamedTuple

import pyarrow as pa
from datasets import iterable_dataset as steps

from .. import tree
from ..entries import entries_of, name_of, path_of
from ..seeking import bookmark

_MOST_BYTES = 2**28  # that are read again to find one sample
_MOST_LISTED = 4

_short = reprlib.Repr()
_short.maxstring = 80
_short.maxdict = 6


class Sample(NamedTuple):
    name: str
    identity: object  # the same in every epoch


class _Stretch(NamedTuple):
    """Of one file."""

    source: Any
    shard: int
    start: bookmark.Bookmark | None  # None for its top
    stop: float  # a row


class Finder:
    """For the rows that one step gives in one pass."""

    def __init__(self, step: Any) -> None:
        self._step = step
        self._found: set[object] = set()  # Of equal rows, the first fails first.
        self._times_met: Counter[str] = Counter()

    def find(self, row: dict[str, Any], is_latest: bool = True) -> Sample:
        """`is_latest` if it is the last one that the step has given."""
        fields = _fields(row)
        origin = _origin_of_latest(self._step) if is_latest else None
        if isinstance(origin, tuple):
            return _at(*origin, fields)
        with suppress(Exception):  # The error to report is the sample's, and not one of this search.
            if (sample := self._search(fields if origin is None else _fields(origin))) is not None:
                return sample
        content = repr(fields)
        self._times_met[content] += 1
        name = f"the row with {_shown(fields)}, which comes before {reached(self._step)}"
        return Sample(name, (content, self._times_met[content]))

    def _search(self, fields: dict[str, Any]) -> Sample | None:
        room = _MOST_BYTES
        for stretch in _latest_first(self._step):
            for first, table in _tables_in(stretch):
                for number in _rows_like(table, fields):
                    sample = _at(stretch.source, stretch.shard, first + number, fields)
                    if sample.identity not in self._found:
                        self._found.add(sample.identity)
                        return sample
                if (room := room - table.nbytes) < 0:
                    return None
        return None


def _origin_of_latest(step: Any) -> tuple[Any, int, int] | dict[str, Any] | None:
    """The source, shard and row of the step's latest row. Or else that row before any function, if it is known."""
    _, undecoded = getattr(step, "latest_input", None) or (None, None)
    if isinstance(undecoded, pa.Table):
        return undecoded.to_pylist()[0] if len(undecoded) == 1 else None
    state = step._state_dict
    if state.get("previous_state") or not (hasattr(step, "ex_iterable") or "shard_idx" in state):
        return None  # It reads ahead, or mixes.
    if isinstance(step, (steps.BufferShuffledExamplesIterable, steps.StepExamplesIterable)):
        return None
    if hasattr(step, "ex_iterable"):
        return _origin_of_latest(step.ex_iterable)
    return step, state["shard_idx"], state["shard_example_idx"] - 1


def _at(source: Any, shard: int, row: int, fields: dict[str, Any]) -> Sample:
    entry = entries_of(source)[shard]
    folder_and_name = tuple(name_of(entry).split("/")[-2:])
    return Sample(f"row {row} of {_file(entry)}, with {_shown(fields)}", (folder_and_name, row))


def _file(entry: Any) -> str:
    return path_of(entry) or f"the shard `{name_of(entry)}`"


def _begun_sources(step: Any) -> list[Any]:
    """Or else the first, which may have failed at its top."""
    sources = [each for each in tree.sources(step) if "shard_idx" in (each._state_dict or ())]
    begun = [each for each in sources if each._state_dict["shard_idx"] or each._state_dict["shard_example_idx"]]
    return begun or sources[:1]


def reached(step: Any) -> str:
    """How far the sources below a step have read."""
    ends = []
    for source in _begun_sources(step):
        state, entries = source._state_dict, entries_of(source)
        if state["shard_idx"] < len(entries):
            ends.append(f"row {state['shard_example_idx']} of {_file(entries[state['shard_idx']])}")
    more = f", and {len(ends) - _MOST_LISTED} more files" if len(ends) > _MOST_LISTED else ""
    return " and ".join(ends[:_MOST_LISTED]) + more or "the end of its files"


def _latest_first(step: Any) -> list[_Stretch]:
    """Only the library's readers of tables are run again. A user's generator may not bear that."""
    sources = [each for each in _begun_sources(step) if isinstance(each, steps.ArrowExamplesIterable)]
    by_age = [(age, stretch) for source in sources for age, stretch in enumerate(_stretches(source))]
    return [stretch for _, stretch in sorted(by_age, key=lambda each: each[0])]


def _stretches(source: Any) -> Iterator[_Stretch]:
    state = source._state_dict
    for shard in range(min(state["shard_idx"], source.num_shards - 1), -1, -1):
        stop = state["shard_example_idx"] if shard == state["shard_idx"] else float("inf")
        marks = [mark for at, mark in getattr(source, "recent_bookmarks", ()) if at == shard and mark.rows < stop]
        starts = [None, *sorted(set(marks))]
        yield _Stretch(source, shard, starts[-1], stop)
        for later, earlier in pairwise(reversed(starts)):
            yield _Stretch(source, shard, earlier, later.rows)


def _tables_in(stretch: _Stretch) -> Iterator[tuple[int, Any]]:
    """Each with the number of its first row."""
    source = copy(stretch.source)
    source.recent_bookmarks = ()  # Its own, from here on.
    first = stretch.start.rows if stretch.start else 0
    state = source._init_state_dict()
    state.update(shard_idx=stretch.shard, shard_example_idx=first)
    if stretch.start:
        bookmark.write(state, stretch.start)
    for _, table in source.iter_arrow() if first < stretch.stop else ():
        if state["shard_idx"] != stretch.shard:
            return
        yield first, table
        first += len(table)
        if first >= stretch.stop:
            return


def _fields(row: dict[str, Any]) -> dict[str, Any]:
    """The text, bytes and numbers of a row, also those one level down, as an image's are."""
    flat: dict[str, Any] = {}
    for name, value in row.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": part for key, part in value.items()}
        else:
            flat[name] = value.item() if getattr(value, "ndim", None) == 0 else value
    return {name: value for name, value in flat.items() if isinstance(value, (str, bytes, int, float, type(None)))}


def _shown(fields: dict[str, Any]) -> str:
    return _short.repr({name: value for name, value in fields.items() if not isinstance(value, bytes)})


def _rows_like(table: Any, fields: dict[str, Any]) -> list[int]:
    """Those that agree in all the columns that both have. A float may have lost digits on its way."""
    flat = table.flatten()
    names = [name for name in flat.column_names if name in fields and not isinstance(fields[name], float)]
    numbers = list(range(len(table))) if names else []
    for name in sorted(names, key=lambda name: flat[name].nbytes):
        values = flat[name].take(numbers).to_pylist() if numbers else []
        numbers = [number for number, value in zip(numbers, values, strict=True) if value == fields[name]]
    return numbers
