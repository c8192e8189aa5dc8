"""Meeting the other ranks, or learning that they are not coming.

A collective cannot ask that: one that the others never join blocks for good, or pairs up with the wrong one. So ranks
meet at the store. Some calls are *required* of all ranks, as they are on stock. Others a rank may make alone, and it
then waits until the rest have come too, or until one of them is seen to have gone past. The clock has no say in that.
All that it can do is to end the wait with an error.
"""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from ..errors import RankError
from ..settings import settings
from . import progress
from .board import Board, RankStatus, Test, Waiting, current_board
from .failure import Failure

ADVICE = "All ranks must do this together. To wait longer, pass timeout=SECONDS to accelerate_dl_patch.apply()."

Combine = Callable[[list[Any]], Any]  # from each rank's value to the result; it runs on rank 0

_MET = 2**40  # A meeting's counter holds the ranks that wait, and then this plus those that have left.
_QUICK = 0.01  # seconds before a rank asks for news; most meetings are over by then
_WATCHED_PER_POLL = 4  # ranks, in turn, so that the load on the store grows only as fast as the job


def timeout() -> timedelta:
    """How long to wait for another rank."""
    if settings.timeout is not None:
        return timedelta(seconds=settings.timeout)
    world: Any = dist.group.WORLD
    try:
        return max(world._get_backend(device).options._timeout for device in world._device_types)
    except (AttributeError, RuntimeError, ValueError):
        return dist.default_pg_timeout


def first_true(values: list[Any]) -> Any:
    """A `Combine` for errors, of which one is enough."""
    return next(filter(None, values), None)


class Call(NamedTuple):
    """One place in the script. Ranks meet only in equal calls."""

    subject: str
    purpose: str  # completes "Rank 1 did not ..."
    detail: str = ""  # tells calls on the same subject apart


class Met(NamedTuple):
    result: Any


