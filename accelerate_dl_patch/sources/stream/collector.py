"""Fetching the replies of a stream's workers while the script trains.

torch gives a worker a new task only when a reply is fetched, so a step that needs many batches would wait for most of
them. A thread fetches them early. It only holds them: whatever a reply means, an error too, takes effect in the
script's thread, when that asks for it. So nothing but the waiting depends on how far the thread has come.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from ...background import Background
from ..contract import Allowance, Collector, Item
from ..replies import CalledOff, awaited, next_unless, raising_deaths
from ..workers import Note
from .weighing import take_out_of_shared_memory

MOST_BYTES = 256 * 2**20  # beyond one step's batches, which stock holds too


class _Held(NamedTuple):
    reply: tuple[Any, Note]
    item: Item | None  # None from a worker that has come to its end
    size: int  # as it counts towards `MOST_BYTES`


def _item_in(reply: tuple[Any, Note]) -> Item | None:
    batch, note = reply
    sizes = note.content.sizes if note.content else None
    return None if sizes is None else Item(batch, sizes[0], sizes[1], cursor=None)


class StreamCollector(Collector):
    def __init__(self, workers: int, are_persistent: bool, timeout: float) -> None:
        self.reads_leave_traces = are_persistent
        self._workers = workers
        self._timeout = timeout
        self._process = os.getpid()
        self._changed = threading.Condition()
        self._replies: Any = None  # torch's iterator, while the workers run
        self._thread: Background | None = None
        self._former_thread: Background | None = None
        self._allowance: Allowance | None = None
        self._credit = 0  # the batches that may still be fetched under it; taking one out adds none
        self._has_news = False  # whether there is something that `Allowance.on_news` has not seen
        self._is_awaited = False
        self._held: deque[_Held] = deque()
        self._batches = 0  # among those
        self._bytes = 0
        self._error: Exception | None = None  # that comes after them

    # In the script's thread

    def replies(self, replies: Any) -> Generator[Any, None, None]:
        """Those of torch's iterator. Until the first allowance, the script fetches them itself."""
        self._replies = replies
        try:
            for reply in awaited(replies):
                yield reply
                if self._thread is not None:
                    break
            while self._thread is not None:
                yield self._take()
        finally:
            if os.getpid() == self._process:  # A forked child has no thread, and may find the lock taken.
                self._close()

    def allow(self, allowance: Allowance) -> None:
        with self._changed:
            if self._replies is None:
                return
            self._allowance = allowance
            self._credit = allowance.batches - self._batches
            self._has_news = True
            self._thread = self._thread or Background("collector", self._work, self._call_off)
            self._changed.notify_all()

    def _take(self) -> Any:
        with self._changed:
            if not self._held:
                self._wait()
            held = self._held.popleft()
            self._batches -= held.item is not None
            self._bytes -= held.size
        return held.reply

    def _wait(self) -> None:
        with raising_deaths(self._replies):
            self._is_awaited = True
            self._changed.notify_all()
            if not self._changed.wait_for(lambda: self._held or self._error, self._timeout or None):
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
            if not self._held and self._error is not None:
                raise self._error

    def _call_off(self) -> None:
        with self._changed:
            self._replies = None
            self._changed.notify_all()

    def _close(self) -> None:
        self._call_off()
        if self._thread is not None:
            self._thread.let_finish()
        with self._changed:
            self._former_thread = self._thread
            self._thread = self._allowance = self._error = None
            self._held.clear()
            self._batches = self._bytes = 0
            self._is_awaited = False

    def settle(self, replies: Any) -> None:
        """Before persistent workers begin their next pass: use up the allowance of one that was broken off.

        They have then been given the tasks that stock gives them, however far the thread had come.
        """
        with suppress(Exception):  # Nobody has asked for these batches. A dead worker is noticed at the launch.
            if self._former_thread is not None:
                with raising_deaths(replies):
                    self._former_thread.join()
            fetched = awaited(replies)
            empty_in_a_row = 0
            while self._credit > 0 and empty_in_a_row < self._workers:
                has_batch = _item_in(next(fetched)) is not None
                self._credit -= has_batch
                empty_in_a_row = 0 if has_batch else empty_in_a_row + 1

    # In the collector's thread

    def preview(self, start: int, count: int) -> list[Item]:
        with self._changed:
            if start + count > self._batches:  # This is asked after each reply, so it must not take a search.
                return []
            return list(islice(self._certain_items(), start, start + count))

    def _certain_items(self) -> Iterator[Item]:
        for held in self._held:
            if held.reply[1].may_raise:
                return
            if held.item is not None:
                yield held.item

    def _work(self) -> None:
        replies = self._replies

        def is_called_off() -> bool:
            return replies is None or self._replies is not replies  # A retry has other workers, and another thread.

        while True:
            with self._changed:
                self._changed.wait_for(lambda: is_called_off() or self._has_news or self._has_room())
                allowance = self._allowance
                if is_called_off() or allowance is None:
                    return
                has_room = self._has_room()
                has_news = self._has_news
                self._has_news = False
            if has_news:
                allowance.on_news(not has_room)
            if has_room:
                self._fetch(replies, allowance, is_called_off)

    def _has_room(self) -> bool:
        if self._allowance is None or self._error is not None:
            return False
        if self._is_awaited:
            return True
        latest = list(islice(reversed(self._held), self._workers))
        have_all_ended = len(latest) == self._workers and not any(held.item for held in latest)
        return self._credit > 0 and self._bytes < MOST_BYTES and not have_all_ended

    def _fetch(self, replies: Any, allowance: Allowance, is_called_off: Callable[[], bool]) -> None:
        try:
            reply = next_unless(is_called_off, replies)
            if reply is None:  # A process has passed its turn.
                return
            item = _item_in(reply)
            size = take_out_of_shared_memory(reply) if self._batches >= allowance.per_step else 0
        except CalledOff:
            return
        except Exception as error:
            with self._changed:
                self._credit = 0
                if not is_called_off():
                    self._error = error
                    self._changed.notify_all()
            return
        with self._changed:
            self._credit -= item is not None
            if not is_called_off():
                self._held.append(_Held(reply, item, size))
                self._batches += item is not None
                self._bytes += size
                self._is_awaited = False
                self._has_news = True
                self._changed.notify_all()
