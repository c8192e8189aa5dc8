"""Reading one pass over map-style data: indices go to a fetcher, here or in the workers, which loads and collates.

Indices run ahead of the batches by the workers' prefetch, so each batch takes along the cursor of its own indices.
Most map-style datasets have no state, but reading may still move a generator or a counter. The fetcher reports such
changes with each batch, so that a resume can go on from them.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from itertools import chain
from numbers import Integral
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
from ..faults import add_note
from ..workers import Note, Task, Workers, pinner
from .deals import Deal, Deals
from .loading import describe, load_at_once, load_each
from .order import Dealer, OneByOne, Samplers

Spares = list[Any] | None  # indices to pad with if a whole batch is left out; None if the step can be left out too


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

    def open_in_worker(self, epoch: int, reach: epochs.Reach, snapshot: Snapshot | None, spares: Spares) -> None:
        epochs.set_dataset_epoch(self.dataset, epoch, reach)  # A persistent worker has its own copy.
        self.open(snapshot, spares)

    def open(self, snapshot: Snapshot | None, spares: Spares) -> None:
        self._spares = spares
        self.left_out: tuple[int, ...] = ()  # the places of the latest batch's bad samples
        self._in_worker = get_worker_info() is not None
        self._getitems: Any = getattr(self.dataset, "__getitems__", None)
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
        left_out: list[int] = []
        samples = self._samples(indices, left_out)
        self.left_out = tuple(left_out)
        if left_out and len(left_out) == len(indices):
            if self._spares is None:
                return None
            samples = self._padding(self._spares)
        try:
            return self._collate(samples[0] if self._is_single else samples)
        except Exception as error:
            add_note(error, f"The batch has the indices {describe(indices)}.")
            raise

    def _samples(self, indices: Any, left_out: list[int]) -> Any:
        dataset = self.dataset
        if self._is_single or (self._collects and not self._getitems):
            return load_each(dataset, indices, left_out)
        return load_at_once(self._getitems if self._collects else dataset.__getitem__, dataset, indices, left_out)

    def _padding(self, spares: list[Any]) -> Any:
        """One sample, for a rank whose whole batch is left out, and which has to take the step with the others."""
        are_numbers = isinstance(spares[0], Integral) and hasattr(self.dataset, "__len__")
        for index in chain(spares, range(len(self.dataset)) if are_numbers else ()):
            left_out: list[int] = []
            samples = self._samples([index], left_out)
            if not left_out:
                return samples
        raise RuntimeError(
            f"No sample of a batch can be read, nor any of the epoch's first, {describe(spares)}, so this rank has "
            "nothing to take its step with. Remove those samples from the dataset."
        )

    def load_and_report(self, indices: Any) -> tuple[Any, Note]:
        return self.load(indices), Note((self.snapshot_if_needed(), self.left_out))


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
        needs_padding: bool,
    ) -> None:
        """`needs_padding` if a whole batch may be left out, in a step that other ranks take."""
        self._loader = loader
        self._fetcher = fetcher
        self._fetching = fetching
        self._dealer = dealer
        self._deals = Deals(dealer)
        self._at_top: tuple[Snapshot, Snapshot] | None = None  # of the fetcher, with and without the dataset's state
        self._start = start
        self._order_log = order_log
        samplers = Samplers(loader)
        self._counts_rows = not isinstance(samplers.own, OneByOne)  # Else one index may stand for any number of rows.
        self._spares = dealer.first_indices() if needs_padding else None
        self.on_catching_up: Callable[[bool], None] | None = None
        self.facts = PassFacts(shared_order=fingerprint(list(dealer.head)) if samplers.share().count > 1 else None)

    def open(self, request: OpenRequest, restored: Snapshots, turn: int, read_log: rng.RngLog) -> None:
        """`restored` is what the fetchers have to load first."""
        self._read_log = read_log
        blank = (None,) * max(self._loader.num_workers, 1)
        self._fetching.snapshots = restored or self._start.workers or blank
        order = self._dealer.order
        self.cursor = (order.samples, order.checksum, self._fetching.snapshots, turn)
        self._request = request
        self._read_from(self.cursor, restored or blank)

    def _read_from(self, cursor: _IndexedMark, restored: Snapshots) -> None:
        _, _, snapshots, turn = cursor
        has_workers = self._loader.num_workers > 0
        self.items = self._from_workers(restored, turn, snapshots) if has_workers else self._from_here(restored)

    def reopen(self, cursor: _IndexedMark) -> bool:
        """The sampler is left where it is. Only the loading is done again."""
        if self._deals.has_failed:
            return False
        _, _, snapshots, _ = cursor
        self._read_log.take_back_failure()
        self._read_from(cursor, (self._at_top[0],) if self._at_top else snapshots)
        return True

    def _from_here(self, restored: Snapshots) -> Generator[Item, None, None]:
        fetcher = self._fetcher
        pin = pinner(self._loader)
        fetcher.open(restored[0], self._spares)
        if not self._dealer.order.samples:
            self._at_top = (fetcher.snapshot(with_dataset=True), fetcher.snapshot(with_dataset=False))
        for deal in self._deals:
            batch = self._read_log.run(deal.samples, fetcher.load, deal.indices)
            self._deals.pending.popleft()
            snapshots = self._fetching.snapshots = (fetcher.snapshot_if_needed(),)
            if self._at_top is not None:  # Only now does it show whether reading changes the dataset's state.
                with_dataset, without = self._at_top
                self._start = replace(self._start, workers=(with_dataset if fetcher.moves else without,))
                self._at_top = None
            if item := self._item(deal, pin(batch) if pin else batch, fetcher.left_out, snapshots, 0):
                yield item

    def _from_workers(self, restored: Snapshots, turn: int, snapshots: Snapshots) -> Generator[Item, None, None]:
        fetching = self._fetching
        request = self._request

        def tasks() -> Generator[Task, None, None]:
            yield from (("open_in_worker", request.epoch, request.reach, each, self._spares) for each in restored)
            yield from [None] * turn
            yield from (("load_and_report", deal.indices) for deal in self._deals)

        worker = turn
        for batch, note in filter(None, fetching.workers.run(self._fetcher, tasks())):
            deal = self._deals.pending.popleft()
            snapshot, left_out = note.content
            snapshots = fetching.snapshots = (*snapshots[:worker], snapshot, *snapshots[worker + 1 :])
            worker = (worker + 1) % self._loader.num_workers
            if item := self._item(deal, batch, left_out, snapshots, worker):
                yield item

    def _item(self, deal: Deal, batch: Any, left_out: tuple[int, ...], snapshots: Snapshots, turn: int) -> Item | None:
        """None if the whole step is left out."""
        rows = len(deal.indices) if self._counts_rows else None
        valid_fraction = deal.valid_fraction
        if left_out:
            kept, valid_fraction = deal.without(left_out)
            if not kept and self._spares is None:
                return None
            rows = rows and max(kept, 1)
        return Item(batch, rows, valid_fraction, (deal.samples, deal.checksum, snapshots, turn))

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