class Rendezvous:
    """The meetings of one thread on each rank, one after the other."""

    def __init__(self, board: Board, thread: str = "") -> None:
        """`thread` is a name that all ranks have for it. The script's own has none."""
        self.board = board
        self.rank = board.rank
        self.size = board.size
        self.thread = thread
        self.held = 0  # meetings that all ranks came to, and so the same number on each
        self.transport: Any = None  # between these threads, once `transport.py` has made it
        self._keys = board.keys
        self._waits = 0

    def require(self, purpose: str, value: Any = None, combine: Combine = list) -> Any:
        """A meeting that all ranks have to come to."""

        def has_left(status: RankStatus) -> bool:
            return status.has_left

        try:
            met = self._meet(Call("", purpose, purpose), value, combine, has_left, is_required=True)
        except _StoreLostError as error:
            raise RankError(f"Rank 0 did not {purpose}: it has ended, and its store with it.") from error
        if met is None:
            ended = next(rank for rank in range(self.size) if self.board.status_of(rank).has_left)
            raise RankError(f"Rank {ended} did not {purpose}: it has ended. All ranks must do this together.")
        return met.result

    def invite(self, call: Call, value: Any = None, is_elsewhere: Test | None = None) -> Met | None:
        """A meeting that this rank may be alone in. None if another rank is not coming.

        `is_elsewhere` is a further sign of that. For another thread than the script's it is the only one, because the
        script's collectives say nothing about where that thread is.
        """
        signs = [] if is_elsewhere is None else [is_elsewhere]
        if not self.thread:
            call = call._replace(detail=f"{call.detail}/{progress.collective_count()}")
            signs.append(self.has_gone_past())

        def is_not_coming(status: RankStatus) -> bool:
            return status.has_left or any(sign(status) for sign in signs)

        try:
            return self._meet(call, value, list, is_not_coming, is_required=False)
        except _StoreLostError:
            return None

    def has_gone_past(self) -> Test:
        """Tells whether a rank will not come to where the script stands now."""
        counts = progress.counts()
        held = self.held

        def test(status: RankStatus) -> bool:
            if status.has_left or progress.is_ahead(status.counts, counts):
                return True
            other = status.waiting
            if other is None or other.held != held:
                return False
            # If two ranks wait for each other in different calls, rank 0 gives way: scripts give it the extra work.
            own = self.board.waiting
            waits_for_this_rank = own is not None and other.blocked_by == own.number
            return other.is_required or (self.rank == 0 and waits_for_this_rank)

        return test

    def statuses(
        self, ranks: Iterable[int], is_settled: Test, call: Call
    ) -> Generator[tuple[int, RankStatus], None, None]:
        """Wait for news of these ranks, which need not do anything for it. Yields each once it `is_settled`."""
        pending = list(ranks)
        try:
            with self._waiting_in(call, "", is_required=False):
                for _ in self._polls(call, lambda: pending):
                    for rank in list(pending):
                        status = self.board.status_of(rank)
                        if is_settled(status) or status.has_left:
                            pending.remove(rank)
                            yield rank, status
                        elif rank == 0:
                            self._note_blocked_by(status)
                    if not pending:
                        return
        except _StoreLostError:
            yield from ((rank, RankStatus(has_left=True)) for rank in pending)

    def ask(self, rank: int, call: Call, request: Any) -> Any:
        """What the handler for `call.subject` on another rank answers. None if there is no such handler any more."""
        key = self.board.request(rank, call.subject, request)
        for _ in self._polls(call, lambda: [rank]):
            if (reply := self._keys.get(key)) is not None:
                self._keys.remove(key)
                return reply[0].reraise() if isinstance(reply[0], Failure) else reply[0]
            if call.subject not in self.board.status_of(rank).notes:
                break
        return None

    # One meeting. Rank 0 declares it held, and is the last to leave, so that it can delete the keys.

    def _meet(self, call: Call, value: Any, combine: Combine, is_not_coming: Test, is_required: bool) -> Met | None:
        key = f"meeting/{self.thread}/{self.held}/{call.subject}/{call.detail}"
        with self._waiting_in(call, key, is_required):
            self._keys.put(f"{key}/{self.rank}", value)
            self._keys.add(key, 1)
            if not self._wait_for_all(key, call, is_not_coming):
                return None
            result = self._conclude(key, call, combine) if self.rank == 0 else self._take_result(key, call)
        self.held += 1
        return Met(result)

    def _wait_for_all(self, key: str, call: Call, is_not_coming: Test) -> bool:
        def absent() -> list[int]:
            return [rank for rank in range(self.size) if not self._keys.has(f"{key}/{rank}")]

        others = [*range(self.rank + 1, self.size), *range(self.rank)]
        news: dict[int, Any] = {}  # A rank that is working its way through the same pass is not stuck.
        try:
            for poll in self._polls(call, absent, news):
                if self._has_met(key):
                    return True
                first = poll * _WATCHED_PER_POLL
                watched = {others[place % len(others)] for place in range(first, first + _WATCHED_PER_POLL)}
                statuses = {rank: self.board.status_of(rank) for rank in watched | ({0} - {self.rank})}
                if any(map(is_not_coming, statuses.values())):
                    break
                news.update({rank: status.notes.get(call.subject) for rank, status in statuses.items()})
                if 0 in statuses:
                    self._note_blocked_by(statuses[0])
        except BaseException:
            self._withdraw(key)  # Its value stays, so that the others' errors do not name this rank as absent.
            raise
        has_withdrawn = self._withdraw(key)
        if has_withdrawn:
            self._keys.remove(f"{key}/{self.rank}")
        return not has_withdrawn

    def _has_met(self, key: str) -> bool:
        count = self._keys.count(key)
        if self.rank == 0:
            return count == self.size and self._keys.swap(key, count, _MET)
        return count > self.size

    def _withdraw(self, key: str) -> bool:
        """False if it is too late for that."""
        count = self._keys.add(key, -1)
        if count > self.size:
            self._keys.add(key, 1)
            return False
        if count <= 0:
            self._keys.delete(key)
        return True

    def _conclude(self, key: str, call: Call, combine: Combine) -> Any:
        result = combine(self._keys.get_all([f"{key}/{rank}" for rank in range(self.size)]))
        self._keys.put(f"{key}/result", Met(result))
        for _ in self._polls(call, lambda: []):
            if self._keys.count(key) == _MET + self.size - 1:
                break
        self._keys.remove(f"{key}/result")
        self._keys.remove(f"{key}/0")
        self._keys.delete(key)
        return result

    def _take_result(self, key: str, call: Call) -> Any:
        for _ in self._polls(call, lambda: [0]):
            if (met := self._keys.get(f"{key}/result")) is not None:
                break
        self._keys.remove(f"{key}/{self.rank}")
        self._keys.add(key, 1)
        return met.result

    # Waiting

    @contextmanager
    def _waiting_in(self, call: Call, key: str, is_required: bool) -> Iterator[None]:
        if not self.thread:
            self._waits += 1
            self.board.waiting = Waiting(self._waits, self.held, key, is_required)
        try:
            if self.board.is_store_gone:
                raise _StoreLostError
            for _ in self._polls(call, lambda: [0]):
                if self._keys.is_open:
                    break
            yield
        except dist.DistError as error:
            self.board.is_store_gone = True
            raise _StoreLostError from error
        finally:
            if not self.thread:
                self.board.waiting = None

    def _note_blocked_by(self, rank_zero: RankStatus) -> None:
        own = self.board.waiting
        other = rank_zero.waiting
        if self.thread or own is None or other is None:
            return
        is_same_meeting = own.key != "" and own.key == other.key
        if not is_same_meeting:
            self.board.waiting = own._replace(blocked_by=other.number)

    def _polls(self, call: Call, absent: Callable[[], list[int]], news: dict[int, Any] | None = None) -> Iterator[int]:
        """Counts without end, with growing pauses. Raises once `news` has stayed the same for the whole timeout."""
        limit = timeout().total_seconds()
        began = time.monotonic()
        deadline = began + limit
        known: dict[int, Any] = {}
        poll = 0
        wants_news = False
        with ExitStack() as stack:
            while time.monotonic() <= deadline:
                yield poll
                poll += 1
                waited = time.monotonic() - began
                if news and news != known:
                    known = dict(news)
                    deadline = began + waited + limit
                if not wants_news and waited > _QUICK and self._keys.is_open:
                    wants_news = True
                    stack.enter_context(self.board.wanting_news())
                time.sleep(min(waited / 8, 0.02 + self.size / 1000))
            yield poll  # This process may have been the one that stood still.
        ranks = ", ".join(map(str, absent()[:16])) or "?"
        raise RankError(f"Rank {ranks} did not {call.purpose} within {limit:g} s. {ADVICE}")


class _StoreLostError(Exception):
    """Without torchrun, the store is in rank 0's process."""


def script_rendezvous(all_are_here: bool = False, thread: str = "") -> Rendezvous | None:
    """None if there is nobody to meet, or no store to meet at. `all_are_here` is as for `current_board`."""
    board = current_board(all_are_here)
    if board is None:
        return None
    if thread not in board.rendezvous:
        board.rendezvous[thread] = Rendezvous(board, thread)
    return board.rendezvous[thread]
