"""Iterable datasets: each worker's state is kept every few batches, and a resume reads on from there.

An epoch that began with other workers or ranks is finished by `virtual_workers.py`.
"""

from collections.abc import Collection, Generator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch.utils.data import DataLoader

from ...checkpoint.decide import Resume
from ...checkpoint.layout import Layout
from ...checkpoint.position import InEpoch
from ...checkpoint.reshard.streams import cursor_of, workers_at_start
from ...checkpoint.states import Snapshots, StreamCarryOver, StreamCursor, StreamStart, WorkerSnapshot, WorkerState
from ...checkpoint.stored import thaw
from ...errors import IncompatibleError
from ...messages import warn_once
from ...process import process_count, process_rank
from ...settings import settings
from ...state import rng
from ...state.attributes import ChangedAttributes
from ...state.declared import declares_state
from ...state.effects import SideEffects
from ...state.generators import Generators
from ...state.walk import parts_of
from .. import epochs
from ..contract import OpenRequest, PassFacts, Reader, Relay, Sharding, Source, Traits
from ..replay import LOGGED_READS
from ..share import Share
from ..workers import Fetcher, Workers, pinner
from .collector import StreamCollector
from .copy import StreamCopy
from .kind import PipeSetup
from .logical_shards import Recipe
from .reader import Calls, StreamReader, routed
from .shape import StreamShape
from .virtual_workers import VirtualWorkers
from .worker import Batching, SeekTarget, StreamWorker

SNAPSHOT_EVERY = 16  # batches of all workers together, and so the most that a resume reads again


