"""Workers of an earlier run, which finish their epoch as guests of this run's workers or of its training process.

Each guest keeps its shards, its shuffle buffers and its random state. Neighbouring guests share a host, which sends one
batch from each of them at its turn. So the batches are the same as before, and come in the same order.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar

from torch.utils.data import get_worker_info

from ...state import rng
from .state import LoaderState, WorkerState

Message = TypeVar("Message")


def has_guests(saved: LoaderState | None, workers: int) -> bool:
    """Whether `saved` is from inside an epoch, and from another number of workers that can all be guests."""
    if saved is None or saved.repeat is None or len(saved.workers) == workers:
        return False
    return all(map(_can_be_a_guest, saved.workers))


def _can_be_a_guest(state: WorkerState) -> bool:
    knows_its_shards = state.sweep is None or state.sweep.share is not None
    has_own_generators = state.carry_over.rng is not None  # unlike a training process that reads for itself
    return knows_its_shards and has_own_generators


def turns_of_guests(saved: LoaderState, messages_of: Callable[[int], Iterator[Message]]) -> Iterator[list[Message]]:
    """For each turn of this host, the next message from each of its guests that has not ended."""
    info = get_worker_info()
    host = info.id if info else 0
    hosts = info.num_workers if info else 1
    guests = []
    for number, state in enumerate(saved.workers):
        if number * hosts // len(saved.workers) == host:
            assert state.carry_over.rng is not None
            guests.append((messages_of(number), rng.Rerun(state.carry_over.rng)))

    while True:
        turn: list[Message] = []
        for messages, draws in guests:
            with draws.active():
                turn += islice(messages, 1)
        if not turn:
            return
        yield turn
