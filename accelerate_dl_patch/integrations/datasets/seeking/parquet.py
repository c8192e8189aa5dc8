"""Seeking in Parquet.

A file is a series of row groups, which its footer lists. No table spans two of them, so a scan that begins at a row
group yields the same tables from there on. The reader scans a "fragment" of Arrow's, and we hand it one that leaves
out the groups before the bookmark.
"""

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

from .bookmark import Bookmark
from .reading import Overlay, SeekLimit, ShardReading


class Parquet(ShardReading):
    MODULE = "datasets.packaged_modules.parquet.parquet"
    USES = frozenset({"ds", "ParquetFileFormat", "make_fragment", "row_groups", "to_batches"})

    _first_rows: tuple[int, ...] = ()  # of each row group
    _last_group = -1  # that was bookmarked

    @classmethod
    def limit(cls, builder: Any) -> SeekLimit | None:
        # The footer counts the rows before a filter, and the state counts those after it.
        return None if builder.config.filters is None else SeekLimit.FILTERED_PARQUET

    def replacements(self) -> dict[str, Any]:
        return {"ds": Overlay(self.original("ds"), ParquetFileFormat=self._file_format)}

    def opened(self) -> None:
        self.check_footer()  # Later, Arrow's threads have the file, and we must not move it.

    def _file_format(self, *args: Any, **kwargs: Any) -> Overlay:
        stock = self.original("ds").ParquetFileFormat(*args, **kwargs)
        return Overlay(stock, make_fragment=partial(self._fragment, stock.make_fragment))

    def _fragment(self, make: Any, *args: Any, **kwargs: Any) -> Any:
        fragment = make(*args, **kwargs)
        if self.file is None:
            return fragment
        # After `reshard()`, the reader scans a subset of the file.
        subset = partial(self._fragment, fragment.subset)
        return Overlay(fragment, subset=subset, to_batches=partial(self._scan, fragment))

    def _scan(self, fragment: Any, **options: Any) -> Iterator[Any]:
        groups = fragment.row_groups
        self._first_rows = tuple(accumulate((group.num_rows for group in groups[:-1]), initial=0))
        if self.start is None:
            yield from fragment.to_batches(**options)
            return
        # Arrow fetches tens of megabytes of neighbouring groups at once. Short scans first give the first batch
        # soon, and longer ones after them keep the requests few.
        remaining = [group.id for group in groups[self.start.place :]]
        done = 0
        while done < len(remaining):
            count = max(1, done // 2)
            yield from fragment.subset(row_group_ids=remaining[done : done + count]).to_batches(**options)
            done += count

    def bookmark(self, rows: int) -> Bookmark | None:
        group = bisect_right(self._first_rows, rows) - 1
        if group <= self._last_group:
            return None
        self._last_group = group
        return Bookmark(self._first_rows[group], group, self.size, self.footer_checksum)
