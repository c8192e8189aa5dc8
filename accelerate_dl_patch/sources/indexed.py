"""Map-style datasets: the position is a count of samples, and seeking loads none of them."""

from collections import deque
from collections.abc import Generator, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import DataLoader

from ..errors import CheckpointError
from ..state import rng
from ..state.declared import declares_state
from ..state.drift import Drift, Values
from ..state.effects import SideEffects, counters_of
from ..state.frozen import Frozen
from . import epochs
from .base import TAPE_MEMORY, Cursor, Item, Source, State
from .dealer import Dealer, OneByOne, Samplers
from .workers import Note, Task, Workers, pinner


class _Reader:
    """Loads and collates, in a worker or in the training process."""

    def __init__(self, loader: DataLoader, counters: Drift) -> None:
        self.dataset: Any = loader.dataset
        self._collate, self._counters = loader.collate_fn, counters
        self._single = isinstance(Samplers(loader).own, OneByOne)
        self._collects = loader.batch_sampler is not None

    def open(self, epoch: int | None, snapshot: Frozen | None) -> None:
        if epoch is not None:
            epochs.set_dataset_epoch(self.dataset, epoch, asked=False)  # A persistent worker has its own copy.
        self._declares = declares_state(self.dataset)
        self._getitems = getattr(self.dataset, "__getitems__", None)
        self._effects = SideEffects((self._collate, None if self._declares else self.dataset), self._counters)
        self.has_state = self._declares or self._effects.exist
        if snapshot is not None:
            state = snapshot.thaw()
            if self._declares:
                self.dataset.load_state_dict(state["dataset"])
            self._effects.restore(state)

    def snapshot(self) -> Frozen | None:
        if not self.has_state:
            return None
        return Frozen({"dataset": self.dataset.state_dict() if self._declares else None, **self._effects.capture()})

    def load(self, indices: Any) -> Any:
        dataset = self.dataset
        if self._single or not self._collects:
            return self._collate(dataset[indices[0] if self._single else indices])
        return self._collate(self._getitems(indices) if self._getitems else [dataset[index] for index in indices])

    def load_and_report(self, indices: Any) -> tuple[Any, Note]:
        return self.load(indices), Note(self.snapshot())


class IndexedSource(Source):
    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader
        self.workers = Workers(loader)
        self.drift = Drift((Samplers(loader).own, SimpleNamespace(generator=loader.generator)), skip=loader.dataset)
        self.counters = counters_of(loader.collate_fn)
        self.saved_values: Values = {}  # of the samplers, just before they were wound back to the start of the epoch
        self.snapshots: tuple[Frozen | None, ...] = ()  # of the readers, when they last reported
        self._inherited = False
        samplers = Samplers(loader)
        shards = [sampler for sampler in epochs.samplers_of(loader) if isinstance(sampler, BatchSamplerShard)]
        self.knows_padding = all(shard is samplers.shard for shard in shards)

    def layout(self) -> State:
        samplers, dataset = Samplers(self.loader), self.loader.dataset
        share = samplers.share()
        return {
            "kind": "indexed",
            "batch_size": share.size or None,
            "workers": self.loader.num_workers,
            "length": len(dataset) if hasattr(dataset, "__len__") else None,
            "elastic": self.knows_padding,
            "shares": share.count,
        }

    def _begin(self, draws_seed: bool, has_workers: bool) -> tuple[Samplers, Iterator[Any] | None]:
        """The calls and draws of torch's `iter(loader)`, in its order."""
        samplers = Samplers(self.loader)
        begun = samplers.begin()
        if draws_seed:
            self.workers.draw_seed()
            if has_workers:
                begun = samplers.begin()
        return samplers, begun

    def idle(self, epoch: int) -> None:
        loader = self.loader
        samplers, begun = self._begin(not self.workers.carry_on, loader.num_workers > 0)
        if loader.num_workers:  # torch would prefetch, and samplers draw on their first index.
            Dealer(samplers, begun, rng.Tape(0)).jump(loader.num_workers * (loader.prefetch_factor or 0))

    def open(self, epoch: int, read_ahead: int, start: State | None, place: State | None, seek: bool) -> Cursor:
        loader, again = self.loader, start is not None
        exact, resumed = place is None or place["exact"], again or self._inherited
        unused: list[tuple[Any, str, Any]] = []
        if start is None:
            start = {
                "samplers": self.drift.capture(),
                "draws_seed": not self.workers.carry_on,
                "has_workers": loader.num_workers > 0,
                "readers": self._lasting_snapshots(),
            }
        else:
            # Accelerate gives a sampler a generator only when there are several ranks.
            self.saved_values, unused = self.drift.rewind(start["samplers"])
        samplers, begun = self._begin(start["draws_seed"], start["has_workers"])
        if not exact:
            assert place is not None
            fresh = torch.Generator().manual_seed(hash((place["samples"], epoch, samplers.share().index)) % 2**32)
            start = {**start, "seeding": rng.generator_bytes(fresh), "readers": ()}
        if again:
            self.workers.reset(start["seeding"])
        start = {**start, "seeding": self.workers.seeding}
        self._inherited = False

        prefetch = loader.num_workers * (loader.prefetch_factor or 0)
        tape = rng.Tape(TAPE_MEMORY + read_ahead + prefetch, place["order_tape"] if place else ())
        dealer = Dealer(samplers, begun, tape)
        for owner, name, generator in unused:
            vars(owner)[name] = vars(owner)[name] or generator
        snapshots, turn = start["readers"] if resumed else (), 0
        if place and seek:
            dealer.order.skip(place["samples"])
            if exact:
                snapshots, turn = place["readers"], place["turn"]
            elif (dealer.order.samples, dealer.order.checksum) != (place["samples"], place["checksum"]):
                raise CheckpointError(
                    "The sampler's order depends on the batch size or on the ranks, so the rest of this epoch cannot "
                    "be found under another layout. Resume with the checkpoint's layout until the epoch ends."
                )
        reads = rng.Tape(read_ahead, place["read_tape"] if place and exact else ())
        return _IndexedCursor(self, epoch, start, dealer, tape, reads, snapshots, turn)

    def _lasting_snapshots(self) -> tuple[Frozen | None, ...]:
        return self.snapshots if self.loader.persistent_workers or not self.loader.num_workers else ()

    def carry(self) -> State:
        seeding = self.workers.seeding if self.workers.carry_on else None
        return {"samplers": self.drift.capture(), "seeding": seeding, "readers": self._lasting_snapshots()}

    def inherit(self, carry: State, exact: bool) -> None:
        self.drift.restore(carry["samplers"])
        self.workers.reset(carry["seeding"] if exact else None)
        self.snapshots, self._inherited = carry["readers"] if exact else (), self.loader.num_workers > 0
        if self.snapshots and not self._inherited:  # now, so that what the script sets next is not overwritten
            _Reader(self.loader, self.counters).open(None, self.snapshots[0])


