"""How to bring a new loader of another library to where its earlier passes have left the present one.

Libraries count epochs in many places, and their states from after an epoch's end often mean something else. So where
the adapter cannot name the state from which the next pass starts, an earlier one is kept, with the reads that followed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ...checkpoint.states import AdaptedHistory
from ...messages import warn_once
from ...notices import workers_outliving_notices
from ...state import rng
from ...state.attributes import ChangedAttributes
from ...state.snapshot import Snapshot
from ...state.walk import parts_of
from ..iterators import only_next
from ..workers import drop_persistent_workers
from .adapter import LoaderAdapter

Passes = tuple[tuple[int, int | None], ...]  # each one's epoch, and the batches that it has read; None for all
_MOST_PASSES = 8


@dataclass
class PassRecord:
    epoch: int
    snapshot: Snapshot | None = None  # a state in it
    reads: int = 0  # since that state, or since its top


class History:
    def __init__(self, adapter: LoaderAdapter) -> None:
        self._adapter = adapter
        loader = adapter.loader
        self._between: Snapshot | None = None
        self._passes: Passes = ()  # since that state
        self._unfinished: PassRecord | None = None
        self._begun = 0  # passes over this very object
        self._launch: rng.RngState | None = None  # from which persistent workers were seeded
        self._adopted_generator: bytes | None = None
        # Counters such as WebDataset's epoch, unless the adapter has taken charge of what outlasts an epoch.
        in_charge = adapter.has_state() or type(adapter).state_between_epochs is not LoaderAdapter.state_between_epochs
        restores_attributes = adapter.may_replay or not in_charge
        self._attributes = ChangedAttributes(loader) if restores_attributes else None
        # The torch loader that runs the workers, which a `WebLoader` has inside. A walk makes Python slower at the
        # attributes of what it has visited, so pipelines that need none are spared.
        parts = parts_of(loader).values() if self._attributes else ()
        self._inner: Any = next((part for part in parts if isinstance(part, DataLoader)), loader)

    @property
    def _generator(self) -> torch.Generator | None:
        if not isinstance(self._inner, DataLoader):
            return None
        return getattr(self._inner, "generator", None)

    @property
    def is_blank(self) -> bool:
        return not self._begun and self._between is None

    @property
    def needs_state_at_top(self) -> bool:
        """Passes of one batch have no state before their last one, and would pile up."""
        return self._adapter.retraces and len(self._passes) >= _MOST_PASSES and self._adapter.has_state()

    def read(self, function: Callable[..., Any], *args: Any) -> Any:
        """For each call in which the loader may change its attributes."""
        return self._attributes.read(function, *args) if self._attributes else function(*args)

    def iterate(self) -> Iterator[Any]:
        """Begin a pass over the loader. A library starts its workers either now or at the first batch."""
        with workers_outliving_notices(self._inner):
            batches = only_next(self._adapter.iterate())

        def first() -> Iterator[Any]:
            with workers_outliving_notices(self._inner):
                taken = list(islice(batches, 1))
            while taken:
                yield taken.pop()

        return chain(first(), batches)

    @contextmanager
    def keeping_generator(self) -> Iterator[None]:
        """For a seek in the middle of a run, which may draw from the loader's generator."""
        state = rng.generator_bytes(self._generator) if self._generator else None
        try:
            yield
        finally:
            self._restore_generator(state)

    def capture(self) -> AdaptedHistory:
        between = self._between
        passes = self._passes
        if self._unfinished is not None:
            between, passes = self._after(self._unfinished, ended=False)
        return AdaptedHistory(
            between=between,
            passes=passes,
            launch=self._launch,
            attributes=self._attributes.capture() if self._attributes else None,
            generator=rng.generator_bytes(self._generator) if self._generator else None,
        )

    def _after(self, latest: PassRecord, ended: bool) -> tuple[Snapshot | None, Passes]:
        """A state, and the passes to read from it, that together lead to the start of the pass after `latest`."""
        adapter = self._adapter
        if ended or adapter.counts_epochs:
            state = adapter.state_between_epochs()
            if state is not None:
                return Snapshot(state), ()
        replays_instead = adapter.may_replay and latest.snapshot is None
        if adapter.retraces and adapter.has_state() and not replays_instead:
            reading = (latest.epoch, None if ended else latest.reads)
            if latest.snapshot is None:
                return self._between, (*self._passes, reading)
            return latest.snapshot, (reading,)
        if self._attributes and self._launch:
            # Workers' copies of a stream count the passes that they begin. For other data, one pass starts the workers.
            streams = isinstance(getattr(self._inner, "dataset", None), IterableDataset)
            if streams or not self._passes:
                return self._between, (*self._passes, (latest.epoch, 1))
            return self._between, self._passes
        if ended:
            return None, ()
        return self._between, ()

    def finish(self, ended: PassRecord) -> None:
        if ended is self._unfinished:  # A loop that has run on after a load has no more say.
            self._between, self._passes = self._after(ended, ended=True)
            self._unfinished = None

    def begin(self, start: AdaptedHistory, epoch: int) -> PassRecord:
        """A pass starts from what `capture` has returned. Its reader keeps the result up to date."""
        self._between = start.between
        self._passes = start.passes
        self._unfinished = PassRecord(epoch)
        if self._attributes:
            self._attributes.begin_reading()
        self._begun += 1
        self._launch = start.launch
        if not self._launch and getattr(self._inner, "persistent_workers", False):
            self._launch = rng.capture()
        return self._unfinished

    def adopt(self, captured: AdaptedHistory) -> None:
        """Take over an earlier run's history. The loader follows in `replay`."""
        self._between = captured.between
        self._passes = captured.passes
        self._launch = captured.launch
        self._unfinished = None
        self._adopted_generator = captured.generator
        if self._attributes:
            self._attributes.forget_the_script()
        self._restore_attributes(captured, for_its_epoch=False)

    def replay(
        self, start: AdaptedHistory, snapshot: Snapshot | None, epoch: int, set_epoch: Callable[[int], None]
    ) -> rng.RngState | None:
        """Make the next pass begin at `start`, or go on at its `snapshot`. Returns what has to seed its workers."""
        state = snapshot or start.between
        passes = () if snapshot else start.passes
        self._restore_attributes(start)
        if self._attributes and start.launch and isinstance(self._inner, DataLoader):
            drop_persistent_workers(self._inner)  # New workers start from the attributes.
            self._adapter.stop_workers()
        elif state is None and not self._attributes:
            if self._begun > len(passes):
                warn_once(
                    "This loader has been iterated, and has no state from before its first batch to go back to, so "
                    "the epoch may get another order. Load the checkpoint before the first iteration."
                )
            passes = passes[self._begun :]
        # The saved run had done all this, so it must cost no draw.
        with rng.Timeline(start.launch or rng.capture()).active():
            if state is not None:
                self.read(self._adapter.restore, state.thaw())
            for earlier, reads in passes:
                self.read(self._read_pass, earlier, reads, set_epoch)
        if passes:
            self._restore_attributes(start)
            self.read(set_epoch, epoch)
        state_seeds_workers = state is not None and self._adapter.may_replay
        return None if passes or state_seeds_workers else start.launch

    def _read_pass(self, epoch: int, reads: int | None, set_epoch: Callable[[int], None]) -> None:
        set_epoch(epoch)
        for _ in islice(self.iterate(), reads):
            pass

    def caught_up(self) -> None:
        """A seek has drawn from the loader's generator in another way than the saved run had."""
        self._restore_generator(self._adopted_generator)

    def _restore_attributes(self, captured: AdaptedHistory, for_its_epoch: bool = True) -> None:
        if self._attributes and captured.attributes:
            self._attributes.restore(captured.attributes, for_its_epoch=for_its_epoch)
        self._restore_generator(captured.generator)

    def _restore_generator(self, state: bytes | None) -> None:
        if state and self._generator:
            rng.set_generator(self._generator, state)
