"""How to bring a new loader of another library to where its earlier passes have left the present one.

Libraries count epochs in many places, and their states from after an epoch's end often mean something else. So where
the adapter cannot name the state from which the next pass starts, an earlier one is kept, with the reads that followed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ..messages import warn_once
from ..state import rng
from ..state.drift import Drift
from ..state.frozen import Frozen
from ..state.nearby import nearby
from .base import State, only_next
from .libraries import LoaderAdapter

Passes = tuple[tuple[int, int | None], ...]  # each one's epoch, and the batches that it has read; None for all
_MOST_PASSES = 8


@dataclass
class Pass:
    epoch: int
    anchor: Frozen | None = None  # a state in it
    reads: int = 0  # since that state, or since its top


class History:
    def __init__(self, adapter: LoaderAdapter) -> None:
        self._adapter, loader = adapter, adapter.loader
        self._between: Frozen | None = None
        self._passes: Passes = ()  # since that state
        self._unfinished: Pass | None = None
        self._begun = 0  # passes over this very object
        self._launch: rng.RngState | None = None  # from which persistent workers were seeded
        self._adopted_generator: bytes | None = None
        # Counters such as WebDataset's epoch, unless the adapter has taken charge of what outlasts an epoch.
        in_charge = adapter.has_state() or type(adapter).state_between_epochs is not LoaderAdapter.state_between_epochs
        self._drift = None if in_charge else Drift(loader, limit=0)
        # The torch loader that runs the workers, which a `WebLoader` has inside. A walk makes Python slower at the
        # attributes of what it has visited, so pipelines that need none are spared.
        parts = nearby(loader).values() if self._drift else ()
        self._inner: Any = next((part for part in parts if isinstance(part, DataLoader)), loader)

    @property
    def _generator(self) -> torch.Generator | None:
        return getattr(self._inner, "generator", None) if isinstance(self._inner, DataLoader) else None

    @property
    def is_blank(self) -> bool:
        return not self._begun and self._between is None

    @property
    def needs_state_at_top(self) -> bool:
        """Passes of one batch have no state before their last one, and would pile up."""
        return self._adapter.retraces and len(self._passes) >= _MOST_PASSES and self._adapter.has_state()

    def capture(self) -> State:
        between, passes = self._between, self._passes
        if self._unfinished is not None:
            between, passes = self._after(self._unfinished, ended=False)
        return {
            "between": between,
            "passes": passes,
            "launch": self._launch,
            "drift": self._drift and self._drift.capture(),
            "generator": self._generator and rng.generator_bytes(self._generator),
        }

    def _after(self, latest: Pass, ended: bool) -> tuple[Frozen | None, Passes]:
        adapter = self._adapter
        if (ended or adapter.counts_epochs) and (state := adapter.state_between_epochs()) is not None:
            return Frozen(state), ()
        if adapter.retraces and adapter.has_state():
            between, passes = (self._between, self._passes) if latest.anchor is None else (latest.anchor, ())
            return between, (*passes, (latest.epoch, None if ended else latest.reads))
        if self._drift and self._launch:
            # Workers' copies of a stream count the passes that they begin. For other data, one pass starts the workers.
            streams = isinstance(getattr(self._inner, "dataset", None), IterableDataset)
            return None, (*self._passes, (latest.epoch, 1)) if streams or not self._passes else self._passes
        return None if ended else self._between, ()

    def finish(self, ended: Pass) -> None:
        if ended is self._unfinished:  # A loop that has run on after a load has no more say.
            (self._between, self._passes), self._unfinished = self._after(ended, ended=True), None

    def begin(self, start: State, epoch: int) -> Pass:
        """A pass starts from what `capture` has returned. Its reader keeps the result up to date."""
        self._between, self._passes, self._unfinished = start["between"], start["passes"], Pass(epoch)
        self._begun += 1
        persistent = getattr(self._inner, "persistent_workers", False)
        self._launch = start["launch"] or (rng.capture() if persistent else None)
        return self._unfinished

    def adopt(self, captured: State) -> None:
        """Take over an earlier run's history. The loader follows in `retrace`."""
        self._between, self._passes, self._launch = captured["between"], captured["passes"], captured["launch"]
        self._unfinished, self._adopted_generator = None, captured["generator"]
        self._restore_attributes(captured)

    def retrace(
        self, start: State, anchor: Frozen | None, epoch: int, set_epoch: Callable[[int], None]
    ) -> rng.RngState | None:
        """Make the next pass begin at `start`, or go on at its `anchor`. Returns what has to seed its workers."""
        state, passes = (start["between"], start["passes"]) if anchor is None else (anchor, ())
        self._restore_attributes(start)
        if self._drift and start["launch"] and isinstance(self._inner, DataLoader):
            self._inner._iterator = None  # New workers start from the attributes.
        elif state is None and not self._drift:
            if self._begun > len(passes):
                warn_once(
                    "This loader has been iterated, and has no state from before its first batch to go back to, so "
                    "the epoch may get another order. Load the checkpoint before the first iteration."
                )
            passes = passes[self._begun :]
        # The saved run had done all this, so it must cost no draw.
        with rng.Rerun(start["launch"] or rng.capture()).active():
            if state is not None:
                self._adapter.restore(state.thaw())
            for earlier, reads in passes:
                set_epoch(earlier)
                for _ in islice(only_next(self._adapter.iterate()), reads):
                    pass
        if passes:
            self._restore_attributes(start)
            set_epoch(epoch)
        return None if passes else start["launch"]

    def caught_up(self) -> None:
        """A seek has drawn from the loader's generator in another way than the saved run had."""
        self._restore_generator(self._adopted_generator)

    def _restore_attributes(self, captured: State) -> None:
        if self._drift:
            self._drift.restore(captured["drift"])
        self._restore_generator(captured["generator"])

    def _restore_generator(self, state: bytes | None) -> None:
        if state and self._generator:
            rng.set_generator(self._generator, state)
