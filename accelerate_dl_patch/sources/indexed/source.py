"""Map-style datasets: the position is a count of samples, and seeking loads none of them.

To resume, the samplers are wound back to how the epoch found them. They then give the same order, in which the count
is a place. As the count is of all ranks' samples, it also holds under another world size or batch size.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import DataLoader

from ...checkpoint.decide import REMEDY, Resume
from ...checkpoint.layout import BY_THE_DATA, INDEXED, Layout
from ...checkpoint.position import InEpoch
from ...checkpoint.states import IndexedCarryOver, IndexedCursor, IndexedStart, Snapshots, WorkerSnapshot
from ...checkpoint.stored import thaw
from ...errors import CheckpointError
from ...messages import warn_inexact, warn_of_symptom
from ...process import process_count
from ...settings import settings
from ...state import rng
from ...state.attributes import ChangedAttributes
from ...state.changes import Attributes
from ...state.effects import SideEffects
from ...state.walk import Slot, parts_of
from .. import epochs
from ..contract import OpenRequest, Reader, Sharding, Source, Traits
from ..iterators import is_one_shot
from ..replay import LOGGED_READS
from ..workers import Workers
from .common_order import CommonOrder
from .order import Dealer, Order, Samplers
from .reader import DatasetState, Fetcher, FetchState, IndexedReader


class IndexedSource(Source):
    def __init__(self, loader: DataLoader, sharding: Sharding) -> None:
        self.loader = loader
        self._sharding = sharding
        samplers = Samplers(loader)
        ordering = (samplers.own, SimpleNamespace(generator=loader.generator))
        self._samplers = ChangedAttributes(ordering, skip=loader.dataset, declared=True)
        self._can_rewind = not _holds_iterators(samplers.own, loader.dataset)
        self._dataset_state = DatasetState(loader.dataset)
        self._fetching = FetchState(Workers(loader))
        self._effects = self._find_effects()
        self._inherited = False
        self._prepared_length = self._length()
        # A shard wrapper inside the user's own batch sampler pads where the patch cannot see.
        shards = [sampler for sampler in epochs.samplers_of(loader) if isinstance(sampler, BatchSamplerShard)]
        self.traits = Traits(jumps=True, knows_padding=all(shard is samplers.shard for shard in shards))

    def _find_effects(self) -> SideEffects:
        collate = self.loader.collate_fn
        return SideEffects(collate, (collate, None if self._dataset_state.declared.works else self.loader.dataset))

    def _fetcher(self) -> Fetcher:
        if self._effects.collate is not self.loader.collate_fn:
            self._effects = self._find_effects()
        return Fetcher(self.loader, self._effects, self._dataset_state)

    def _length(self) -> int | None:
        try:
            return len(self.loader.dataset)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            return None

    def layout(self) -> Layout:
        samplers = Samplers(self.loader)
        share = samplers.share()
        dataset = self.loader.dataset
        layout = Layout(
            kind=INDEXED,
            batch_size=share.size or None,
            workers=self.loader.num_workers,
            length=self._length(),
            elastic=self.traits.knows_padding,
            shares=share.count,
            world=share.count,
            rank=share.index,
            split_batches=samplers.splits_batches,
            prepared_length=self._prepared_length,
            length_follows_epoch=hasattr(dataset, "set_epoch"),
            label=f"{type(dataset).__name__}, {'random' if _shuffles(samplers) else 'in order'}",
        )
        if self._sharding.own_part is not None and not samplers.distributed:
            index, count = self._sharding.own_part
            return replace(layout, mode=BY_THE_DATA, world=count, rank=index, elastic=False)
        if hasattr(samplers.own, "dp_size") and share.count == 1:
            # Trainer's `batch_rebalance` switches Accelerate's shard wrapper off, and deals the batches out itself.
            return replace(layout, elastic=False, settings={"the batch sampler's number of ranks": process_count()})
        return layout

    def epoch_samples(self) -> int | None:
        samplers = Samplers(self.loader)
        # The sampler, not the dataset, says how many samples an epoch has.
        return len(samplers.own.sampler) if samplers.flat and not samplers.distributed else self._length()

    def set_epoch(self, epoch: int, reach: epochs.Reach) -> None:
        self._samplers.tell_epoch(epochs.set_epoch, self.loader, epoch, reach)

    def is_overridden_by_script(self, saved: InEpoch | None) -> bool:
        start = saved and saved.start
        return self._samplers.are_set_unlike(start.samplers if isinstance(start, IndexedStart) else None)

    # Beginning a pass

    def _begin(self, samplers: Samplers, draws_seed: bool, has_workers: bool) -> Iterator[Any] | None:
        """The calls and draws of torch's `iter(loader)`, in its order."""
        begun = samplers.begin()
        if draws_seed:
            self._fetching.workers.draw_seed()
            if has_workers:
                begun = samplers.begin()
        return begun

    def _common_order(self, begin: Callable[[], Order]) -> Order:
        relay = self._sharding.relays and self._sharding.relays()
        return begin() if relay is None else CommonOrder(relay, self._samplers, self._can_rewind, begin).open()

    def _new_dealer(self, start: IndexedStart, log: rng.RngLog) -> Dealer:
        samplers = Samplers(self.loader)

        def begin() -> Dealer:
            begun = self._begin(samplers, start.draws_seed, start.has_workers)
            order = partial(samplers.order, begun, log)
            return Dealer(samplers, self._common_order(order) if begun is None else order())

        if not (self._samplers.were_restored and start.samplers.declared):
            return begin()
        before = rng.capture()
        dealer = begin()
        if dealer.head:
            return dealer
        # A sampler that has loaded a state from the end of a pass may first give that pass's empty rest.
        rng.restore(before)
        self._samplers.rewind(replace(start.samplers.for_any_rank(), declared={}))
        return begin()

    @property
    def _prefetch(self) -> int:
        return self.loader.num_workers * (self.loader.prefetch_factor or 0)

    def _open_without_reading(self) -> None:
        samplers = Samplers(self.loader)
        self._samplers.begin_reading()
        begun = self._begin(samplers, not self._fetching.workers.carry_on, self.loader.num_workers > 0)
        if self.loader.num_workers:  # torch would prefetch, and samplers draw on their first index.
            Dealer(samplers, samplers.order(begun, rng.RngLog(0))).jump(self._prefetch)
        self._samplers.end_reading()

    def open(self, request: OpenRequest) -> Reader | None:
        self._fetching.workers.begin_pass(request.has_own_workers)
        if not request.reads:
            self._open_without_reading()
            return None
        self._dataset_state.note_first()
        log_length = LOGGED_READS + request.read_ahead + self._prefetch
        order_log = rng.RngLog(log_length, request.cursor.order_log if request.cursor else (), self._samplers.read)
        reader = self._open_anew(request, order_log) if request.resume is None else self._open_again(request, order_log)
        self._samplers.end_reading()
        self._inherited = False
        return reader

    def _reader(self, dealer: Dealer, start: IndexedStart, order_log: rng.RngLog) -> IndexedReader:
        needs_padding = settings.skip_errors > 0 and not self._reads_whole_steps()
        return IndexedReader(self.loader, self._fetcher(), self._fetching, dealer, start, order_log, needs_padding)

    def _reads_whole_steps(self) -> bool:
        layout = self.layout()
        return layout.world == 1 and layout.elastic

    def _open_anew(self, request: OpenRequest, order_log: rng.RngLog) -> IndexedReader:
        workers = self._fetching.workers
        start = IndexedStart(
            samplers=self._samplers.capture(),
            draws_seed=not workers.carry_on,
            has_workers=self.loader.num_workers > 0,
            workers=self._lasting_snapshots(),
        )
        self._samplers.forget_the_script()
        self._samplers.begin_reading()
        dealer = self._new_dealer(start, order_log)
        start = replace(start, seeding=workers.seeding)
        reader = self._reader(dealer, start, order_log)
        are_new = self._inherited or workers.are_busy
        reader.open(request, start.workers if are_new else (), 0, rng.RngLog(LOGGED_READS + request.read_ahead))
        return reader

    def _open_again(self, request: OpenRequest, order_log: rng.RngLog) -> IndexedReader:
        resume = request.resume
        assert resume is not None
        start: IndexedStart = request.start
        cursor: IndexedCursor = request.cursor
        rewound = self._samplers.rewind(_attributes_for(resume, start.samplers))
        dealer = self._dealer_at_snapshot(request, order_log) or self._dealer_at_top(start, order_log)
        if request.seek:
            dealer.order.skip(cursor.samples - dealer.order.samples)
            if not _is_at(dealer, cursor) and _starts_over(resume):
                self._samplers.rewind(_attributes_for(resume, start.samplers))
                dealer = self._dealer_at_top(start, order_log)

        if not resume.exact:  # The draws cannot go on, but ranks must not share theirs.
            seed = hash((cursor.samples, request.epoch, Samplers(self.loader).share().index)) % 2**32
            start = replace(start, seeding=rng.generator_bytes(torch.Generator().manual_seed(seed)), workers=())
        self._fetching.workers.reset(start.seeding)
        reader = self._reader(dealer, start, order_log)
        reader.on_catching_up = lambda precisely: self._catch_up(resume, rewound, precisely)
        read_log = rng.RngLog(LOGGED_READS + request.read_ahead, cursor.read_log if resume.exact else ())
        if request.seek and resume.exact:
            reader.open(request, cursor.workers, cursor.turn, read_log)
        else:
            reader.open(request, start.workers, 0, read_log)
        return reader

    def _dealer_at_top(self, start: IndexedStart, log: rng.RngLog) -> Dealer:
        with self._samplers.generators.only(start.samplers.generators):
            return self._new_dealer(start, log)

    def _dealer_at_snapshot(self, request: OpenRequest, log: rng.RngLog) -> Dealer | None:
        """From the sampler's own state, if it has one that seeks."""
        resume = request.resume
        assert resume is not None
        can_seek = request.cursor.snapshot is not None and resume.resized_from is None
        if not (request.seek and can_seek):
            return None
        samplers = Samplers(self.loader)
        before = rng.capture()
        if request.start.draws_seed:
            self._fetching.workers.draw_seed()
        if (order := samplers.order_at(request.cursor.snapshot, log, self._common_order)) is not None:
            return Dealer(samplers, order)
        rng.restore(before)
        self._samplers.rewind(_attributes_for(resume, request.start.samplers))
        return None

    def _catch_up(self, resume: Resume, rewound: dict[Slot, int], precisely: bool) -> None:
        carry_over = resume.position.carry_over
        if isinstance(carry_over, IndexedCarryOver):
            saved = _attributes_for(resume, carry_over.samplers)
            self._samplers.catch_up(rewound, saved)
            if precisely:  # Indices are taken from a sampler in blocks, so its counters may be further on.
                self._samplers.overrule(saved, counters=False)
            if precisely and carry_over.dataset and self._dataset_state.moves_with_reading:
                self._dataset_state.load(carry_over.dataset.thaw())  # with what the script had changed

    # From one epoch to the next

    def _lasting_snapshots(self) -> Snapshots:
        return self._fetching.snapshots if self._fetching.workers.carry_on or not self.loader.num_workers else ()

    def carry_over(self) -> IndexedCarryOver:
        workers = self._fetching.workers
        samplers = self._samplers.capture()
        seeding = workers.seeding if workers.carry_on else None
        return IndexedCarryOver(samplers, seeding, self._lasting_snapshots(), self._dataset_state.if_changed())

    def check(self, resume: Resume) -> None:
        """A count of samples fits wherever the layouts do."""

    def restore(self, resume: Resume, registered: Collection[Any], is_new_load: bool) -> None:
        if is_new_load:
            self._samplers.forget_the_script()
        carry_over = resume.position.carry_over
        if not isinstance(carry_over, IndexedCarryOver):
            return
        self._samplers.restore(_attributes_for(resume, carry_over.samplers), leave=registered)
        self._fetching.workers.inherit(carry_over.seeding if resume.exact else None)
        self._fetching.snapshots = carry_over.workers if resume.exact else ()
        self._inherited = self.loader.num_workers > 0
        # The training process's objects are restored now, so that what the script sets next is not overwritten.
        restores_itself = any(each is self.loader.dataset for each in registered)
        if not self.loader.num_workers and any(self._fetching.snapshots):
            saved = thaw(next(filter(None, self._fetching.snapshots)), WorkerSnapshot)
            self._fetcher().restore(replace(saved, dataset=None) if restores_itself else saved)
        if carry_over.dataset and resume.same_data and not restores_itself:
            self._dataset_state.load(carry_over.dataset.thaw())