class _IndexedCursor(Cursor):
    """Its marks are (samples, checksum, the readers' snapshots, whose turn it is)."""

    def __init__(
        self,
        source: IndexedSource,
        epoch: int,
        start: State,
        dealer: Dealer,
        order_tape: rng.Tape,
        read_tape: rng.Tape,
        restored: tuple[Frozen | None, ...],
        turn: int,
    ) -> None:
        self.start, self._source, self._dealer = start, source, dealer
        self._order_tape, self._read_tape = order_tape, read_tape
        self._reader, self._pin = _Reader(source.loader, source.counters), pinner(source.loader)
        self._workers = source.loader.num_workers
        blank = (None,) * max(self._workers, 1)
        source.snapshots = restored or start["readers"] or blank
        self.mark = (dealer.order.samples, dealer.order.checksum, source.snapshots, turn)
        self._unit = isinstance(Samplers(source.loader).own, OneByOne)
        self.items = (self._from_workers if self._workers else self._from_here)(epoch, restored or blank, turn)

    def _from_here(self, epoch: int, restored: tuple[Frozen | None, ...], turn: int) -> Generator[Item, None, None]:
        reader, order, deal, run = self._reader, self._dealer.order, self._dealer.deal, self._read_tape.run
        reader.open(None, restored[0])
        snapshots = self._source.snapshots
        if reader.has_state:
            self.start["readers"] = self.start["readers"] or (reader.snapshot(),)
        while (dealt := deal()) is not None:
            indices, keep = dealt
            batch = run(order.samples, reader.load, indices)
            if reader.has_state:
                snapshots = self._source.snapshots = (reader.snapshot(),)
            mark = (order.samples, order.checksum, snapshots, 0)
            yield self._item(self._pin(batch) if self._pin else batch, len(indices), keep, mark)

    def _item(self, batch: Any, rows: int, keep: float | None, mark: Any) -> Item:
        # Without batching, one index may stand for any number of rows.
        return Item(batch, None if self._unit else rows, keep, mark)

    def _from_workers(self, epoch: int, restored: tuple[Frozen | None, ...], turn: int) -> Generator[Item, None, None]:
        source, order = self._source, self._dealer.order
        underway: deque[tuple[int, float | None, int, int]] = deque()

        def tasks() -> Generator[Task, None, None]:
            yield from (("open", epoch, snapshot) for snapshot in restored)
            yield from [None] * turn
            while (dealt := self._dealer.deal()) is not None:
                underway.append((len(dealt[0]), dealt[1], order.samples, order.checksum))
                yield "load_and_report", dealt[0]

        worker = turn
        for batch, note in filter(None, source.workers.run(self._reader, tasks())):
            rows, keep, samples, checksum = underway.popleft()
            source.snapshots = (*source.snapshots[:worker], *note.values, *source.snapshots[worker + 1 :])
            worker = (worker + 1) % self._workers
            yield self._item(batch, rows, keep, (samples, checksum, source.snapshots, worker))

    def place(self, mark: Any) -> State:
        samples, checksum, snapshots, turn = mark
        return {
            "samples": samples,
            "checksum": checksum,
            "readers": snapshots,
            "turn": turn,
            "order_tape": self._order_tape.since(0),
            "read_tape": self._read_tape.since(samples + 1),
        }

    def caught_up(self) -> None:
        self._source.drift.redo_outside_changes(self.start["samplers"]["values"], self._source.saved_values)

    def jump(self, batches: int) -> bool:
        self._dealer.jump(batches)
        self.mark = (self._dealer.order.samples, self._dealer.order.checksum, *self.mark[2:])
        return True
