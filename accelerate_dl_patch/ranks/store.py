"""The patch's keys in the default process group's store.

The store is a small server that every rank can reach without the others, and without a GPU. torchrun keeps it over
restarts, so each start of the job gets a prefix of its own, which rank 0 chooses.
"""

import os
import pickle
import socket
import uuid
import zlib
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_CHUNK = 2**20  # bytes; a `TCPStore` drops a client that sends more than 8 MB at once
_ABSENT = "?"
_CONNECT_TIMEOUT = timedelta(seconds=30)


def default_store() -> Any:
    """None under MPI, where torch registers a store whose every method raises."""
    try:
        store: Any = dist.distributed_c10d._get_default_store()
        store.check(["accelerate_dl_patch"])
    except RuntimeError:
        return None
    # The patch needs a client of its own. Each serves one call at a time, and NCCL's first collective waits in one.
    # Rank 0's also owns the server, which has to end with the process group even if a loader lives on.
    with suppress(RuntimeError):
        return store.clone() if hasattr(store, "clone") else _another_client(store)
    return store


def _another_client(store: Any) -> dist.Store:
    """What `clone` does in newer versions of torch."""
    client = store
    while isinstance(client, dist.PrefixStore):
        client = client.underlying_store
    if not isinstance(client, dist.TCPStore):
        return store
    # The store does not tell its prefixes, so the first rank to come leaves a name that stands for them.
    prefix = store.compare_set("accelerate_dl_patch/client", "", uuid.uuid4().hex).decode()
    return dist.PrefixStore(prefix, dist.TCPStore(client.host, client.port, timeout=_CONNECT_TIMEOUT))


def stand_in_store() -> Any:
    """A store on rank 0, for a back end that has none. All ranks must call this. None if one of them cannot connect."""
    store = None
    address: list[Any] = [None]
    if dist.get_rank() == 0:
        host = os.environ.get("MASTER_ADDR") or socket.gethostname()
        with suppress(RuntimeError):
            store = dist.TCPStore(host, 0, is_master=True, timeout=_CONNECT_TIMEOUT, wait_for_workers=False)
            address = [(host, store.port)]
    dist.broadcast_object_list(address)
    if store is None and address[0] is not None:
        with suppress(RuntimeError):
            store = dist.TCPStore(address[0][0], address[0][1], timeout=_CONNECT_TIMEOUT)
    connected: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(connected, store is not None)
    return store if all(connected) else None


def _peek(store: dist.Store, key: str) -> bytes | None:
    """Unlike `get` this never waits, and unlike `add` it writes nothing."""
    value = store.compare_set(key, _ABSENT, _ABSENT)
    return None if value == _ABSENT.encode() else value


class Keys:
    """Values of any size, and counters. No method waits for another rank."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._lasting: Any = dist.PrefixStore("accelerate_dl_patch", store)
        self._rank = rank
        self._size = size
        self._ticket = self._lasting.add("tickets", 1)
        self._store: Any = None
        self._answered = 0  # the tickets that rank 0 has seen
        if rank == 0:
            self._prefix = uuid.uuid4().hex[:12]
            self._store = dist.PrefixStore(self._prefix, self._lasting)

    @property
    def is_open(self) -> bool:
        """Whether this rank knows the prefix yet. Until then only `shake_hands` may be called."""
        return self._store is not None

    def shake_hands(self) -> bool:
        """Call this until it returns True. A rank believes only a prefix that was written after it took its ticket."""
        if self._rank == 0:
            tickets = int(_peek(self._lasting, "tickets") or 0)
            if tickets != self._answered:
                self._lasting.set("prefix", f"{self._prefix} {tickets}")
                self._answered = tickets
            return self.count("ranks") == self._size - 1
        offer = _peek(self._lasting, "prefix")
        if offer is None:
            return False
        prefix, answered = offer.decode().split()
        if int(answered) < self._ticket:
            return False
        self._store = dist.PrefixStore(prefix, self._lasting)
        self.add("ranks", 1)
        return True

    def close(self) -> None:
        """Let go of the store. A thread that is still waiting finds an empty one."""
        self._store = self._lasting = dist.HashStore()

    def below(self, prefix: str) -> dist.Store:
        """A store for someone else's keys."""
        return dist.PrefixStore(prefix, self._store)

    # Counters

    def add(self, key: str, amount: int) -> int:
        return self._store.add(key, amount)

    def count(self, key: str) -> int:
        return int(_peek(self._store, key) or 0)

    def swap(self, key: str, old: int, new: int) -> bool:
        """Set a counter to `new` if it stands at `old`. Only one rank may do this to a key."""
        return self._store.compare_set(key, str(old), str(new)).decode() == str(new)

    def delete(self, key: str) -> None:
        self._store.delete_key(key)

    # Values. The first chunk goes last, and begins with the number of further ones.

    def put(self, key: str, value: Any) -> None:
        data = zlib.compress(pickle.dumps(value), 1)  # A list with an entry for each rank shrinks many times.
        starts = range(_CHUNK, len(data), _CHUNK)
        for number, start in enumerate(starts):
            self._store.set(f"{key}+{number}", data[start : start + _CHUNK])
        self._store.set(key, len(starts).to_bytes(4, "little") + data[:_CHUNK])

    def has(self, key: str) -> bool:
        return self._store.check([key])

    def get(self, key: str) -> Any:
        """None if it is not there."""
        first = _peek(self._store, key)
        return None if first is None else self._joined(key, first)

    def get_all(self, keys: list[str]) -> list[Any]:
        """Of values that are known to be there."""
        return [self._joined(key, first) for key, first in zip(keys, self._store.multi_get(keys), strict=True)]

    def _joined(self, key: str, first: bytes) -> Any:
        further = [self._store.get(f"{key}+{number}") for number in range(int.from_bytes(first[:4], "little"))]
        return pickle.loads(zlib.decompress(b"".join([first[4:], *further])))

    def remove(self, key: str) -> None:
        if (first := _peek(self._store, key)) is not None:
            for number in range(int.from_bytes(first[:4], "little")):
                self.delete(f"{key}+{number}")
            self.delete(key)