def _shuffles(samplers: Samplers) -> bool:
    return type(samplers.innermost).__name__ != "SequentialSampler"


def _holds_iterators(sampler: Any, dataset: Any) -> bool:
    parts = parts_of(sampler, skip=lambda value: value is dataset).values()
    return any(is_one_shot(value) for part in parts for value in getattr(part, "__dict__", {}).values())


def _attributes_for(resume: Resume, saved: Attributes) -> Attributes:
    if not resume.same_data:
        return saved.for_other_data()
    if resume.borrowed:
        return saved.for_any_rank()
    return saved if resume.resized_from is None else saved.for_other_sizes()


def _is_at(dealer: Dealer, cursor: IndexedCursor) -> bool:
    """Whether the order has given the same samples so far as it did in the saved run."""
    return (dealer.order.samples, dealer.order.checksum) == (cursor.samples, cursor.checksum)


def _starts_over(resume: Resume) -> bool:
    """The sampler has given another order than in the saved run. Raises, or warns and says what to do."""
    if resume.resized_from is None or not resume.is_stateful:
        warn_of_symptom(
            "The sampler gives another order than in the saved run, so samples of this epoch are lost or repeated. "
            "It is unseeded, or its order depends on a setting that has changed, as group_by_length's does on the "
            "batch size and on gradient accumulation. Resume with the checkpoint's settings until the epoch ends."
        )
        return False
    cause = "The sampler's order depends on the batch size or on the ranks, so the rest of this epoch cannot be found."
    if settings.on_mismatch == "raise":
        raise CheckpointError(f"{cause} {REMEDY}")
    if settings.on_mismatch == "continue":
        warn_inexact(f"{cause} It goes on in the new order, so samples may be lost or repeated.")
        return False
    warn_inexact(f"{cause} The epoch starts again.")
    return True
