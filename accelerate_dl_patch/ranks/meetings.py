"""Finding out whether the other ranks have come to the same point, without hanging if they have not.

A collective cannot ask that: one that the others never join blocks for good, or pairs up with the wrong one. So ranks
first sign in at the default process group's store, which every backend has. The last to arrive, or the first to lose
patience, writes a verdict that binds them all.
"""

import time
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from ..errors import RankError
from ..process import process_count
from ..settings import settings
from .failure import Failure

T = TypeVar("T")

ADVICE = "All ranks must do this together. To wait longer, pass timeout=SECONDS to accelerate_dl_patch.apply()."
_ALL_HERE = "all here"
_LONGEST_NAP = 0.05  # seconds


def patience() -> timedelta:
    """How long to wait for a rank that has to come."""
    if settings.timeout is not None:
        return timedelta(seconds=settings.timeout)
    world: Any = dist.group.WORLD
    try:
        return max(world._get_backend(device).options._timeout for device in world._device_types)
    except (AttributeError, RuntimeError, ValueError):
        return dist.default_pg_timeout


def _collectives_on(group: Any) -> int | None:
    try:
        return group._get_sequence_number_for_group()
    except (AttributeError, RuntimeError):
        return None


def collectives_so_far() -> int | None:
    """How many the script has run, over all of its groups. None if the backend does not count."""
    if _collectives_on(dist.group.WORLD) is None:
        return None
    groups = [group for group in dist.distributed_c10d._world.pg_map if group.size() > 1]
    return sum(_collectives_on(group) or 0 for group in groups)


