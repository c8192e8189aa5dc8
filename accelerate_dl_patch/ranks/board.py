"""What each rank tells the others about itself: how far it is, what it waits for, and a few notes.

A rank that is blocked in a collective, or busy, cannot speak for itself. So a thread does. It publishes the rank's
status whenever another rank is waiting for news, and answers requests. It never decides anything: how often it looks
changes only how soon the others learn a fact.
"""

import multiprocessing.util
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from ..process import process_count
from . import progress
from .failure import Failure
from .store import Keys, default_store, stand_in_store

_MOST_NOTES = 16
_WAITERS = "waiters"  # a counter of the ranks that want news
_CLOSED = 2**40  # which rank 0 adds to that as it leaves


class Waiting(NamedTuple):
    """The call of the patch in which a rank's script stands."""

    number: int  # among this rank's waits
    held: int  # meetings before it
    key: str  # of the meeting; empty if the rank only waits for news
    is_required: bool
    blocked_by: int | None = None  # a wait of rank 0 that this rank has seen, and that does not end its own


@dataclass(frozen=True)
class RankStatus:
    counts: progress.Counts = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    waiting: Waiting | None = None
    has_left: bool = False  # whether its process or its process group has ended


Test = Callable[[RankStatus], bool]


class RequestHandler(Protocol):
    """Something whose note changes by itself, and that other ranks may ask for things. The thread calls it."""

    def note(self) -> Any: ...

    def expects_requests(self) -> bool: ...

    def answer(self, request: Any) -> Any: ...


def _rank_zero_holds_the_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


