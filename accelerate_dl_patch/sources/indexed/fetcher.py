"""Loading and collating the samples of a batch, in a worker or in the training process.

Most map-style datasets have no state, but reading may still move a generator or a counter. The fetcher reports such
changes with each batch, so that a resume can go on from them.
"""

from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from ...checkpoint.states import WorkerSnapshot
from ...checkpoint.stored import freeze, thaw
from ...state.declared import Declared
from ...state.effects import SideEffects, is_time_to_look
from ...state.snapshot import Snapshot
from .. import epochs
from ..workers import Note
from .dealer import OneByOne, Samplers


class DatasetState:
    """A dataset's own `state_dict`. It may be large, so it is taken for each batch only if reading changes it."""

    def __init__(self, dataset: Any) -> None:
        self.declared = Declared(dataset)
        self.moves_with_reading = False
        self._first: Snapshot | None = None

    def snapshot(self) -> Snapshot | None:
        state = self.declared.state()
        return None if state is None else Snapshot(state)

    def note_first(self) -> None:
        self._first = self._first or self.snapshot()

    def differs_from(self, before: Snapshot | None) -> bool:
        now = self.snapshot()
        return before is not None and now is not None and not now.equals(before)

    def if_changed(self) -> Snapshot | None:
        """Its state, unless a new run would have the same anyway."""
        return self.snapshot() if self.moves_with_reading or self.differs_from(self._first) else None

    def load(self, state: Any) -> None:
        self.note_first()
        if self.declared.works:
            self.declared.owner.load_state_dict(state)


class Fetcher:
    def __init__(self, loader: DataLoader, effects: SideEffects, dataset_state: DatasetState) -> None:
        self.dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._effects = effects
        self._state = dataset_state
        self._is_single = isinstance(Samplers(loader).own, OneByOne)
        self._collects = loader.batch_sampler is not None

    def open_in_worker(self, epoch: int, reach: epochs.Reach, snapshot: Snapshot | None) -> None:
        epochs.set_dataset_epoch(self.dataset, epoch, reach)  # A persistent worker has its own copy.
        self.open(snapshot)

    def open(self, snapshot: Snapshot | None) -> None:
        self._in_worker = get_worker_info() is not None
        self._getitems = getattr(self.dataset, "__getitems__", None)
        self._batches = 0
        self._effects.look_again()
        if snapshot is not None:
            self.restore(thaw(snapshot, WorkerSnapshot), at_load=False)
        self._effects.begin_reading()

    def restore(self, saved: WorkerSnapshot, at_load: bool = True) -> None:
        if saved.dataset is not None:
            self._state.load(saved.dataset)
            self._state.moves_with_reading = True
        self._effects.restore(saved, own_rng=get_worker_info() is not None, at_load=at_load)

    @property
    def moves(self) -> bool:
        return self._state.moves_with_reading

    def snapshot_if_needed(self) -> Snapshot | None:
        is_needed = self._in_worker or self.moves or self._effects.exist
        return self.snapshot(with_dataset=self.moves) if is_needed else None

    def snapshot(self, with_dataset: bool) -> Snapshot:
        effects = self._effects.capture(own_rng=self._in_worker)
        dataset = self._state.declared.state() if with_dataset else None
        return freeze(WorkerSnapshot(**vars(effects), dataset=dataset))

    def load(self, indices: Any) -> Any:
        self._batches += 1
        if not is_time_to_look(self._batches):
            return self._effects.read(self._load, indices)
        before = None if self._state.moves_with_reading else self._state.snapshot()
        batch = self._effects.read(self._load, indices)
        if before is not None and self._state.differs_from(before):
            self._state.moves_with_reading = True
        self._effects.look_again()
        return batch

    def _load(self, indices: Any) -> Any:
        dataset = self.dataset
        if self._is_single:
            return self._collate(dataset[indices[0]])
        if not self._collects:
            return self._collate(dataset[indices])
        return self._collate(self._getitems(indices) if self._getitems else [dataset[index] for index in indices])

    def load_and_report(self, indices: Any) -> tuple[Any, Note]:
        return self.load(indices), Note(self.snapshot_if_needed())
