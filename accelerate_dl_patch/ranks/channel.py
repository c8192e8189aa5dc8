"""The patch's own line between ranks.

It is a gloo group, whatever the default group is: batches are on the CPU anyway, nothing here can get in the way of
the model's collectives, and a wait for a replay can be endless without loosening the job's own timeout.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ..errors import RankError
from ..settings import settings
from . import wire
from .failure import Failure

T = TypeVar("T")
_FOREVER = timedelta(days=3650)
_ADVICE = "All ranks must do this together. To wait longer, pass timeout=SECONDS to accelerate_dl_patch.apply()."


def process_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _patience() -> timedelta:
    if settings.timeout is not None:
        return timedelta(seconds=settings.timeout)
    world: Any = dist.group.WORLD
    try:
        return max(world._get_backend(device).options._timeout for device in world._device_types)
    except (AttributeError, RuntimeError, ValueError):
        return dist.default_pg_timeout


class Channel:
    _current: "Channel | None" = None

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._default = dist.group.WORLD
        self._store = dist.PrefixStore("accelerate_dl_patch", dist.distributed_c10d._get_default_store())
        self._group: Any = None
        self.meetings = 0
        self.patience = _patience()

    @classmethod
    def meet(cls, purpose: str) -> "Channel":
        """Wait a bounded time for all ranks. `purpose` completes "rank 1 did not ..."."""
        if cls._current is None or cls._current._default is not dist.group.WORLD:
            cls._current = cls()
        cls._current._call_roll(purpose)
        return cls._current

    def _call_roll(self, purpose: str) -> None:
        self.meetings += 1
        self.patience = _patience()
        store, key = self._store, f"meeting{self.meetings}"
        store.set(f"{key}/{self.rank}", "")
        if self._group is None:  # One rank that lost its group makes all of them build a new one.
            store.set(f"{key}/regroup", "")
        if store.add(f"{key}/count", 1) == self.size:
            store.compare_set(f"{key}/absent", "", "none")
        try:
            store.wait([f"{key}/absent"], self.patience)
        except RuntimeError:
            missing = [str(rank) for rank in range(self.size) if not store.check([f"{key}/{rank}"])]
            store.compare_set(f"{key}/absent", "", ", ".join(missing) or "none")
        if (absent := store.get(f"{key}/absent").decode()) != "none":
            raise RankError(f"Rank {absent} did not {purpose} within {self.patience.total_seconds():g} s. {_ADVICE}")
        store.delete_key(f"{key}/{self.rank}")
        if store.check([f"{key}/regroup"]):
            self._group = dist.new_group(backend="gloo", timeout=_FOREVER)

    def _live_group(self) -> Any:
        if self._group is None:
            raise RankError("The connection between the ranks broke earlier in this epoch. Start a new one.")
        return self._group

    def _lose(self, who: str, error: RuntimeError) -> NoReturn:
        self._group = None
        raise RankError(
            f"Rank {self.rank} lost {who}, which has died, left the loop over the data, or been busy for more "
            f"than {self.patience.total_seconds():g} s. {_ADVICE} ({error})"
        ) from error

    def transfer(self, start: Any, messages: list[tuple[int, torch.Tensor]], tag: int, bounded: bool = True) -> None:
        """Run `dist.isend` or `dist.irecv` for each (rank, tensor), and wait for all."""
        group = self._live_group()
        try:
            for work in [start(tensor, rank, group, tag) for rank, tensor in messages]:
                work.wait(self.patience if bounded else _FOREVER)
        except RuntimeError as error:
            self._lose(f"rank {messages[0][0]}" if start is dist.irecv else "a rank that it sends batches to", error)

    def start_sum(self, tensor: torch.Tensor) -> Any:
        """Begin to add up all ranks' tensors in place. Pass the result to `wait`."""
        group = self._live_group()
        try:
            return group.allreduce([tensor])
        except RuntimeError as error:
            self._lose("another rank", error)

    def wait(self, work: Any, bounded: bool) -> None:
        try:
            work.wait(self.patience if bounded else _FOREVER)
        except RuntimeError as error:
            self._lose("another rank", error)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, however long the others take."""
        values: list[Any] = [None] * self.size
        group = self._live_group()
        try:
            dist.all_gather_object(values, value, group)
        except RuntimeError as error:
            self._lose("another rank", error)
        return values

    def share_error(self, error: Exception | None) -> None:
        """Raise on all ranks if any has an error."""
        failures = self.exchange(error and Failure(error, self.rank))
        if error is not None:
            raise error
        for failure in filter(None, failures):
            failure.reraise()


class Poll:
    """Some numbers from every rank, again and again. They travel while the ranks train."""

    def __init__(self, channel: Channel, width: int) -> None:
        self._channel, self._rows = channel, np.zeros((channel.size, width), np.int64)
        self._tensor = torch.from_numpy(self._rows)  # Making and freeing one for each step costs a third more.
        self._work: Any = None
        self.is_pending = False

    def offer(self, numbers: Sequence[int]) -> None:
        assert not self.is_pending
        self._rows.fill(0)
        self._rows[self._channel.rank] = numbers
        self._work, self.is_pending = self._channel.start_sum(self._tensor), True

    def collect(self, bounded: bool) -> list[list[int]]:
        self.is_pending = False
        self._channel.wait(self._work, bounded)
        return self._rows.tolist()


class Mail:
    """The batches that ranks send each other in one pass. Its own tag keeps it apart from a nested loop's."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._tag = channel, channel.meetings
        self._outgoing: dict[int, wire.Line] = defaultdict(wire.Line)
        self._incoming: dict[int, wire.Line] = defaultdict(wire.Line)

    def send(self, parcels: Iterable[tuple[int, wire.Parcel]]) -> None:
        messages = [(rank, part) for rank, parcel in parcels for part in self._outgoing[rank].messages(parcel)]
        self._channel.transfer(dist.isend, messages, self._tag)

    def receive(self, rank: int, bounded: bool = True) -> Any:
        """What `rank` sent. If that is a `Failure`, it is raised."""
        transfer = self._channel.transfer
        value = self._incoming[rank].read(lambda tensor: transfer(dist.irecv, [(rank, tensor)], self._tag, bounded))
        return value.reraise() if isinstance(value, Failure) else value


def on_all_ranks(purpose: str, attempt: Callable[[], T], summary: Callable[[T], Any]) -> tuple[T, list[Any]]:
    """Run `attempt`, and raise on every rank if it does on one. Returns its result and each rank's summary of it."""
    if process_count() == 1:
        result = attempt()
        return result, [summary(result)]
    channel = Channel.meet(purpose)
    error = None
    try:
        result = attempt()
    except Exception as raised:
        error = raised
    channel.share_error(error)
    return result, channel.exchange(summary(result))
