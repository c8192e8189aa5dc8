"""The patch's own line between ranks, for the batches and files that have to travel.

It is a gloo group, whatever the default group is: batches are on the CPU anyway, nothing here can get in the way of
the model's collectives, and a wait for a replay can be endless without loosening the job's own timeout.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..errors import RankError
from . import progress, wire
from .failure import Failure
from .rendezvous import ADVICE, Combine, Rendezvous, first_true, timeout

FOREVER = timedelta(days=3650)
_UNUSED_TAG = 2**31 - 1
_LONGEST_TRY = timedelta(seconds=60)  # to connect, for ranks that have met and can do without
_WITHOUT_LIMIT = dist.AllreduceOptions()  # It is each wait that has one.
_WITHOUT_LIMIT.timeout = FOREVER
_SUMS_HEED_THEIR_OPTIONS = torch.__version__ >= "2.9"  # Older ones are bound by the group's timeout.


class Transport:
    """Each thread has its own, because all ranks have to use a gloo group in the same order."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.rendezvous = rendezvous
        self.rank = rendezvous.rank
        self.size = rendezvous.size
        self.timeout = timeout()
        self._group: Any = None
        self._broken = f"broken/{rendezvous.thread}/{rendezvous.held}"  # a key that any rank may set
        self._is_unreachable = False
        if not rendezvous.thread:
            progress.closed_steps.clear()  # With a new process group, the passes' names begin again.

    def renew(self) -> None:
        """Connect, unless the group from an earlier pass still works on all ranks."""
        self.timeout = timeout()
        if self._group is None or self.rendezvous.board.keys.has(self._broken):
            self._connect(self.timeout)

    def try_to_connect(self) -> bool:
        if self._group is None and not self._is_unreachable:
            self.rendezvous.require("connect")
            try:
                self._connect(min(timeout(), _LONGEST_TRY))
            except RankError:
                self._is_unreachable = True
        self.timeout = timeout()
        return self._group is not None

    def _connect(self, limit: timedelta) -> None:
        # A group of one fails at once on a node that has no usable network interface, where the real one would keep
        # all other nodes waiting.
        self._group = None
        self._make_group(dist.HashStore(), 0, 1, limit)
        name = f"{self.rendezvous.thread}/{self.rendezvous.held}"
        self._broken = f"broken/{name}"
        store = self.rendezvous.board.keys.below(f"gloo/{name}")
        group = self._make_group(store, self.rank, self.size, limit)
        if not _SUMS_HEED_THEIR_OPTIONS:  # The first group has shown, in bounded time, that the ranks can connect.
            group = self._make_group(dist.PrefixStore("unbounded", store), self.rank, self.size, FOREVER)
        self._group = group

    def _make_group(self, store: dist.Store, rank: int, size: int, limit: timedelta) -> Any:
        group = None
        problem = ""
        try:
            group = dist.ProcessGroupGloo(store, rank, size, limit)
        except (RuntimeError, AttributeError) as error:
            problem = f"rank {self.rank}: {error}"
        if problem := self.rendezvous.require("connect", problem, first_true):
            raise RankError(
                "This stream's batches travel between ranks over gloo, which could not connect. Set GLOO_SOCKET_IFNAME "
                "on every node to the network interface that reaches the others. To do without gloo, pass "
                f"dispatch_batches=False and even_batches=False. ({problem})"
            )
        return group

    @property
    def group(self) -> Any:
        if self._group is None:
            raise RankError("The connection between the ranks broke earlier in this epoch. Start a new one.")
        return self._group

    @contextmanager
    def talking_to(self, who: str) -> Iterator[Any]:
        group = self.group
        try:
            yield group
        except RuntimeError as error:
            raise self.lose(who, str(error)) from error

    def lose(self, who: str, detail: str) -> RankError:
        """Give up the group. Returns the error to raise."""
        self._group = None
        with suppress(RuntimeError):  # The store may have died with its rank.
            self.rendezvous.board.keys.put(self._broken, True)  # All ranks build a new group when they next meet.
        return RankError(
            f"Rank {self.rank} lost {who}, which has died, left the loop over the data, or been busy for more "
            f"than {self.timeout.total_seconds():g} s. {ADVICE} ({detail})"
        )

    def send(self, tensors: list[tuple[int, torch.Tensor]], tag: int) -> None:
        with self.talking_to("a rank that it sends batches to") as group:
            for work in [group.send([tensor], rank, tag) for rank, tensor in tensors]:
                work.wait(self.timeout)

    def receive(self, rank: int, tensor: torch.Tensor, tag: int, bounded: bool) -> None:
        with self.talking_to(f"rank {rank}") as group:
            group.recv([tensor], rank, tag).wait(self.timeout if bounded else FOREVER)

    def start_sum(self, tensor: torch.Tensor) -> dist.Work:
        """Begin to add up all ranks' tensors in place. Pass the result to `wait`."""
        with self.talking_to("another rank") as group:
            return group.allreduce([tensor], _WITHOUT_LIMIT)

    def wait(self, work: dist.Work, bounded: bool) -> None:
        with self.talking_to("another rank"):
            work.wait(self.timeout if bounded else FOREVER)

    def exchange(self, value: Any, combine: Combine = list) -> Any:
        """A meeting of the ranks, however long the others take."""
        self.wait(self.start_sum(torch.zeros(1, device="cpu")), bounded=False)
        return self.rendezvous.require("answer", value, combine)

    def share_error(self, error: Exception | None) -> None:
        """Raise on all ranks if any has an error."""
        failure = self.exchange(None if error is None else Failure(error, self.rank), first_true)
        if error is not None:
            raise error
        if failure is not None:
            failure.reraise()


