"""The patch's own line between ranks, for the streams whose batches have to travel.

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
from . import wire
from .failure import Failure
from .meetings import ADVICE, Meetings, patience

_FOREVER = timedelta(days=3650)
_WITHOUT_LIMIT = dist.AllreduceOptions()  # It is each wait that has one.
_WITHOUT_LIMIT.timeout = _FOREVER
_SUMS_HEED_THEIR_OPTIONS = torch.__version__ >= "2.9"  # Older ones are bound by the group's timeout.


class Channel:
    _current: "Channel | None" = None

    def __init__(self, meetings: Meetings) -> None:
        self.meetings = meetings
        self.rank = meetings.rank
        self.size = meetings.size
        self._patience = patience()
        self._group: Any = None
        self._store: Any = None  # that the group was made with

    @classmethod
    def meet(cls, purpose: str) -> "Channel":
        """Wait a bounded time for all ranks. `purpose` completes "Rank 1 did not ..."."""
        Meetings.current().require(purpose)
        return cls.after_meeting()

    @classmethod
    def after_meeting(cls) -> "Channel":
        """For ranks that have all just met."""
        meetings = Meetings.current()
        if cls._current is None or cls._current.meetings is not meetings:
            cls._current = cls(meetings)
        cls._current.renew()
        return cls._current

    def renew(self) -> None:
        """Connect, unless the group from an earlier pass still works on all ranks."""
        self._patience = patience()
        if self._group is None or self._store.check(["broken"]):
            self._connect()

    def _connect(self) -> None:
        # A group of one fails at once on a node that has no usable network interface, where the real one would keep
        # all other nodes waiting.
        self._group = None
        self._make_group(dist.HashStore(), 0, 1, self._patience)
        self._store = self.meetings.store_for(f"{self.meetings.held}/gloo")
        group = self._make_group(self._store, self.rank, self.size, self._patience)
        if not _SUMS_HEED_THEIR_OPTIONS:  # The first group has shown, in bounded time, that the ranks can connect.
            group = self._make_group(dist.PrefixStore("patient", self._store), self.rank, self.size, _FOREVER)
        self._group = group

    def _make_group(self, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
        group = None
        problem = ""
        try:
            group = dist.ProcessGroupGloo(store, rank, size, timeout)
        except (RuntimeError, AttributeError) as error:
            problem = f"rank {self.rank}: {error}"
        if problems := list(filter(None, self.meetings.gather_text(problem))):
            raise RankError(
                "This stream's batches travel between ranks over gloo, which could not connect. Set GLOO_SOCKET_IFNAME "
                "on every node to the network interface that reaches the others. To do without gloo, pass "
                f"dispatch_batches=False and even_batches=False. ({problems[0]})"
            )
        return group

    @contextmanager
    def _talking_to(self, who: str) -> Iterator[Any]:
        if self._group is None:
            raise RankError("The connection between the ranks broke earlier in this epoch. Start a new one.")
        try:
            yield self._group
        except RuntimeError as error:
            self._group = None
            with suppress(RuntimeError):  # The store may have died with its rank.
                self._store.set("broken", "")  # All ranks build a new group when they next meet.
            raise RankError(
                f"Rank {self.rank} lost {who}, which has died, left the loop over the data, or been busy for more "
                f"than {self._patience.total_seconds():g} s. {ADVICE} ({error})"
            ) from error

    def send(self, messages: list[tuple[int, torch.Tensor]], tag: int) -> None:
        with self._talking_to("a rank that it sends batches to") as group:
            for work in [group.send([tensor], rank, tag) for rank, tensor in messages]:
                work.wait(self._patience)

    def receive(self, rank: int, tensor: torch.Tensor, tag: int, bounded: bool) -> None:
        with self._talking_to(f"rank {rank}") as group:
            group.recv([tensor], rank, tag).wait(self._patience if bounded else _FOREVER)

    def start_sum(self, tensor: torch.Tensor) -> Any:
        """Begin to add up all ranks' tensors in place. Pass the result to `wait`."""
        with self._talking_to("another rank") as group:
            return group.allreduce([tensor], _WITHOUT_LIMIT)

    def wait(self, work: Any, bounded: bool) -> None:
        with self._talking_to("another rank"):
            work.wait(self._patience if bounded else _FOREVER)

    def exchange(self, text: str) -> list[str]:
        """Every rank's `text`, however long the others take."""
        self.wait(self.start_sum(torch.zeros(1, device="cpu")), bounded=False)
        return self.meetings.gather_text(text)

    def share_error(self, error: Exception | None) -> None:
        """Raise on all ranks if any has an error."""
        failures = self.exchange("" if error is None else Failure(error, self.rank).as_text())
        if error is not None:
            raise error
        for failure in filter(None, failures):
            Failure.from_text(failure).reraise()


class Poll:
    """Some numbers from every rank, again and again. They travel while the ranks train."""

    def __init__(self, channel: Channel, width: int) -> None:
        self._channel = channel
        self._rows = np.zeros((channel.size, width), np.int64)
        self._tensor = torch.from_numpy(self._rows)  # Making and freeing one for each step costs a third more.
        self._work: Any = None
        self.is_pending = False

    def offer(self, numbers: Sequence[int]) -> None:
        assert not self.is_pending
        self._rows.fill(0)
        self._rows[self._channel.rank] = numbers
        self._work = self._channel.start_sum(self._tensor)
        self.is_pending = True

    def collect(self, bounded: bool) -> list[list[int]]:
        self.is_pending = False
        self._channel.wait(self._work, bounded)
        return self._rows.tolist()


class Mail:
    """The batches that ranks send each other in one pass. Its own tag keeps it apart from a nested loop's."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._tag = channel.meetings.held
        self._outgoing: dict[int, wire.Line] = defaultdict(wire.Line)
        self._incoming: dict[int, wire.Line] = defaultdict(wire.Line)

    def send(self, parcels: Iterable[tuple[int, wire.Parcel]]) -> None:
        messages = [(rank, part) for rank, parcel in parcels for part in self._outgoing[rank].messages(parcel)]
        self._channel.send(messages, self._tag)

    def receive(self, rank: int, bounded: bool = True) -> Any:
        """What `rank` sent. If that is a `Failure`, it is raised."""
        value = self._incoming[rank].read(lambda tensor: self._channel.receive(rank, tensor, self._tag, bounded))
        return value.reraise() if isinstance(value, Failure) else value
