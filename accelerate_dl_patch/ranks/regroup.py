"""Turning the batches that rank 0 has read for one step into one batch for each data-parallel rank.

Usually each rank gets a batch as it is. Batches are joined and cut only where stock's result would differ otherwise:
with `split_batches`, with the user's own `slice_fn`, and in a step whose batches are too few or of unequal sizes.
A batch is *plain* if it holds nothing but tensors with one row per sample, and only plain batches are ever joined.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from accelerate.utils import concatenate, find_batch_size

from .. import batches
from ..sources.contract import Item
from ..sources.share import real_part

Parts = list[tuple[Any, float | None]]  # for each rank: its batch, and its `Item.valid_fraction`


class _Rows(NamedTuple):
    """One rank's rows of a step."""

    start: int
    stop: int
    valid_fraction: float | None


class Regrouper:
    def __init__(self, ranks: int, split: bool, slice_fn: Callable[..., Any] | None) -> None:
        self._ranks = ranks
        self._split = split
        self._slice_fn = slice_fn
        self.head: Any = None  # the epoch's first samples, with which stock pads its last step
        self.begun = False

    @property
    def runs_users_code(self) -> bool:
        return self._slice_fn is not None

    def note(self, group: list[Item]) -> None:
        """See a step go by, handed out or not."""
        if self.begun or self._ranks == 1:
            return
        self.begun = True
        if self._slice_fn is not None:
            self.head = self._cut(concatenate([item.batch for item in group]), 0, self._ranks, 0)
        elif _are_plain(group) or (self._split and batches.plain_rows(group[0].batch)):
            self.head = self._first_rows(group)

    def _first_rows(self, group: list[Item]) -> Any:
        """One for each rank. They are copied, so that they do not keep their whole batches in memory."""
        count = self._ranks
        tops = [batches.map_leaves(lambda tensor: tensor[:count], item.batch) for item in group]
        joined = batches.joined(tops)
        if joined is None:
            return None
        return batches.map_leaves(lambda tensor: tensor[:count].clone(), joined)

    def parts(self, group: list[Item], last: bool) -> tuple[Parts, int | None]:
        """Each rank's part, and the step's number of real samples."""
        self.note(group)
        first = group[0]
        if self._slice_fn is not None:
            return self._sliced_by_user(concatenate([item.batch for item in group]))
        if self._ranks == 1:
            return [(first.batch, first.valid_fraction)], first.rows
        if self._split and (rows := batches.plain_rows(first.batch)):
            return self._evenly(first.batch, rows, last), rows  # The collator may make any number of rows.

        sizes = [_rows_in(item, last) for item in group]
        is_uneven = len(set(sizes)) > 1 or len(group) < self._ranks
        if is_uneven and _are_plain(group):
            whole = batches.joined([item.batch for item in group])
            rows = None if whole is None else batches.plain_rows(whole)
            if rows and (last or rows % self._ranks == 0):
                return self._evenly(whole, rows, last), rows
        if self._split:
            return self._split_any(first)

        parts: Parts = [(item.batch, item.valid_fraction) for item in group]
        parts += [(first.batch, 0)] * (self._ranks - len(group))
        if None in sizes:
            return parts, None
        return parts, sum(filter(None, sizes))

    def _spans(self, rows: int) -> list[_Rows]:
        size = -(-rows // self._ranks)
        starts = range(0, size * self._ranks, size or 1)
        return [_Rows(start, start + size, real_part(rows - start, size)) for start in starts]

    def _evenly(self, whole: Any, rows: int, last: bool) -> Parts:
        needs_padding = last and rows % self._ranks
        if needs_padding and self.head is not None:
            padded = batches.joined([whole, self.head])
            if padded is not None:
                whole = padded
        return self._cut_into_spans(whole, rows, available=batches.plain_rows(whole) or rows)

    def _cut_into_spans(self, whole: Any, rows: int, available: int) -> Parts:
        """A span that reaches beyond the `available` rows begins again with the first."""
        parts: Parts = []
        for span in self._spans(rows):
            indices = [row % available for row in range(span.start, span.stop)]
            parts.append((batches.take(whole, indices, available), span.valid_fraction))
        return parts

    def _split_any(self, item: Item) -> tuple[Parts, int]:
        rows = item.rows or batches.guess_rows(item.batch)
        if not rows:
            raise ValueError(
                f"split_batches cannot tell how many samples a {type(item.batch).__name__} holds. "
                "Turn split_batches off, or pass slice_fn_for_dispatch."
            )
        return self._cut_into_spans(item.batch, rows, available=rows), rows

    def _cut(self, whole: Any, start: int, stop: int, rank: int) -> Any:
        assert self._slice_fn is not None
        return self._slice_fn(whole, slice(start, stop), process_index=rank, num_processes=self._ranks)

    def _sliced_by_user(self, whole: Any) -> tuple[Parts, int]:
        rows = find_batch_size(whole)
        if rows % self._ranks:
            padding = self._cut(whole, 0, self._ranks, 0) if self.head is None else self.head
            whole = concatenate([whole, padding])
        parts: Parts = []
        for rank, span in enumerate(self._spans(rows)):
            parts.append((self._cut(whole, span.start, span.stop, rank), span.valid_fraction))
        return parts, rows


def _rows_in(item: Item, last: bool) -> int | None:
    """With `batch_size=None`, a shared first dimension is taken for the rows, but only in the last step."""
    if last and not item.rows:
        return batches.plain_rows(item.batch)
    return item.rows


def _are_plain(group: list[Item]) -> bool:
    for item in group:
        rows = batches.plain_rows(item.batch)
        if rows is None or item.rows not in (None, rows):
            return False
    return True