def hang_up(group: Any) -> None:
    """End all waits on a gloo group, for good. gloo has no call for that, but it is what any timeout does."""
    for rank in range(group.size()):
        if rank != group.rank():
            with suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], rank, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _transport_of(rendezvous: Rendezvous) -> Transport:
    if rendezvous.transport is None:
        rendezvous.transport = Transport(rendezvous)
    return rendezvous.transport


def connected(rendezvous: Rendezvous) -> Transport:
    """For ranks that have all just met."""
    transport = _transport_of(rendezvous)
    transport.renew()
    return transport


def connected_if_possible(rendezvous: Rendezvous) -> Transport | None:
    """For a call of all ranks that has another way. None on all of them if gloo cannot connect."""
    transport = _transport_of(rendezvous)
    return transport if transport.try_to_connect() else None


class Poll:
    """Some numbers from every rank, again and again. They travel while the ranks train."""

    def __init__(self, transport: Transport, width: int) -> None:
        self._transport = transport
        self._rows = np.zeros((transport.size, width), np.int64)
        self._tensor = torch.from_numpy(self._rows)  # Making and freeing one for each step costs a third more.
        self._work: Any = None
        self.is_pending = False

    def offer(self, numbers: Sequence[int]) -> None:
        assert not self.is_pending
        self._rows.fill(0)
        self._rows[self._transport.rank] = numbers
        self._work = self._transport.start_sum(self._tensor)
        self.is_pending = True

    def peek(self) -> list[list[int]] | None:
        """What `collect` would return, if that would not wait."""
        is_there = self._work is not None and self._work.is_completed()
        return self._rows.tolist() if is_there else None

    def collect(self, bounded: bool) -> list[list[int]]:
        self.is_pending = False
        self._transport.wait(self._work, bounded)
        return self._rows.tolist()


class Conversation:
    """The messages of one pass. Its own tag keeps them apart from a nested loop's."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._tag = transport.rendezvous.held
        self._name = None if transport.rendezvous.thread else f"pass {self._tag}"
        # An iterator may be closed after the modules have gone, at exit.
        self._steps = progress.joint_steps
        self._closed_steps = progress.closed_steps

    def count_step(self) -> None:
        """A rank that waits for this one's batch is in no collective, and this is how it is seen to be ahead."""
        if self._name is not None:
            self._steps[self._name] = self._steps.get(self._name, 0) + 1

    def close(self) -> None:
        if self._name is not None:
            self._steps.pop(self._name, None)

    def close_but_keep_count(self) -> None:
        """A rank that was sent its steps early may leave the pass while another is still at an earlier step."""
        if self._name in self._steps:
            self._closed_steps.append((self._name, self._steps[self._name]))
        self.close()


class Messenger(Conversation):
    """Between any two ranks, which wait until a message is through."""

    def __init__(self, transport: Transport) -> None:
        super().__init__(transport)
        self._outgoing: dict[int, wire.Endpoint] = defaultdict(wire.Endpoint)
        self._incoming: dict[int, wire.Endpoint] = defaultdict(wire.Endpoint)

    def send(self, messages: Iterable[tuple[int, wire.Message]]) -> None:
        tensors = [(rank, part) for rank, message in messages for part in self._outgoing[rank].tensors(message)]
        self._transport.send(tensors, self._tag)

    def receive(self, rank: int, bounded: bool = True) -> Any:
        """What `rank` sent. If that is a `Failure`, it is raised."""
        value = self._incoming[rank].read(lambda tensor: self._transport.receive(rank, tensor, self._tag, bounded))
        return value.reraise() if isinstance(value, Failure) else value
