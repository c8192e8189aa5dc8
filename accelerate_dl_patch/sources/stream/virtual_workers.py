"""The workers of an earlier run, which finish their epoch inside this run's workers or its training process.

One process may run several of them. Each keeps the worker number and the random state that it had, so that its batches
are those that it would have made in a process of its own.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from ...checkpoint.states import LogicalShard
from ...state import rng
from ...state.effects import Effects
from ..workers import as_worker
from .logical_shards import Recipe, ShardReader, worker_over
from .worker import StreamWorker


@dataclass
class _VirtualWorker:
    worker: StreamWorker
    shard: ShardReader | None  # None for a mix, whose logical shards each have their own worker number
    rng_state: rng.Timeline
    collator: Effects

    def as_its_worker(self) -> AbstractContextManager[None]:
        return as_worker(get_worker_info()) if self.shard is None else self.shard.as_its_worker()


class VirtualWorkers:
    """They are the `workers` that this rank began the epoch with, or the mixes of `shards` if those are given."""

    def __init__(
        self, recipe: Recipe, workers: int, shards: tuple[tuple[LogicalShard, ...], ...] | None, seed: int
    ) -> None:
        self._recipe = recipe
        self._workers = workers
        self._shards = shards
        self._seed = seed  # for the mixes, which no other rank may share their draws with
        self._by_number: dict[int, _VirtualWorker] = {}
        self._fresh_collator = recipe.batching.effects.capture(own_rng=False)

    def forget(self) -> None:
        """After a fault. Each is made again at its next task."""
        self._by_number = {}

    def task(self, number: int, name: str, argument: Any) -> Any:
        """Run a task of `StreamWorker` for one virtual worker."""
        if number not in self._by_number:
            self._by_number[number] = self._create(number)
        virtual = self._by_number[number]
        effects = self._recipe.batching.effects  # The virtual workers share one collator.
        with virtual.rng_state.active(), virtual.as_its_worker():
            effects.restore(virtual.collator, own_rng=False)
            effects.begin_reading()
            reply = getattr(virtual.worker, name)(argument)
            virtual.collator = effects.capture(own_rng=False)
        return reply

    def _create(self, number: int) -> _VirtualWorker:
        recipe = self._recipe
        rng_state = rng.Timeline(rng.seeded(self._seed + number))
        if self._shards is not None:
            return _VirtualWorker(
                worker_over(recipe, self._shards[number], recipe.batching), None, rng_state, self._fresh_collator
            )
        with rng_state.active():  # The user's `worker_init_fn` may seed.
            shard = ShardReader(recipe, recipe.kind.resizer.copy(recipe.dataset), number, self._workers)
        return _VirtualWorker(StreamWorker(shard.stream, recipe.batching), shard, rng_state, self._fresh_collator)