class Meetings:
    """Of the ranks of the default process group."""

    _current: "Meetings | None" = None

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.held = 0  # meetings that all ranks came to, and so the same number on each
        self.group = dist.group.WORLD
        self._store: Any = dist.PrefixStore("accelerate_dl_patch", dist.distributed_c10d._get_default_store())
        # The store outlives a restart by torchrun. This counter only grows, and stops once every rank has added to it,
        # so its value names the attempt.
        self._attempt = self._store.add("attempt", 1)
        self._failures: Counter[str] = Counter()
        self._loaders = 0
        self._used_keys: list[str] = []  # of the latest meeting, which this rank has to delete

    @classmethod
    def current(cls) -> "Meetings":
        if cls._current is None or cls._current.group is not dist.group.WORLD:
            cls._current = cls()
        return cls._current

    def name_loader(self) -> str:
        """A name that the same loader gets on every rank."""
        self._loaders += 1
        name = f"loader{self._loaders}"
        self.set_in_pass(name, False)  # This rank may have been killed in a pass, before torchrun restarted it.
        return name

    def set_in_pass(self, loader: str, is_in: bool) -> None:
        """Tell the others whether this rank has a pass over `loader` open."""
        # The key does not name the attempt, which a rank that is the first to start cannot know yet.
        key = f"in a pass/{loader}/{self.rank}"
        if is_in:
            self._store.set(key, "")
        else:
            self._store.delete_key(key)

    def are_all_in_pass(self, loader: str) -> bool:
        return self._store.check([f"in a pass/{loader}/{rank}" for rank in range(self.size)])

    def moment(self) -> int | None:
        """Equal on ranks that are between the same two collectives."""
        return _collectives_on(self.group)

    def store_for(self, name: str) -> Any:
        """Keys that no earlier attempt has used."""
        return dist.PrefixStore(self._prefix(name), self._store)

    def _prefix(self, name: str) -> str:
        if not self.held:  # Until then, some rank may still add to the counter.
            self._attempt = self._store.add("attempt", 0)
        return f"{self._attempt}/{name}"

    def require(self, purpose: str) -> None:
        """Wait a bounded time for all ranks. `purpose` completes "Rank 1 did not ..."."""
        seconds = patience().total_seconds()
        if (absent := self._attend(purpose, seconds, insist=True)) != _ALL_HERE:
            raise RankError(f"Rank {absent} did not {purpose} within {seconds:g} s. {ADVICE}")

    def offer(self, topic: str, seconds: float, insist: bool = False) -> bool:
        """Whether all ranks come within `seconds`. Once one has come that insists, all wait as long as it takes."""
        return self._attend(topic, min(seconds, patience().total_seconds() / 3), insist) == _ALL_HERE

    def _attend(self, topic: str, seconds: float, insist: bool) -> str:
        """Returns the verdict: `_ALL_HERE`, or the ranks that were absent."""
        store = self._store
        began = time.monotonic()
        key = None
        while True:
            if key != (latest := self._prefix(f"{self.held}/{topic}/{self._failures[topic]}")):
                key = latest
                self._sign_in(key, insist)
            if store.check([f"{key}/verdict"]):
                break
            waited = time.monotonic() - began
            if waited > seconds and (waited > patience().total_seconds() or not store.check([f"{key}/needed"])):
                absent = [str(rank) for rank in range(self.size) if insist and not store.check([f"{key}/{rank}"])]
                store.compare_set(f"{key}/verdict", "", ", ".join(absent) or "?")
                break
            time.sleep(min(waited / 4, _LONGEST_NAP))
        verdict = store.get(f"{key}/verdict").decode()
        if verdict == _ALL_HERE:
            self._close(key, insist)
        else:
            self._failures[topic] += 1
        return verdict

    def _sign_in(self, key: str, insist: bool) -> None:
        if insist:
            self._store.multi_set([f"{key}/{self.rank}", f"{key}/needed"], ["", ""])
        if self._store.add(f"{key}/count", 1) == self.size:
            self._store.compare_set(f"{key}/verdict", "", _ALL_HERE)

    def _close(self, key: str, insisted: bool) -> None:
        # All ranks have come to this meeting, so none is still reading the keys of the one before.
        for used in self._used_keys:
            self._store.delete_key(used)
        names = [str(self.rank)] if insisted else []
        if self.rank == self.held % self.size:
            names += ["count", "verdict", "needed"]
        self._used_keys = [f"{key}/{name}" for name in names]
        self.held += 1
        self._failures.clear()

    def gather_text(self, text: str) -> list[str]:
        """Straight after a meeting: every rank's `text`, through the store alone."""
        keys = [self._prefix(f"{self.held}/text/{rank}") for rank in range(self.size)]
        self._store.set(keys[self.rank], text)
        self.require("answer")
        self._used_keys.append(keys[self.rank])
        return [answer.decode() for answer in self._store.multi_get(keys)]

    def agrees(self, topic: str, value: Any) -> bool:
        """Whether `value` is that of the first rank to bring up `topic` at this moment. It waits for nobody."""
        checksum = str(zlib.crc32(repr(value).encode()))
        with suppress(RuntimeError):  # The rank that holds the store may have finished and left.
            return self.store_for(f"{self.moment()}").compare_set(topic, "", checksum).decode() == checksum
        return True


class Party:
    """The ranks that do a job together: all of them, or this one alone. It needs only the default process group."""

    def __init__(self, everyone: bool) -> None:
        self.everyone = everyone and process_count() > 1
        self.place = dist.get_rank() if self.everyone else 0  # this rank's, in what `gather` returns

    @classmethod
    def of_those_who_come(cls, topic: str, insist: bool = False) -> "Party":
        """All ranks, unless this one turns out to be on its own."""
        # Large jobs arrive further apart, and lose more by working alone.
        seconds = 5 + process_count()
        return cls(process_count() > 1 and Meetings.current().offer(topic, seconds, insist))

    def gather(self, value: T) -> list[T]:
        if not self.everyone:
            return [value]
        values: list[Any] = [None] * process_count()
        dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T | None, sender: int) -> T:
        values: list[Any] = [value]
        dist.broadcast_object_list(values, sender)
        return values[0]

    def attempt(self, job: Callable[[], T]) -> T:
        """The result of `job`. If it raises on one rank, it does on all."""
        try:
            result = job()
        except Exception as error:
            self.gather(Failure(error, self.place))
            raise
        for failure in self.gather(None):
            if isinstance(failure, Failure):
                failure.reraise()
        return result
