"""Turning the batches that rank 0 has read for one step into one batch for each data-parallel rank."""

from collections.abc import Callable
from typing import Any

from accelerate.utils import concatenate, find_batch_size

from .. import batches
from ..sources.base import Item
from ..sources.share import real_part

Parts = list[tuple[Any, float | None]]  # for each rank: its batch, and its `Item.keep`


class Regrouper:
    def __init__(self, ranks: int, split: bool, slice_fn: Callable[..., Any] | None) -> None:
        self._ranks, self._split, self._slice_fn = ranks, split, slice_fn
        self.head: Any = None  # the epoch's first samples, with which stock pads its last step
        self.begun = False

    def note(self, group: list[Item]) -> None:
        """See a step go by, handed out or not."""
        if self.begun or self._ranks == 1:
            return
        self.begun = True
        if self._slice_fn is not None:
            self.head = self._cut(concatenate([item.batch for item in group]), 0, self._ranks, 0)
        elif self._are_plain(group):
            tops = batches.joined(
                [batches.map_leaves(lambda tensor: tensor[: self._ranks], item.batch) for item in group]
            )
            self.head = tops if tops is None else batches.map_leaves(lambda tensor: tensor[: self._ranks].clone(), tops)

    def parts(self, group: list[Item], last: bool) -> tuple[Parts, int | None]:
        """Each rank's part, and the step's number of real samples."""
        self.note(group)
        if self._slice_fn is not None:
            return self._sliced_by_user(concatenate([item.batch for item in group]))
        if self._ranks == 1:
            return [(group[0].batch, group[0].keep)], group[0].rows
        sizes = {item.rows for item in group}
        if last:
            sizes = {item.rows or batches.plain_rows(item.batch) for item in group}
        if (self._split or len(sizes) > 1 or len(group) < self._ranks) and self._are_plain(group):
            whole = batches.joined([item.batch for item in group])
            rows = 0 if whole is None else batches.plain_rows(whole) or 0
            if rows and (last or self._split or rows % self._ranks == 0):
                return self._evenly(whole, rows, last), rows
        if self._split:
            return self._split_any(group[0])
        fillers: Parts = [(group[0].batch, 0)] * (self._ranks - len(group))
        rows_in_all = None if None in sizes else sum(item.rows or batches.plain_rows(item.batch) or 0 for item in group)
        return [(item.batch, item.keep) for item in group] + fillers, rows_in_all

    @staticmethod
    def _are_plain(group: list[Item]) -> bool:
        """Whether the batches hold nothing but tensors with one row per sample."""
        found = [(batches.plain_rows(item.batch), item.rows) for item in group]
        return all(rows is not None and samples in (None, rows) for rows, samples in found)

    def _spans(self, rows: int) -> list[tuple[int, int, float | None]]:
        """Where each rank's samples start and stop, and the fraction that is real."""
        size = -(-rows // self._ranks)
        return [(at, at + size, real_part(rows - at, size)) for at in range(0, size * self._ranks, size or 1)]

    def _evenly(self, whole: Any, rows: int, last: bool) -> Parts:
        if rows % self._ranks and last and self.head is not None:
            padded = batches.joined([whole, self.head])
            whole = whole if padded is None else padded
        have = batches.plain_rows(whole) or rows
        return [
            (batches.take(whole, [row % have for row in range(start, stop)], have), keep)
            for start, stop, keep in self._spans(rows)
        ]

    def _split_any(self, item: Item) -> tuple[Parts, int]:
        rows = item.rows or batches.guess_rows(item.batch)
        if not rows:
            raise ValueError(
                f"split_batches cannot tell how many samples a {type(item.batch).__name__} holds. "
                "Turn split_batches off, or pass slice_fn_for_dispatch."
            )
        return [
            (batches.take(item.batch, [row % rows for row in range(start, stop)], rows), keep)
            for start, stop, keep in self._spans(rows)
        ], rows

    def _cut(self, whole: Any, start: int, stop: int, rank: int) -> Any:
        assert self._slice_fn is not None
        return self._slice_fn(whole, slice(start, stop), process_index=rank, num_processes=self._ranks)

    def _sliced_by_user(self, whole: Any) -> tuple[Parts, int]:
        rows = find_batch_size(whole)
        if rows % self._ranks:
            whole = concatenate([whole, self._cut(whole, 0, self._ranks, 0) if self.head is None else self.head])
        spans = enumerate(self._spans(rows))
        return [(self._cut(whole, at, stop, rank), keep) for rank, (at, stop, keep) in spans], rows
