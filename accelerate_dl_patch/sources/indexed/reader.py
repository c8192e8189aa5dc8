"""One pass over map-style data: the dealer's indices go to a fetcher, here or in the workers.

Indices run ahead of the batches by the workers' prefetch, so each batch takes along the cursor of its own indices.
"""

from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace

from torch.utils.data import DataLoader

from ...batches import fingerprint
from ...checkpoint.states import IndexedCursor, IndexedStart, Snapshots
from ...state import rng
from ..contract import Item, Opening, Reader
from ..workers import Task, Workers, pinner
from .dealer import Dealer, OneByOne, Samplers
from .fetcher import Fetcher

# Samples so far, their checksum, the fetchers' snapshots, and whose turn it is. A plain tuple is quickest to make.
_Cursor = tuple[int, int, Snapshots, int]


@dataclass
class Loading:
    """What outlasts a pass."""

    workers: Workers
    snapshots: Snapshots = ()  # of the fetchers, when they last reported


class IndexedReader(Reader):
    def __init__(
        self,
        loader: DataLoader,
        fetcher: Fetcher,
        loading: Loading,
        dealer: Dealer,
        start: IndexedStart,
        order_log: rng.RngLog,
    ) -> None:
        self._loader = loader
        self._fetcher = fetcher
        self._loading = loading
        self._dealer = dealer
        self._start = start
        self._order_log = order_log
        samplers = Samplers(loader)
        self._counts_rows = not isinstance(samplers.own, OneByOne)  # Else one index may stand for any number of rows.
        self.on_catching_up: Callable[[bool], None] | None = None
        if samplers.share().count > 1:
            self.shared_order = fingerprint(list(dealer.head))

    def open(self, opening: Opening, restored: Snapshots, turn: int, read_log: rng.RngLog) -> None:
        """`restored` is what the fetchers have to load first."""
        self._read_log = read_log
        blank = (None,) * max(self._loader.num_workers, 1)
        self._loading.snapshots = restored or self._start.workers or blank
        order = self._dealer.order
        self.cursor = (order.samples, order.checksum, self._loading.snapshots, turn)
        if self._loader.num_workers:
            self.items = self._from_workers(opening, restored or blank, turn)
        else:
            self.items = self._from_here(restored or blank)

    @property
    def start(self) -> IndexedStart:
        return self._start

    def _from_here(self, restored: Snapshots) -> Generator[Item, None, None]:
        fetcher = self._fetcher
        order = self._dealer.order
        pin = pinner(self._loader)
        fetcher.open(restored[0])
        # Only the first batch shows whether reading changes anything that the epoch's start has to hold.
        at_top = None if order.samples else (fetcher.snapshot(with_dataset=True), fetcher.snapshot(with_dataset=False))
        while (dealt := self._dealer.deal()) is not None:
            indices, keep = dealt
            batch = self._read_log.run(order.samples, fetcher.load, indices)
            snapshots = self._loading.snapshots = (fetcher.snapshot_if_needed(),)
            if at_top is not None:
                with_dataset, without = at_top
                self._start = replace(self._start, workers=(with_dataset if fetcher.moves else without,))
                at_top = None
            rows = len(indices) if self._counts_rows else None
            yield Item(pin(batch) if pin else batch, rows, keep, (order.samples, order.checksum, snapshots, 0))

    def _from_workers(self, opening: Opening, restored: Snapshots, turn: int) -> Generator[Item, None, None]:
        loading = self._loading
        order = self._dealer.order
        requested: deque[tuple[int | None, float | None, int, int]] = deque()

        def tasks() -> Generator[Task, None, None]:
            yield from (("open_in_worker", opening.epoch, opening.reach, snapshot) for snapshot in restored)
            yield from [None] * turn
            while (dealt := self._dealer.deal()) is not None:
                indices, keep = dealt
                requested.append((len(indices) if self._counts_rows else None, keep, order.samples, order.checksum))
                yield "load_and_report", indices

        worker = turn
        _, _, snapshots, _ = self.cursor  # A nested pass writes to `loading` too.
        for batch, note in filter(None, loading.workers.run(self._fetcher, tasks())):
            rows, keep, samples, checksum = requested.popleft()
            snapshots = loading.snapshots = (*snapshots[:worker], note.content, *snapshots[worker + 1 :])
            worker = (worker + 1) % self._loader.num_workers
            yield Item(batch, rows, keep, (samples, checksum, snapshots, worker))

    def complete(self, cursor: _Cursor) -> IndexedCursor:
        samples, checksum, snapshots, turn = cursor
        return IndexedCursor(
            samples=samples,
            checksum=checksum,
            workers=snapshots,
            turn=turn,
            order_log=self._order_log.since(0),
            read_log=self._read_log.since(samples + 1),
            anchor=self._dealer.order.anchor_before(samples),
        )

    def caught_up(self, precisely: bool) -> None:
        if self.on_catching_up is not None:
            self.on_catching_up(precisely)

    def jump(self, batches: int) -> bool:
        self._dealer.jump(batches)
        _, _, snapshots, turn = self.cursor
        self.cursor = (self._dealer.order.samples, self._dealer.order.checksum, snapshots, turn)
        return True
