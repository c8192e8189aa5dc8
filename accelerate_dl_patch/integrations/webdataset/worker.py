"""One worker's batches, with its state every few of them. Without workers, this runs in the training process.

It takes the place of the script's dataset inside torch's loader, and batches and collates as torch would. That way it
knows where a batch ends, and a state can travel to the training process together with its batch.

If only the number of workers has changed, those of the saved run finish their epoch as virtual workers of this run's
workers, or of its training process. Each virtual worker keeps its shards, its shuffle buffers and its random state.
Neighbouring virtual workers share a process, which sends one batch from each of them at its turn. So the batches are
the same, in the same order.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ...errors import CheckpointError
from ...state import rng
from .plan import PipelinePlan, is_shuffle, plan_for
from .state import LoaderState, PipelineCarryOver, PipelineState, RepeatState, pack_generator, restore_generator
from .sweep import Sweep
from .user_code import UserCode

SNAPSHOT_EVERY = 32  # batches of all workers together, and so about the most that a resume reads again


@dataclass(slots=True)
class BatchReport:
    """Sent beside a batch. Being no container keeps torch from pinning it."""

    worker: int
    batches: int  # that this worker has made since it began or resumed the epoch
    state: PipelineState | None
    is_end: bool = False  # If so, no batch comes with it.
    given: bytes | None = None  # the packed spans of the batch's samples, if no state was due and all have one
    shard_seeds: list[Any] | None = None  # of its sweep, with its first batch


ReportedBatch = tuple[Any, BatchReport]  # a batch, and its report


class WorkerDataset(IterableDataset[list[ReportedBatch]]):
    """Yields the messages of each turn: one, unless it has virtual workers."""

    def __init__(self, loader: DataLoader, saved: LoaderState | None) -> None:
        self.dataset: Any = loader.dataset
        self._batch_size = loader.batch_size
        self._drop_last = loader.drop_last
        self._collate = loader.collate_fn
        self._has_virtual_workers = has_virtual_workers(saved, loader.num_workers)
        self._snapshot_every = max(SNAPSHOT_EVERY // reader_count(loader, saved), 1)
        self._saved = saved
        self._user_code: UserCode | None = None  # A persistent worker keeps it, as it keeps the functions' state.

    def __iter__(self) -> Iterator[list[ReportedBatch]]:
        loaded = self._saved
        self._saved = None  # A persistent worker's next epoch starts from the top.
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if loaded is not None and self._has_virtual_workers:
            yield from self._turns_of_virtual_workers(loaded, worker, workers)
            return
        for message in self._messages(loaded, worker):
            yield [message]

    def _turns_of_virtual_workers(
        self, loaded: LoaderState, process: int, processes: int
    ) -> Iterator[list[ReportedBatch]]:
        """For each turn of this process, the next message from each of its virtual workers that has not ended."""
        virtual_workers = []
        for number, state in enumerate(loaded.workers):
            if number * processes // len(loaded.workers) == process:
                assert state.carry_over.rng is not None
                virtual_workers.append((self._messages(loaded, number), rng.Timeline(state.carry_over.rng)))

        while True:
            turn: list[ReportedBatch] = []
            for messages, rng_state in virtual_workers:
                with rng_state.active():
                    turn += islice(messages, 1)
            if not turn:
                return
            yield turn

    def _messages(self, loaded: LoaderState | None, worker: int) -> Iterator[ReportedBatch]:
        reading = self._begin(loaded, worker)
        items = reading.items() if reading else iter(self.dataset)
        size = self._batch_size or 1
        batches = 0
        ended = False
        while not ended:
            is_due = batches % self._snapshot_every == 0
            if reading:
                reading.expect_state(is_due)
            taken = list(islice(items, size))
            ended = len(taken) < size
            if ended and (self._drop_last or not taken):
                break
            batch = self._collate(taken if self._batch_size else taken[0])
            batches += 1
            report = reading.report(worker, batches, ended) if reading else BatchReport(worker, batches, None)
            yield batch, report
        last_state = reading.state(ended=True) if reading else None
        yield None, BatchReport(worker, batches, last_state, is_end=True)

    def _begin(self, loaded: LoaderState | None, worker: int) -> "_WorkerEpoch | None":
        plan = plan_for(self.dataset)  # only now, because a `worker_init_fn` may have changed the dataset
        saved = loaded.workers[worker] if loaded else None
        in_epoch = loaded is not None and loaded.repeat is not None
        if saved is not None and in_epoch:
            _check_fit(saved, plan)
        if plan is None:
            return None
        if saved is not None and plan.summary == saved.summary:
            _restore_carry_over(plan, saved.carry_over)
        if self._user_code is None:
            self._user_code = _watch_user_code(plan, self._collate)
        has_own_rng = self._has_virtual_workers or get_worker_info() is not None
        return _WorkerEpoch(plan, self._user_code, saved if in_epoch else None, has_own_rng)


class _WorkerEpoch:
    """One epoch of one copy of the dataset."""

    def __init__(self, plan: PipelinePlan, user_code: UserCode, saved: PipelineState | None, has_own_rng: bool) -> None:
        self._plan = plan
        self._has_own_rng = has_own_rng
        self._user_code = user_code
        self._saved = saved
        self._repeats = Repeats(plan.dataset, saved.repeat if saved else None)
        self._sweep: Sweep | None = None
        self._state_is_due = False

    def items(self) -> Iterator[Any]:
        if self._saved is not None and self._saved.repeat is None:
            return iter(())
        return self._repeats.items(self._begin_sweep)

    def _begin_sweep(self) -> Iterator[Any]:
        saved = self._saved
        self._saved = None
        if saved is not None and saved.sweep is None:
            return iter(())
        self._sweep = Sweep(self._plan, self._user_code, saved.sweep if saved else None)
        self._sweep.state_is_due = self._state_is_due
        return self._sweep.items()

    def expect_state(self, is_due: bool) -> None:
        """Say before a batch is read whether `state` will be called after it."""
        self._state_is_due = is_due
        if self._sweep is not None:
            self._sweep.state_is_due = is_due

    def report(self, worker: int, batches: int, ended: bool) -> BatchReport:
        """For the batch that has just been read."""
        assert self._sweep is not None
        given = self._sweep.take_given()
        if not self._state_is_due:
            return BatchReport(worker, batches, None, given=given)
        seeds = self._sweep.seeds if batches == 1 else None
        return BatchReport(worker, batches, self.state(ended), shard_seeds=seeds)

    def state(self, ended: bool) -> PipelineState | None:
        if self._user_code.has_changed():
            return None
        if ended:
            return state_between_epochs(self._plan, self._has_own_rng)
        assert self._sweep is not None
        sweep = None
        if not self._sweep.is_spent:
            sweep = self._sweep.state()
            if sweep is None:
                return None
        carry_over = _carry_over(self._plan, self._has_own_rng)
        return PipelineState(self._plan.summary, carry_over, self._repeats.state(), sweep)


def state_between_epochs(plan: PipelinePlan, has_own_rng: bool = False) -> PipelineState:
    return PipelineState(plan.summary, _carry_over(plan, has_own_rng), repeat=None, sweep=None)


def _carry_over(plan: PipelinePlan, has_own_rng: bool) -> PipelineCarryOver:
    return PipelineCarryOver(
        epochs=[stage.epoch for stage in plan.epoch_counters],
        generators=[pack_generator(generator) for generator in plan.given_generators],
        # The training process shares its generators with the model, and the loader restores those.
        rng=rng.capture() if has_own_rng else None,
    )


def restore_epochs(plan: PipelinePlan, saved: PipelineCarryOver) -> None:
    for stage, epoch in zip(plan.epoch_counters, saved.epochs, strict=True):
        stage.epoch = epoch


def _restore_carry_over(plan: PipelinePlan, saved: PipelineCarryOver) -> None:
    restore_epochs(plan, saved)
    for generator, packed in zip(plan.given_generators, saved.generators, strict=False):
        restore_generator(generator, packed)
    if saved.rng is not None and get_worker_info():
        rng.restore(saved.rng)


def _watch_user_code(plan: PipelinePlan, collate: Callable[..., Any]) -> UserCode:
    stages = [stage for stage in plan.sample_stages if not is_shuffle(stage)]
    tar = plan.tar
    readers = [tar.select_files, tar.rename_files, tar.handler, tar.grouping]
    roots = [*readers, *stages, plan.batcher, *plan.batch_stages, collate]
    # A transform may be a method of the dataset, and lead to the stages whose state we do save.
    return UserCode(roots, saved_elsewhere=[*plan.shard_stages, *plan.epoch_counters, tar.open_shards])


def _check_fit(saved: PipelineState, plan: PipelinePlan | None) -> None:
    now = plan.summary if plan else "one that can only be replayed"
    if now != saved.summary:
        raise CheckpointError(
            f"The checkpoint does not fit this WebDataset: the pipeline was ({saved.summary}) and is ({now}). Resume "
            "with the shards and stages that it was taken on, or delete its dl_position_* files to start the data anew."
        )


class Repeats:
    """`repeat` and `with_epoch`, which run the stages of a dataset or a `WebLoader` again, and may cut that off."""

    def __init__(self, pipeline: Any, saved: RepeatState | None) -> None:
        self._most_sweeps = getattr(pipeline, "repetitions", 1)  # A plain `DataLoader` has neither attribute.
        is_cut_off = self._most_sweeps != 1 and pipeline.nsamples > 0
        self._most_items = pipeline.nsamples if is_cut_off else None
        self._sweeps_done = saved.sweeps_done if saved else 0
        self._items = saved.items if saved else 0
        self._sweep_has_yielded = saved is not None  # A state is always from just after an item.

    def state(self) -> RepeatState:
        return RepeatState(self._sweeps_done, self._items)

    def items(self, begin_sweep: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        while self._sweeps_done < self._most_sweeps and self._items != self._most_items:
            for item in begin_sweep():
                self._items += 1
                self._sweep_has_yielded = True
                yield item
                if self._items == self._most_items:
                    return
            if not self._sweep_has_yielded:  # An empty dataset would be repeated for ever.
                return
            self._sweeps_done += 1
            self._sweep_has_yielded = False


def reader_count(loader: DataLoader, saved: LoaderState | None) -> int:
    """How many copies of the pipeline are read: by virtual workers, by workers, or by the training process."""
    return len(saved.workers) if saved else max(loader.num_workers, 1)


def has_virtual_workers(saved: LoaderState | None, workers: int) -> bool:
    """Whether `saved` is from inside an epoch, and from another number of workers that can all be virtual workers."""
    if saved is None or saved.repeat is None or len(saved.workers) == workers:
        return False
    return all(map(_can_be_virtual, saved.workers))


def _can_be_virtual(state: PipelineState) -> bool:
    knows_its_shards = state.sweep is None or state.sweep.ranges is not None
    has_own_generators = state.carry_over.rng is not None  # unlike a training process that reads for itself
    return knows_its_shards and has_own_generators
