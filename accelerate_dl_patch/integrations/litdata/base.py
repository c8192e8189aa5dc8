"""What the two LitData adapters share: making a loaded state count for one pass only.

LitData keeps a loaded state until a pass gets to its end, and so would resume there again after every `break`. The
adapters therefore follow which phase the loader is in, and clear a state that has been used.
"""

from collections.abc import Iterator
from enum import Enum, auto
from itertools import chain
from typing import Any

from ...messages import warn_once
from ...sources.adapted.adapter import LoaderAdapter
from ...sources.iterators import started
from ...sources.workers import drop_persistent_workers
from ...state import rng
from . import mix
from .datasets import parts_in


class Phase(Enum):
    BETWEEN = auto()  # The next pass starts from the top.
    LOADED = auto()  # The next pass starts inside an epoch.
    READING = auto()  # The latest pass started from the top, and has not got to its end.
    RESUMED = auto()  # The latest pass started inside an epoch, and has not got to its end.


class LitDataBase(LoaderAdapter):
    counts_epochs = True
    state_may_hold_samples = False

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._offset = 0  # samples before the present pass's first batch
        self._phase = Phase.BETWEEN

    def is_sharded(self) -> bool:
        return True

    def iterate(self) -> Iterator[Any]:
        holds_used_state = self._phase is Phase.RESUMED
        if holds_used_state:
            self.restore(self.state_between_epochs())
        resumes = self._phase is Phase.LOADED
        if not resumes:
            self._offset = 0
        batches = self._begin()
        self._phase = Phase.RESUMED if resumes else Phase.READING
        if holds_used_state and self.loader.persistent_workers:
            # A run that never stopped would have kept its workers, and drawn no seed.
            with rng.Rerun(rng.capture()).active():
                batches = started(batches)
        # This calls `_end` after the last batch, and unlike a generator it costs no Python per batch.
        calls_end: Iterator[Any] = iter(self._end, None)
        return chain(batches, calls_end)

    def _begin(self) -> Iterator[Any]:
        return chain(self.loader)  # which calls `iter` only at the first batch

    def _end(self) -> None:
        if self._phase is not Phase.LOADED:  # A loop may run on after a load.
            self._phase = Phase.BETWEEN

    def _start_next_pass_at(self, samples: int) -> None:
        self._offset = samples
        self._phase = Phase.LOADED

    def restore(self, state: Any) -> None:
        loader = self.loader
        loader.dataset.reset_state_dict()
        drop_persistent_workers(loader)  # They have their own copies of the dataset.
        self._offset = 0
        self._phase = Phase.BETWEEN
        if loader.persistent_workers and not mix.ends_all_parts(loader.dataset):
            warn_once(
                "The parts of this LitData dataset count their epochs inside the persistent workers, so after a resume "
                "they may be shuffled as in another epoch. Turn persistent_workers off."
            )
        for part, epoch in zip(parts_in(loader.dataset), state.get("epochs", ()), strict=False):
            part.set_epoch(epoch)

    def _epochs_of_parts(self) -> dict[str, Any]:
        return {"epochs": [part.current_epoch for part in parts_in(self.loader.dataset)]}
