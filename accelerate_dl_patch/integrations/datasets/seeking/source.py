"""A `datasets` source that keeps a bookmark in its state, and resumes from it.

The stock source still runs the loop over shards, counts the rows, and drops those that the state has seen. It is only
given another reader. For the part of the file that this reader jumps over, it yields one blank table of as many rows,
which the stock source counts and drops like any other.
"""

from collections.abc import Iterator
from copy import copy
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa
from datasets import iterable_dataset as steps

from .. import tree
from . import bookmark
from .arrow import Arrow
from .jsonl import JsonLines
from .parquet import Parquet
from .reading import SeekLimit, ShardReading, is_packed

_FORMATS: dict[str, type[ShardReading]] = {kind.MODULE: kind for kind in (JsonLines, Parquet, Arrow)}

_REMEMBERED = 32

Stock: Any = steps.ArrowExamplesIterable
# `datasets` 3 has a second class, which shuffles its files at the start of each pass.
StockShuffled: Any = getattr(steps, "ShuffledDataSourcesArrowExamplesIterable", Stock)


def _format_of(step: Any) -> type[ShardReading] | None:
    """None unless the step runs one of the library's own readers. A user's reader may do anything."""
    reader = getattr(step, "generate_tables_fn", None)
    code = getattr(reader, "__code__", None)
    if code is None or code.co_name != "_generate_tables" or not hasattr(reader, "__self__"):
        return None
    return _FORMATS.get(reader.__globals__.get("__name__"))  # type: ignore[union-attr]


def _tables(step: Any, state: dict[str, Any], row_by_row: bool, /, **shard: Any) -> Iterator[Any]:
    """One shard's keys and tables, from the state's bookmark on. Keeps that bookmark up to date."""
    kind = _format_of(step)
    assert kind is not None
    reading = kind(step.generate_tables_fn, bookmark.read(state))
    tables = reading.tables(shard)
    first = list(islice(tables, 1))  # Only now is the file open, and the bookmark checked.
    bookmark.write(state, reading.start)
    _remember(step, state, reading.start)
    rows = 0
    if reading.start is not None:
        rows = reading.start.rows
        yield None, pa.table({"skipped": pa.nulls(rows)})
    tables = chain(iter(first), tables)
    del first  # A table can be large.
    for key, table in tables:
        rows += len(table)
        after = None if reading.file is None else reading.bookmark(rows)
        _remember(step, state, after)
        # The state must not name a bookmark beyond its count, and a whole table is counted as it is handed on.
        if after is not None and not row_by_row:
            bookmark.write(state, after)
        yield key, table
        if after is not None and row_by_row:
            bookmark.write(state, after)
    bookmark.write(state, None)


def _remember(step: Any, state: dict[str, Any], mark: bookmark.Bookmark | None) -> None:
    if mark is not None:
        step.recent_bookmarks = (*step.recent_bookmarks[-_REMEMBERED:], (state["shard_idx"], mark))


class _Seeks:
    """What is added to a stock class."""

    recent_bookmarks: tuple[tuple[int, bookmark.Bookmark], ...] = ()  # with their shards, to look for a bad sample
    STOCK: Any
    _state_dict: Any

    def __iter__(self) -> Iterator[Any]:
        yield from self._as_stock(row_by_row=True)

    def _iter_arrow(self) -> Iterator[Any]:
        yield from self._as_stock(row_by_row=False)._iter_arrow()

    def _as_stock(self, row_by_row: bool) -> Any:
        """A stock source that shares our state. It is made at the first row, because a load may replace the state."""
        stock: Any = copy(self)
        stock.__class__ = self.STOCK
        if self._state_dict:
            stock.generate_tables_fn = partial(_tables, self, self._state_dict, row_by_row)
        return stock


class SeekingSource(_Seeks, Stock):
    STOCK = Stock


class SeekingShuffledSource(_Seeks, StockShuffled):
    STOCK = StockShuffled


_SEEKING = {StockShuffled: SeekingShuffledSource, Stock: SeekingSource}


def make_seeking(step: Any) -> None:
    """Swap the class of a step that `could_seek`, and that no other stream shares."""
    step.__class__ = _SEEKING.get(type(step), type(step))


# Shuffling one of the two stock classes may give the other, so the result's own class decides.
for _stock, _ours in _SEEKING.items():
    tree.swap_rebuilt(_ours, _stock, make_seeking)


def _limit_on_all_files(step: Any) -> SeekLimit | None:
    """The kind of file that the step reads, if no seek is possible in any of them."""
    kind = _format_of(step)
    if kind is None:
        return SeekLimit.OTHER_FORMAT
    reader = step.generate_tables_fn
    is_known_step = type(step) in _SEEKING or isinstance(step, _Seeks)
    if not (is_known_step and kind.knows(reader) and bookmark.fits_into(copy(step)._init_state_dict())):
        return SeekLimit.UNKNOWN_VERSION
    return kind.limit(reader.__self__)


def could_seek(step: Any) -> bool:
    """Whether this is a stock source that `make_seeking` would improve."""
    return type(step) in _SEEKING and _limit_on_all_files(step) is None


def _paths_of(step: Any) -> Iterator[Any]:
    for entries in step.kwargs.values():
        if isinstance(entries, list):
            for entry in entries:
                # Some entries would list a folder if they were iterated. Their first argument is its path.
                yield getattr(entry, "args", [entry])[0]


def limit_of(step: Any) -> SeekLimit | None:
    """What this source reads from the top at a resume, if anything. This opens no file."""
    if limit := _limit_on_all_files(step):
        return limit
    return SeekLimit.COMPRESSED if any(map(is_packed, _paths_of(step))) else None
