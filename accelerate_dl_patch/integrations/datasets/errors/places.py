"""Finding the file and the row that a sample of a stream has come from.

Rows carry no mark of that, and to give them one would cost every row of every run. So this is worked out after an
error. Straight from a source, the source's own count tells. Behind a table, a shuffle or a mixture, the sample is
looked for in the rows that the sources have read lately.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import pyarrow as pa
from datasets import iterable_dataset as steps

from ....checkpoint.files import digest
from .. import tree
from ..entries import entries_of, name_of, path_of
from ..seeking import bookmark
from .fields import fields_of, rows_like, shown

_MOST_BYTES = 2**28  # that are read again to find one sample
_MOST_LISTED = 4


class Sample(NamedTuple):
    name: str
    identity: object  # the same in every epoch


class _Clue(NamedTuple):
    """What the steps' states tell of a row."""

    source: Any = None
    shard: int = 0
    row: int = 0
    is_sure: bool = False
    fields: dict[str, Any] | None = None  # from before any function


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
        fields = fields_of(row)
        with suppress(Exception):  # The error to report is the sample's, and not one of this search.
            clue = _clue_to_latest(self._step) if is_latest else _Clue()
            if clue.is_sure:
                return _at(clue.source, clue.shard, clue.row, fields)
            if (sample := self._search(clue, clue.fields or fields)) is not None:
                return sample
        content = digest(fields)
        self._times_met[content] += 1
        name = f"the row with {shown(fields)}, which comes before {reached(self._step)}"
        return Sample(name, (content, self._times_met[content]))

    def _search(self, clue: _Clue, fields: dict[str, Any]) -> Sample | None:
        room = _MOST_BYTES
        found_before = None  # A stream may give a row twice.
        for stretch, first, table in _tables_lately_read(self._step):
            rows = [first + number for number in rows_like(table, fields)]
            if (stretch.source, stretch.shard) == (clue.source, clue.shard) and clue.row in rows:
                return _at(clue.source, clue.shard, clue.row, fields)
            for row in rows:
                sample = _at(stretch.source, stretch.shard, row, fields)
                if sample.identity not in self._found:
                    self._found.add(sample.identity)
                    return sample
                found_before = sample
            if (room := room - table.nbytes) < 0:
                break
        return found_before


def _clue_to_latest(step: Any) -> _Clue:
    state = step._state_dict
    below = getattr(step, "ex_iterable", None)
    if isinstance(step, (steps.BufferShuffledExamplesIterable, steps.StepExamplesIterable)):
        return _Clue()
    if below is None:
        is_source = "shard_idx" in state
        return _Clue(step, state["shard_idx"], state["shard_example_idx"] - 1, is_sure=True) if is_source else _Clue()
    if isinstance(step, steps.RebatchedArrowExamplesIterable) and state["previous_state"]:
        return _clue_in_table(step) if step.batch_size == 1 and not tree.children(below) else _Clue()
    if isinstance(step, steps.MappedExamplesIterable) and state["previous_state"]:  # It reads ahead.
        return _Clue()
    clue = _clue_to_latest(below)
    _, undecoded = getattr(step, "latest_input", None) or (None, None)
    if isinstance(undecoded, pa.Table):
        return clue._replace(fields=fields_of(undecoded.to_pylist()[0])) if len(undecoded) == 1 else _Clue()
    return clue


def _clue_in_table(rebatch: Any) -> _Clue:
    """It counts the rows since an earlier state of the source. At the top of a file, that may be misleading."""
    source, state = rebatch.ex_iterable, rebatch._state_dict
    shard, earlier = source._state_dict["shard_idx"], state["previous_state"]
    first = earlier["shard_example_idx"] if earlier["shard_idx"] == shard else 0
    return _Clue(source, shard, first + state["num_chunks_since_previous_state"] - 1)


def _at(source: Any, shard: int, row: int, fields: dict[str, Any]) -> Sample:
    entry = entries_of(source)[shard]
    folder_and_name = tuple(name_of(entry).split("/")[-2:])
    return Sample(f"row {row} of {_file(entry)}, with {shown(fields)}", (folder_and_name, row))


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


def _tables_lately_read(step: Any) -> Iterator[tuple[_Stretch, int, Any]]:
    """The latest first. Only the library's readers of tables are run again. A user's generator may not bear that."""
    sources = [each for each in _begun_sources(step) if isinstance(each, steps.ArrowExamplesIterable)]
    by_age = [(age, stretch) for source in sources for age, stretch in enumerate(_stretches(source))]
    for _, stretch in sorted(by_age, key=itemgetter(0)):
        yield from ((stretch, first, table) for first, table in _tables_in(stretch))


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
