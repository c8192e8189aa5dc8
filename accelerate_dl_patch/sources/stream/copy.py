"""One copy of a stream, sample by sample: getting to a place in it, and remembering the way there.

A place is the latest snapshot of the stream's `state_dict`, and the number of samples since (see `../replay.py`).
"""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any

from torch.utils.data import get_worker_info

from ...checkpoint.states import Ending, WorkerSnapshot, WorkerState
from ...checkpoint.stored import as_plain, freeze, thaw
from ...state import rng
from ...state.attributes import ChangedAttributes
from ...state.changes import Attributes
from ...state.declared import Declared
from ...state.effects import Effects, SideEffects
from ...state.snapshot import Snapshot
from ...state.walk import Slot
from .. import epochs
from ..iterators import only_next
from .kind import PipeSetup, StreamKind

_MOST_PASSES = 1000  # that an `Ending` lists


class StreamCopy:
    def __init__(self, dataset: Any, kind: StreamKind, attributes: ChangedAttributes) -> None:
        self.dataset = dataset
        self.attributes = attributes
        self.effects: SideEffects | None = None  # of the collator, which are saved along with the stream
        self.own_rng = False
        self.reach = epochs.Reach.AS_STOCK
        self.state = WorkerState()
        self.ended = False
        self.rewound: dict[Slot, int] | None = None  # from `ChangedAttributes.rewind`
        self._kind = kind
        self._traits = kind.traits(dataset)
        self._declared = Declared(dataset)
        self._declared_iterator = Declared(None)
        self._samples: Iterator[Any] = iter(())
        self._reading: AbstractContextManager[None] = nullcontext()
        self._epoch = 0
        self._trusted = True
        self._start: Snapshot | None = None  # of the latest pass
        self._at_top: Snapshot | None = None  # the dataset's own state then

    def open(self, epoch: int, setup: PipeSetup | None, target: WorkerState, restore: bool) -> None:
        """Begin a pass at the snapshot before `target`. With `restore`, it first takes on `target.start`."""
        if get_worker_info() is not None:
            self.attributes.begin_in_worker()
        start = target.start
        if start is None:
            start = self.carry_over()
        elif restore:
            inherited = thaw(start, WorkerSnapshot)
            self._inherit(inherited, walk_to_end=target.snapshot is None)
            if inherited.is_taken_over:
                start = freeze(replace(thaw(self.carry_over(), WorkerSnapshot), ending=inherited.ending))
        if target.snapshot is None and self._traits.goes_on_from_its_end and not self.own_rng:
            self._at_top = self._snapshot_at_top()
        self._start = start
        self.attributes.begin_reading()
        self._begin(epoch, setup, target._replace(start=start))

    def _snapshot_at_top(self) -> Snapshot | None:
        """A state may not be ready before the first sample, so this one serves only a retry of the first batch."""
        state = Declared(self.dataset).state()
        return None if state is None else Snapshot(state)

    def before_retry(self, target: WorkerState) -> WorkerState:
        """Undo what a failed read has done to a copy that, unlike a worker's, is not made anew."""
        self._samples = iter(())  # Its `finally` has to run before a state is loaded.
        if target.snapshot is None and self._at_top is not None:
            self._kind.load_state(self.dataset, self._at_top.thaw())
        return target._replace(start=target.start or self._start)

    def _begin(self, epoch: int, setup: PipeSetup | None, target: WorkerState) -> None:
        epochs.set_dataset_epoch(self.dataset, epoch, self.reach)
        self._trusted = self._kind.begin_pass(self.dataset, setup)
        snapshot = thaw(target.snapshot, WorkerSnapshot) if target.snapshot else WorkerSnapshot()
        if snapshot.dataset is not None:
            self._kind.load_state(self.dataset, snapshot.dataset)
        self._reading = self._kind.reading(self.dataset) if self._trusted else nullcontext()
        with self._reading:
            iterator = iter(self.dataset)
        if snapshot.iterator is not None:
            iterator.load_state_dict(snapshot.iterator)
        self._restore_effects(snapshot)
        self._samples = only_next(iterator)
        self._declared_iterator = Declared(None if iterator is self.dataset else iterator)
        self._epoch = epoch
        self.ended = False
        self.state = target._replace(samples=target.snapshot_at)

    def take(self, count: int) -> list[Any]:
        with self._reading:
            samples: list[Any] = self.attributes.read(list, islice(self._samples, count))
        self.ended = len(samples) < count
        self.state = WorkerState(self.state.samples + len(samples), *self.state[1:])
        return samples

    def take_snapshot(self) -> None:
        """Here, if the stream has a state."""
        # A state may be lazy before the first sample, and may mean anything after the last.
        is_past_the_end = self.ended and not self._traits.follows_edits
        if not self._trusted or is_past_the_end or self.state.samples == self.state.snapshot_at:
            return
        snapshot = self._own_snapshot() if self._traits.follows_edits else self._declared_snapshot()
        if snapshot is not None:
            state = self.state
            self.state = WorkerState(state.samples, state.samples, snapshot, state.head, state.start)

    def _declared_snapshot(self) -> Snapshot | None:
        own = self._declared.state()
        iterators = self._declared_iterator.state()
        if own is None and iterators is None:
            return None
        return freeze(WorkerSnapshot(**vars(self._capture_effects()), dataset=own, iterator=iterators))

    def _own_snapshot(self) -> Snapshot:
        """There is one for every batch, and most are never used."""
        state = self._kind.state_to_keep(self.dataset)
        effects = self._capture_effects()

        def record() -> Any:
            return as_plain(WorkerSnapshot(**vars(effects), dataset=state))

        return Snapshot.deferred(record) if effects.collator is None else Snapshot(record())

    @property
    def problem(self) -> str | None:
        return self._declared.problem or self._declared_iterator.problem

    # From one pass to the next

    def carry_over(self) -> Snapshot:
        """What this copy passes on to its next pass."""
        has_failed = self._declared.problem is not None or self.attributes.were_restored  # in this run or the saved one
        keeps_own = self._traits.keeps_own_state and not has_failed
        ending = None
        # A state from after the end may mean "finished" or "start over". Reading up to the end again is safe.
        if keeps_own and self.state.snapshot is not None and self._traits.goes_on_from_its_end:
            ending = Ending(self._epoch, self.state._replace(head=None, start=None), self.ended, self._earlier_passes())
        attributes = None if keeps_own else self.attributes.capture()
        return freeze(WorkerSnapshot(**vars(self._capture_effects()), attributes=attributes, ending=ending))

    def _earlier_passes(self) -> tuple[tuple[int, int | None], ...] | None:
        start = self.state.start
        before = thaw(start, WorkerSnapshot).ending if start is not None and start.is_whole else None
        if before is None:
            return ()
        if before.earlier is None or len(before.earlier) >= _MOST_PASSES:
            return None
        return (*before.earlier, (before.epoch, None if before.ran_out else before.state.samples))

    def take_over(self, inherited: WorkerSnapshot, registered: bool) -> Snapshot:
        """At a load: restore what needs no reading, so that what the script sets next is kept. Returns the rest."""
        if inherited.attributes is not None and not registered:
            self.attributes.restore(inherited.attributes)
        if self.effects is not None:
            self.effects.restore(inherited, self.own_rng, at_load=True)
        return freeze(WorkerSnapshot(ending=None if registered else inherited.ending))

    def _inherit(self, inherited: WorkerSnapshot, walk_to_end: bool) -> None:
        if inherited.attributes is not None:
            self.rewound = self.attributes.rewind(inherited.attributes)
        elif self.attributes.were_restored and not inherited.is_taken_over:
            # The first pass began before the stream's `state_dict` was seen to fail, and so recorded no attributes.
            self.rewound = self.attributes.rewind(Attributes())
        effects: Effects = inherited
        if inherited.ending is not None and walk_to_end:
            if inherited.is_taken_over:  # The ending's snapshot is about to set the collator back.
                effects = self._capture_effects()
            epoch, state, ran_out, earlier = inherited.ending
            self.attributes.begin_reading()
            with rng.Timeline(rng.capture()).active():
                if state.snapshot is None:  # A copy without samples has to get there from the first pass.
                    whole_epochs = [(each, None) for each in range(epoch) if ran_out]
                    for each, samples in whole_epochs if earlier is None else earlier:
                        self._begin(each, None, WorkerState())
                        self._pass_over(samples)
                self._begin(epoch, None, state)
                # It may have grown since, and has to get to its end all the same.
                self._pass_over(None if ran_out else state.samples - state.snapshot_at)
        self._restore_effects(effects)

    def _pass_over(self, samples: int | None) -> None:
        with self._reading:
            deque(islice(self._samples, samples), maxlen=0)

    def _capture_effects(self) -> Effects:
        return Effects() if self.effects is None else self.effects.capture(self.own_rng)

    def _restore_effects(self, saved: Effects) -> None:
        if self.effects is not None:
            self.effects.restore(saved, self.own_rng)
