"""The batches that have been read but not handed out.

A loader reads ahead to know which batch is its last. The position must not, so this also keeps the cursor of the last
batch that was taken out.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch.autograd import profiler

from ..sources.contract import Item, Reader


class Lookahead:
    """An error is kept rather than raised, so that all ranks can raise it at the same step."""

    def __init__(self) -> None:
        self.reader: Reader | None = None
        self.items: deque[Item] = deque()
        self._taken_cursor: Any = None
        self.dry = True  # nothing more will come
        self.error: Exception | None = None

    def open(self, opener: Callable[[], Reader | None]) -> None:
        try:
            self.reader = opener()
            self.dry = self.reader is None
        except Exception as error:
            self.error = error

    @property
    def cursor(self) -> Any:
        assert self.reader is not None
        return self.reader.cursor if self._taken_cursor is None else self._taken_cursor

    @property
    def has_taken(self) -> bool:
        return self._taken_cursor is not None

    @property
    def reads(self) -> int:
        """How far it is beyond the cursor. Finding the end is a read too."""
        return len(self.items) + (self.dry and self.error is None)

    def fill(self, count: int) -> None:
        while len(self.items) < count and not self.dry:
            assert self.reader is not None
            try:
                if profiler._is_profiler_enabled:  # noqa: SLF001  torch's. Asking is far quicker than recording.
                    with profiler.record_function("enumerate(DataLoader)#accelerate_dl_patch"):
                        item = next(self.reader.items, None)
                else:
                    item = next(self.reader.items, None)
            except Exception as error:
                item = None
                self.error = error
            if item is None:
                self.dry = True
            else:
                self.items.append(item)

    def take(self) -> Item:
        item = self.items.popleft()
        self._taken_cursor = item.cursor
        return item

    def jump(self, batches: int) -> bool:
        return self.reader is not None and not self.items and self.reader.jump(batches)

    def close(self) -> None:
        if self.reader is not None:
            self.reader.items.close()
