"""Workers of other hardware, which finish their epoch as guests of this run's workers or of its training process.

A host may have several guests. Each keeps the worker number and the random state that it had, so that its batches are
those that it would have made in a process of its own.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from ...checkpoint.states import Lane
from ...state import rng
from ...state.effects import Effects
from ..workers import as_worker
from .lanes import OpenLane, Recipe, worker_over
from .worker import StreamWorker


@dataclass
class _Guest:
    worker: StreamWorker
    lane: OpenLane | None  # None for a mix, whose lanes each have their own worker number
    draws: rng.Rerun
    collator: Effects

    def as_its_worker(self) -> AbstractContextManager[None]:
        return as_worker(get_worker_info()) if self.lane is None else self.lane.as_its_worker()


class Host:
    """Its guests are the `workers` that this rank began the epoch with, or the mixes of `lanes` if those are given."""

    def __init__(self, recipe: Recipe, workers: int, lanes: tuple[tuple[Lane, ...], ...] | None, seed: int) -> None:
        self._recipe = recipe
        self._workers = workers
        self._lanes = lanes
        self._seed = seed  # for the mixes, which no other rank may share their draws with
        self._guests: dict[int, _Guest] = {}
        self._fresh_collator = recipe.batching.effects.capture(own_rng=False)

    def task(self, number: int, name: str, argument: Any) -> Any:
        """Run a task of `StreamWorker` for one guest."""
        if number not in self._guests:
            self._guests[number] = self._welcome(number)
        guest = self._guests[number]
        effects = self._recipe.batching.effects  # The guests share one collator.
        with guest.draws.active(), guest.as_its_worker():
            effects.restore(guest.collator, own_rng=False)
            effects.begin_reading()
            reply = getattr(guest.worker, name)(argument)
            guest.collator = effects.capture(own_rng=False)
        return reply

    def _welcome(self, number: int) -> _Guest:
        recipe = self._recipe
        draws = rng.Rerun(rng.seeded(self._seed + number))
        if self._lanes is not None:
            return _Guest(worker_over(recipe, self._lanes[number], recipe.batching), None, draws, self._fresh_collator)
        with draws.active():  # The user's `worker_init_fn` may seed.
            lane = OpenLane(recipe, recipe.kind.resizer.copy(recipe.dataset), number, self._workers)
        return _Guest(StreamWorker(lane.stream, recipe.batching), lane, draws, self._fresh_collator)
