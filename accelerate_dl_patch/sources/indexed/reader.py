"""Reading one pass over map-style data: indices go to a fetcher, here or in the workers, which loads and collates.

Indices run ahead of the batches by the workers' prefetch, so each batch takes along the cursor of its own indices.
Most map-style datasets have no state, but reading may still move a generator or a counter. The fetcher reports such
changes with each batch, so that a resume can go on from them.
"""

from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from ...batches import fingerprint
from ...checkpoint.states import IndexedCursor, IndexedStart, Snapshots, WorkerSnapshot
from ...checkpoint.stored import freeze, thaw
from ...state import rng
from ...state.declared import Declared
from ...state.effects import SideEffects, is_time_to_look
from ...state.snapshot import Snapshot
from .. import epochs
from ..contract import Item, JumpingReader, OpenRequest, PassFacts
from ..workers import Note, Task, Workers, pinner
from .order import Dealer, OneByOne, Samplers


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


# Samples so far, their checksum, the fetchers' snapshots, and whose turn it is. A plain tuple is quickest to make.
_IndexedMark = tuple[int, int, Snapshots, int]


@dataclass
class FetchState:
    """What outlasts a pass."""

    workers: Workers
    snapshots: Snapshots = ()  # of the fetchers, when they last reported


class IndexedReader(JumpingReader):
    def __init__(
        self,
        loader: DataLoader,
        fetcher: Fetcher,
        fetching: FetchState,
        dealer: Dealer,
        start: IndexedStart,
        order_log: rng.RngLog,
    ) -> None:
        self._loader = loader
        self._fetcher = fetcher
        self._fetching = fetching
        self._dealer = dealer
        self._start = start
        self._order_log = order_log
        samplers = Samplers(loader)
        self._counts_rows = not isinstance(samplers.own, OneByOne)  # Else one index may stand for any number of rows.
        self.on_catching_up: Callable[[bool], None] | None = None
        self.facts = PassFacts(shared_order=fingerprint(list(dealer.head)) if samplers.share().count > 1 else None)

    def open(self, request: OpenRequest, restored: Snapshots, turn: int, read_log: rng.RngLog) -> None:
        """`restored` is what the fetchers have to load first."""
        self._read_log = read_log
        blank = (None,) * max(self._loader.num_workers, 1)
        self._fetching.snapshots = restored or self._start.workers or blank
        order = self._dealer.order
        self.cursor = (order.samples, order.checksum, self._fetching.snapshots, turn)
        if self._loader.num_workers:
            self.items = self._from_workers(request, restored or blank, turn)
        else:
            self.items = self._from_here(restored or blank)

    def _from_here(self, restored: Snapshots) -> Generator[Item, None, None]:
        fetcher = self._fetcher
        order = self._dealer.order
        pin = pinner(self._loader)
        fetcher.open(restored[0])
        # Only the first batch shows whether reading changes anything that the epoch's start has to hold.
        at_top = None if order.samples else (fetcher.snapshot(with_dataset=True), fetcher.snapshot(with_dataset=False))
        while (dealt := self._dealer.deal()) is not None:
            indices, valid_fraction = dealt
            batch = self._read_log.run(order.samples, fetcher.load, indices)
            snapshots = self._fetching.snapshots = (fetcher.snapshot_if_needed(),)
            if at_top is not None:
                with_dataset, without = at_top
                self._start = replace(self._start, workers=(with_dataset if fetcher.moves else without,))
                at_top = None
            rows = len(indices) if self._counts_rows else None
            yield Item(
                pin(batch) if pin else batch, rows, valid_fraction, (order.samples, order.checksum, snapshots, 0)
            )

    def _from_workers(self, request: OpenRequest, restored: Snapshots, turn: int) -> Generator[Item, None, None]:
        fetching = self._fetching
        order = self._dealer.order
        requested: deque[tuple[int | None, float | None, int, int]] = deque()

        def tasks() -> Generator[Task, None, None]:
            yield from (("open_in_worker", request.epoch, request.reach, snapshot) for snapshot in restored)
            yield from [None] * turn
            while (dealt := self._dealer.deal()) is not None:
                indices, valid_fraction = dealt
                requested.append(
                    (len(indices) if self._counts_rows else None, valid_fraction, order.samples, order.checksum)
                )
                yield "load_and_report", indices

        worker = turn
        _, _, snapshots, _ = self.cursor  # A nested pass writes to `fetching` too.
        for batch, note in filter(None, fetching.workers.run(self._fetcher, tasks())):
            rows, valid_fraction, samples, checksum = requested.popleft()
            snapshots = fetching.snapshots = (*snapshots[:worker], note.content, *snapshots[worker + 1 :])
            worker = (worker + 1) % self._loader.num_workers
            yield Item(batch, rows, valid_fraction, (samples, checksum, snapshots, worker))

    def complete(self, cursor: _IndexedMark) -> tuple[IndexedStart, IndexedCursor]:
        samples, checksum, snapshots, turn = cursor
        return self._start, IndexedCursor(
            samples=samples,
            checksum=checksum,
            workers=snapshots,
            turn=turn,
            order_log=self._order_log.since(0),
            read_log=self._read_log.since(samples + 1),
            snapshot=self._dealer.order.snapshot_before(samples),
        )

    def caught_up(self, precisely: bool) -> None:
        if self.on_catching_up is not None:
            self.on_catching_up(precisely)

    def jump(self, batches: int) -> None:
        self._dealer.jump(batches)
        _, _, snapshots, turn = self.cursor
        self.cursor = (self._dealer.order.samples, self._dealer.order.checksum, snapshots, turn)
