"""The batches that have been read but not handed out."""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch.autograd import profiler

from ..sources.base import Cursor, Item


class Lookahead:
    """An error is kept rather than raised, so that all ranks can raise it at the same step."""

    def __init__(self) -> None:
        self.cursor: Cursor | None = None
        self.items: deque[Item] = deque()
        self.taken_mark: Any = None
        self.dry = True  # nothing more will come
        self.error: Exception | None = None

    def open(self, opener: Callable[[], Cursor | None]) -> None:
        try:
            self.cursor = opener()
            self.dry = self.cursor is None
        except Exception as error:
            self.error = error

    @property
    def mark(self) -> Any:
        assert self.cursor is not None
        return self.cursor.mark if self.taken_mark is None else self.taken_mark

    def fill(self, count: int) -> None:
        while len(self.items) < count and not self.dry:
            assert self.cursor is not None
            try:
                if profiler._is_profiler_enabled:
                    with profiler.record_function("enumerate(DataLoader)#accelerate_dl_patch"):
                        item = next(self.cursor.items, None)
                else:
                    item = next(self.cursor.items, None)
            except Exception as error:
                item, self.error = None, error
            if item is None:
                self.dry = True
            else:
                self.items.append(item)

    def take(self) -> Item:
        item = self.items.popleft()
        self.taken_mark = item.mark
        return item

    def jump(self, batches: int) -> bool:
        return self.cursor is not None and not self.items and self.cursor.jump(batches)

    def close(self) -> None:
        if self.cursor is not None:
            self.cursor.items.close()