class StreamSource(Source):
    def __init__(self, loader: DataLoader, sharding: Sharding) -> None:
        self.loader = loader
        self._shape = StreamShape(loader, sharding)
        self._dataset = self._shape.dataset
        self._kind = self._shape.kind
        self.traits = Traits(seeks=declares_state(self._dataset))
        self._attributes = ChangedAttributes(self._dataset)
        self._seeder = Generators(parts_of(SimpleNamespace(generator=loader.generator)))
        self._effects = SideEffects(loader.collate_fn, loader.collate_fn)
        self._workers = Workers(loader)
        self._local: StreamCopy | None = None  # once the training process itself has read
        self._carry_overs: Snapshots = ()  # of the workers
        self._inherited = False  # whether those have yet to be restored

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_local": None, "_carry_overs": self._lasting(), "_inherited": True}

    def layout(self) -> Layout:
        return self._shape.layout()

    def epoch_samples(self) -> int | None:
        sharding = self._shape.sharding
        return len(self._dataset) if sharding.measures and sharding.own_part is None else None

    def set_epoch(self, epoch: int, reach: epochs.Reach) -> None:
        self._attributes.tell_epoch(epochs.set_epoch, self.loader, epoch, reach)

    def is_overridden_by_script(self, saved: InEpoch | None) -> bool:
        cursor = saved and saved.cursor
        start = cursor.workers[0].start if isinstance(cursor, StreamCursor) and cursor.workers else None
        attributes = thaw(start, WorkerSnapshot).attributes if start is not None and start.is_whole else None
        return self._attributes.are_set_unlike(attributes)

    # Beginning a pass

    def _draw(self) -> int | None:
        """The draws of torch's `iter(loader)`, in its order. Returns a DataPipe's seed."""
        generator = self.loader.generator
        launches = not self._workers.carry_on
        seed = rng.draw_seed(generator) if self._shape.traits.draws_seed else None
        if launches:
            self._workers.draw_seed()
        if self._shape.traits.draws_seed and launches and self.loader.num_workers:
            rng.draw_seed(generator)  # drawn after the workers have got theirs
        return seed

    def _open_without_reading(self) -> None:
        self._draw()
        if not self.loader.num_workers:
            self._attributes.begin_reading()
            self._attributes.read(iter, self._dataset)  # It may hold a collective.

    def open(self, request: OpenRequest) -> Reader | None:
        self._workers.begin_pass(request.has_own_workers)
        if not request.reads:
            self._open_without_reading()
            return None
        self._inherited |= self._workers.are_busy  # New ones begin as those began their pass.
        starts = self._carry_overs if self._workers.carry_on else ()
        cursor: StreamCursor | None = request.cursor
        has_lost_the_order = cursor is not None and cursor.shards is not None and not request.seek
        if has_lost_the_order:
            request = replace(request, resume=None, start=None, cursor=None)
        start, saved = self._start_anew(request) if request.resume is None else self._start_again(request)
        if self._shape.stride is not None and not hasattr(self._dataset, "set_epoch"):
            with suppress(AttributeError):  # as IterableDatasetShard does, to give all ranks one order
                self._dataset.generator.manual_seed(request.epoch)

        batching = self._batching(len(saved.workers))
        setup = None if start.pipe_seed is None else PipeSetup(start.pipe_seed, process_rank(), process_count())
        restore = request.resume is not None or self._inherited
        self._inherited = False
        old_share = self._old_share(request)
        must_fit = request.resume is not None and request.resume.is_stateful and settings.on_mismatch == "raise"
        target = SeekTarget(
            request.epoch, setup, WorkerState(), restore, old_share, request.reach, may_replay=not must_fit
        )
        targets = [target._replace(state=state) for state in saved.workers]
        log = rng.RngLog(LOGGED_READS + batching.snapshot_every + request.read_ahead, saved.rng_log)
        shape = self._shape
        order = self._kind.resizer.order(shape.whole) if shape.needs_one_order else None
        facts = PassFacts(
            seeking_note=shape.description.seeking_note, shared_order=order, has_lost_the_order=has_lost_the_order
        )
        reader = StreamReader(start, targets, saved, batching.share.total, log, facts, self.traits.seeks)
        reader.starts = starts
        self._choose_who_reads(reader, request, saved, batching, setup)
        return reader

    def _start_anew(self, request: OpenRequest) -> tuple[StreamStart, StreamCursor]:
        seed = self._draw()
        if seed is not None and request.common_seed is not None:
            seed = request.common_seed(seed)
        self._seed_workers_alike()
        start = StreamStart(seed, self._workers.seeding, self._seeder.capture(), self._seeder.seeds)
        self._attributes.forget_the_script()
        inherited = self._carry_overs if self._inherited else ()
        if self._local is not None and not self.loader.num_workers:
            inherited = (self._local.carry_over(),)
        states = [WorkerState(start=each) for each in inherited or [None] * max(self.loader.num_workers, 1)]
        return start, StreamCursor(0, tuple(states), 0, [])

    def _relay(self) -> Relay | None:
        relays = self._shape.sharding.relays
        return None if relays is None else relays()

    def _seed_workers_alike(self) -> None:
        relay = self._relay() if self.loader.num_workers else None
        if relay is not None and (seeding := relay.share(0, self._workers.seeding)) != self._workers.seeding:
            self._workers.reset(seeding)

    def _start_again(self, request: OpenRequest) -> tuple[StreamStart, StreamCursor]:
        assert request.resume is not None
        start: StreamStart = request.start
        self._workers.reset(start.seeding)
        self._seeder.restore(start.generator, leave=self._seeder.reseeded(start.seeds))
        cursor = replace(request.cursor, began_with_workers=self._other_workers(request.resume))
        if request.seek:
            return start, cursor
        return start, replace(cursor, workers=tuple(WorkerState(start=each.start) for each in cursor.workers), turn=0)

    def _other_workers(self, resume: Resume) -> int | None:
        """How many workers this rank began the epoch with, if that is not how many it has."""
        cursor = cursor_of(resume.position)
        if cursor is None or cursor.shards is not None or resume.position.layout is None:
            return None
        workers = workers_at_start(resume.position.layout, cursor)
        return None if workers == self.loader.num_workers else workers

    def _has_virtual_workers(self, resume: Resume) -> bool:
        """Whether the epoch began with other ranks or workers."""
        cursor = cursor_of(resume.position)
        had_other_ranks = cursor is not None and cursor.shards is not None
        return had_other_ranks or self._other_workers(resume) is not None

    def _old_share(self, request: OpenRequest) -> Share | None:
        saved = request.resume.position.layout if request.resume else None
        if saved is None or (saved.batch_size, saved.shares) == (self.loader.batch_size, self._shape.share().count):
            return None
        return Share(saved.batch_size or 1, count=saved.shares)

    def _batching(self, workers: int) -> Batching:
        loader = self.loader
        if self._effects.collate is not loader.collate_fn:
            self._effects = SideEffects(loader.collate_fn, loader.collate_fn)
        chosen = getattr(loader, "snapshot_every_n_steps", None)  # by a user of torchdata, whose default is 1
        interval = chosen if chosen and chosen > 1 else SNAPSHOT_EVERY
        share = self._shape.share()
        every = 1 if self._shape.traits.follows_edits else max(1, interval // (max(workers, 1) * share.count))
        return Batching(self._effects, loader.batch_size is not None, share, every)

    def _choose_who_reads(
        self,
        reader: StreamReader,
        request: OpenRequest,
        saved: StreamCursor,
        batching: Batching,
        setup: PipeSetup | None,
    ) -> None:
        loader = self.loader
        self._local = None
        if saved.shards is None and saved.began_with_workers is None:
            stream = StreamCopy(self._dataset, self._kind, self._attributes)
            worker = StreamWorker(stream, batching)
            if loader.num_workers:
                reader.on_end = partial(setattr, self, "_carry_overs")
                are_persistent = self._workers.are_persistent
                collector = reader.collector = StreamCollector(loader.num_workers, are_persistent, loader.timeout)
                return reader.read_through(partial(self._run, worker, collector), are_persistent)
            self._local = stream
            worker.relay = self._relay()
            reader.on_catching_up = partial(_catch_up, stream, request.resume)
            return reader.read_here(worker, pinner(loader))

        seed = self._workers.base_seed
        init = loader.worker_init_fn
        recipe = Recipe(self._dataset, self._shape.whole, self._kind, batching, init, seed, request.epoch, setup)
        self._carry_overs = ()
        if saved.began_with_workers == 0:  # Its draws are mixed with the model's, so it has to stay in this process.
            self._workers.reset(None)
            copy = self._kind.resizer.copy(self._dataset)
            stream = StreamCopy(copy, self._kind, ChangedAttributes(copy))
            with_copy = StreamWorker(stream, batching)
            return reader.read_here(with_copy, pinner(loader))
        place = (self._shape.as_prepared.rank, request.resume and request.resume.position.step)
        virtual_workers = VirtualWorkers(
            recipe, saved.began_with_workers or 0, saved.shards, hash((seed, *place)) % 2**31
        )
        if not loader.num_workers:
            return reader.read_through(partial(self._run_virtual_workers_here, virtual_workers), is_persistent=False)
        collector = reader.collector = StreamCollector(len(saved.workers), False, loader.timeout)
        run = partial(self._run_virtual_workers, virtual_workers, self._workers.seeding, collector)
        return reader.read_through(run, is_persistent=False)

    def _run(self, worker: StreamWorker, fetcher: Fetcher, calls: Calls) -> Generator[Any, None, None]:
        tasks = routed(calls, self.loader.num_workers, are_virtual=False)
        yield from _answers(self._workers.run(worker, tasks, fetcher=fetcher))

    def _run_virtual_workers(
        self, virtual_workers: VirtualWorkers, seeding: bytes | None, fetcher: Fetcher, calls: Calls
    ) -> Generator[Any, None, None]:
        virtual_workers.forget()
        self._workers.reset(None)  # The next epoch starts its own, as a fresh run does.
        processes = Workers(self.loader)
        processes.reset(seeding)
        tasks = routed(calls, self.loader.num_workers, are_virtual=True)
        yield from _answers(processes.run(virtual_workers, tasks, bare=True, fetcher=fetcher))

    def _run_virtual_workers_here(self, virtual_workers: VirtualWorkers, calls: Calls) -> Generator[Any, None, None]:
        virtual_workers.forget()
        self._workers.reset(None)
        pin = pinner(self.loader)
        for call in calls:
            batch, note = virtual_workers.task(*call)
            yield pin(batch) if pin and batch is not None else batch, note

    # From one epoch to the next

    def _lasting(self) -> Snapshots:
        if self._local is not None:
            return (self._local.carry_over(),)
        return self._carry_overs if self._workers.carry_on or not self.loader.num_workers else ()

    def carry_over(self) -> StreamCarryOver:
        lasting = self._lasting()
        if self._local is not None and self._local.problem is not None:
            warn_once(f"{self._local.problem}, so a resume reads the epoch again from its top.")
        seeding = self._workers.seeding if self._workers.carry_on else None
        order = self._kind.resizer.order(self._shape.whole)
        return StreamCarryOver(seeding, lasting, self._seeder.capture(), self._seeder.seeds, order)

    def check(self, resume: Resume) -> str | None:
        self._check_copies(resume)
        saved, layout = resume.position.layout, self._shape.as_prepared
        # A stream without a state is read again from its top, as on stock, whatever its steps are.
        if not (saved and saved.pipeline and layout.pipeline and self.traits.seeks and resume.position.is_mid_epoch):
            return None
        edits = self._kind.edits(saved, layout)
        if not (changes := ", ".join(edits.changes)):
            return None
        cursor = cursor_of(resume.position)
        if not self._shape.traits.follows_edits:
            raise IncompatibleError(f"{changes}, and a wrapper or a concatenation of many files cannot follow that")
        if resume.position.lacks_samples:
            raise IncompatibleError(f"{changes}, and this copy of the checkpoint lacks the files in its .cache folder")
        if cursor is not None and cursor.shards is not None:
            raise IncompatibleError(f"{changes}, in an epoch that began with other ranks")
        return f"{changes}. These sources go on where they were: {edits.kept}"

    def _check_copies(self, resume: Resume) -> None:
        if not self._has_virtual_workers(resume):
            return
        try:
            self._kind.resizer.copy(self._shape.whole)
        except Exception as error:
            raise IncompatibleError(
                f"the epoch began with other ranks or workers, and the stream cannot be copied for them ({error})"
            ) from error

    def restore(self, resume: Resume, registered: Collection[Any], is_new_load: bool) -> None:
        if is_new_load:
            self._attributes.forget_the_script()
        carry_over = resume.position.carry_over
        if not isinstance(carry_over, StreamCarryOver):
            return
        self._seeder.restore(carry_over.generator, leave=self._seeder.reseeded(carry_over.seeds))
        if carry_over.order is not None and resume.same_data:
            self._kind.resizer.restore_order(
                self._dataset, self._shape.whole, self._shape.sharding.own_part, carry_over.order
            )
        has_same_workers = len(carry_over.workers) == max(self.loader.num_workers, 1) and not self._has_virtual_workers(
            resume
        )
        fits = has_same_workers and resume.same_data
        self._workers.inherit(carry_over.seeding if fits or resume.exact else None)
        self._carry_overs = carry_over.workers if fits else ()
        self._inherited = True
        self._local = None
        if fits and not self.loader.num_workers and (snapshot := carry_over.workers[0]):
            stream = StreamCopy(self._dataset, self._kind, self._attributes)
            stream.effects = self._batching(1).effects
            restores_itself = any(each is self._dataset for each in registered)
            self._carry_overs = (stream.take_over(thaw(snapshot, WorkerSnapshot), restores_itself),)


def _answers(replies: Generator[Any, None, None]) -> Generator[Any, None, None]:
    """Without those of the processes that only passed their turn."""
    try:
        yield from filter(None, replies)
    finally:
        replies.close()


def _catch_up(stream: StreamCopy, resume: Resume | None, precisely: bool) -> None:
    carry_over = resume and resume.position.carry_over
    if isinstance(carry_over, StreamCarryOver) and stream.rewound is not None and any(carry_over.workers):
        saved = thaw(next(filter(None, carry_over.workers)), WorkerSnapshot)
        if saved.attributes is not None:
            stream.attributes.catch_up(stream.rewound, saved.attributes)
            if precisely:
                stream.attributes.overrule(saved.attributes, counters=True)