class Board:
    """One for each default process group of several ranks."""

    def __init__(self, store: dist.Store) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.keys = Keys(store, self.rank, self.size)
        self.waiting: Waiting | None = None
        self.handlers: dict[str, RequestHandler] = {}
        self.rendezvous: dict[str, Any] = {}  # by thread; they end with this board
        self.is_store_gone = False  # torch logs each use of it at length from then on
        self._notes: dict[str, Any] = {}
        self._published: RankStatus | None = None
        self._requests_answered = 0
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._group = dist.group.WORLD
        self._interval = 0.05 + self.size / 500  # seconds, so that all ranks together look 500 times a second at most
        self._has_left = threading.Event()
        self._thread = threading.Thread(target=self._run, name="accelerate_dl_patch board", daemon=True)
        self._thread.start()
        # Unlike atexit, this also runs in a rank that multiprocessing has forked, and not in a loader's workers.
        lingers = self.rank == 0 and _rank_zero_holds_the_store()
        self._at_exit = multiprocessing.util.Finalize(None, self.leave, (lingers,), exitpriority=0)

    # This rank

    def announce(self, topic: str, value: Any) -> None:
        """Leave a small note for the others. It waits for nobody, and replaces the topic's earlier one."""
        notes = {name: note for name, note in self._notes.items() if name != topic} | {topic: value}
        self._notes = dict(list(notes.items())[-_MOST_NOTES:])
        self.publish()

    def announced(self, topic: str) -> Any:
        return self._notes.get(topic)

    def publish(self) -> None:
        if not self._can_use_store or os.getpid() != self._process:
            return
        with self._lock, self._unless_store_is_gone():
            status = self._status()
            if status != self._published:
                self.keys.put(f"status/{self.rank}", status)
                self._published = status

    @property
    def _can_use_store(self) -> bool:
        return self.keys.is_open and not self.is_store_gone

    @contextmanager
    def _unless_store_is_gone(self) -> Iterator[None]:
        """Without torchrun it ends with rank 0, which may finish first."""
        try:
            yield
        except dist.DistError:
            self.is_store_gone = True

    def _status(self) -> RankStatus:
        if self._has_left.is_set():
            return RankStatus(notes=self._notes, has_left=True)
        counts = progress.counts()  # first, so that no note is older than they are
        notes = {topic: handler.note() for topic, handler in list(self.handlers.items())}
        return RankStatus(counts, self._notes | notes, self.waiting)

    def leave(self, linger: bool = False) -> None:
        """The process or its process group is about to end. With `linger`, the others' threads get to see that."""
        if self._has_left.is_set() or os.getpid() != self._process:
            return
        self._at_exit.cancel()
        self._has_left.set()
        self._thread.join(5)  # It may hang on a store whose machine has gone.
        self.publish()
        if self.rank == 0:
            with suppress(RuntimeError):
                self.keys.shake_hands()
                self.keys.add(_WAITERS, _CLOSED)
        if linger:
            time.sleep(2 * self._interval)
        # Old passes still refer to this board, and must not keep the store's server alive.
        self.is_store_gone = True
        self._group = None
        self.keys.close()

    # The other ranks

    def status_of(self, rank: int) -> RankStatus:
        """The latest that it has published. That is kept up to date only during `wanting_news`."""
        status = None
        if self._can_use_store:
            with self._unless_store_is_gone():
                status = self.keys.get(f"status/{rank}")
        return status or RankStatus(has_left=self.is_store_gone)

    def neighbours(self) -> Iterator[RankStatus]:
        """Of the ranks on either side of this one."""
        return map(self.status_of, {(self.rank + offset) % self.size for offset in (-1, 1)})

    @contextmanager
    def wanting_news(self) -> Iterator[None]:
        self.keys.add(_WAITERS, 1)
        try:
            yield
        finally:
            with self._unless_store_is_gone():
                self.keys.add(_WAITERS, -1)

    def request(self, rank: int, topic: str, request: Any) -> str:
        """Ask a handler of another rank. Returns the key under which its answer will be, for this rank to remove."""
        number = self.keys.add(f"requests/{rank}", 1)
        self.keys.put(f"request/{rank}/{number}", (topic, request))
        return f"answer/{rank}/{number}"

    # The thread

    def _run(self) -> None:
        # The store or the process group may end at any time. The script finds that out for itself.
        with suppress(RuntimeError, ValueError), self._unless_store_is_gone():
            pause = 0.001
            while not self.keys.shake_hands():
                if not self._look_around(pause):
                    return
                pause = min(2 * pause, self._interval)
            self.publish()
            while self._look_around(self._interval):
                pass

    def _look_around(self, pause: float) -> bool:
        """False if there is no more to do."""
        if self._has_left.wait(pause) or dist.group.WORLD is not self._group:
            return False
        if not self.keys.is_open:
            return True
        if any(handler.expects_requests() for handler in list(self.handlers.values())):
            self._answer_requests()
        is_watching_rank_zero = self.rank != 0 and _rank_zero_holds_the_store()
        has_news = self._status() != self._published
        waiters = self.keys.count(_WAITERS) if has_news or is_watching_rank_zero else 0
        if waiters >= _CLOSED:  # No meeting can take place any more.
            self.is_store_gone = is_watching_rank_zero
            return False
        if waiters and has_news:
            self.publish()
        return True

    def _answer_requests(self) -> None:
        while asked := self.keys.get(key := f"request/{self.rank}/{self._requests_answered + 1}"):
            self._requests_answered += 1
            topic, request = asked
            handler = self.handlers.get(topic)
            reply = f"answer/{self.rank}/{self._requests_answered}"
            try:
                self.keys.put(reply, (handler and handler.answer(request),))
            except Exception as error:  # The answer cannot be pickled.
                self.keys.put(reply, (Failure(error, self.rank),))
            self.keys.remove(key)


@dataclass
class _Current:
    group: Any = None
    board: Board | None = None
    has_tried_stand_in: bool = False


_current = _Current()


def current_board(all_are_here: bool = False) -> Board | None:
    """None for a single process, and for a back end without a store until a call that `all_are_here` for."""
    global _current
    if process_count() == 1:
        return None
    if _current.group is not dist.group.WORLD:
        close_board()
        store = default_store()
        _current = _Current(dist.group.WORLD, store and Board(store))
    if _current.board is None and all_are_here and not _current.has_tried_stand_in:
        _current.has_tried_stand_in = True
        store = stand_in_store()
        _current.board = store and Board(store)
    return _current.board


def close_board() -> None:
    """Let go of the store too: a new process group on the same port would find the old one's keys."""
    global _current
    if _current.board is not None:
        _current.board.leave()
    _current = _Current()
