"""Reading on in the logical shards that other ranks and workers began.

Each logical shard gets a copy of the stream, which is cut as its old rank's was and believes itself to be in its old
worker. One or more logical shards form a `Mix`. That is an ordinary stream with a `state_dict`, so it is snapshotted,
saved and resumed like any other, and can change hands again.

Several workers may be dealt one logical shard. They do not talk to each other: each works out the same division of its
files from the saved state.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from ...checkpoint.states import LogicalShard, MixState, ReshardedPart, WorkerSnapshot, WorkerState
from ...checkpoint.stored import as_plain, as_record, thaw
from ...state import rng
from ...state.attributes import ChangedAttributes
from ..share import Share
from ..workers import as_worker, worker_info
from .copy import StreamCopy
from .kind import PipeSetup, StreamKind
from .resizer import FileLimit, FileQueue, ReachedFence
from .worker import Batching, SeekTarget, StreamWorker


@dataclass(frozen=True)
class Recipe:
    """All that it takes to build the copy for any logical shard."""

    dataset: Any  # this rank's
    whole: Any  # that it was cut from by file, or the same
    kind: StreamKind
    batching: Batching
    init_worker: Callable[[int], None] | None
    base_seed: int
    epoch: int
    setup: PipeSetup | None


class ShardReader:
    def __init__(self, recipe: Recipe, dataset: Any, worker: int, workers: int) -> None:
        """`dataset` is a copy that nobody else reads."""
        self.files: frozenset[int] | None = None  # None for all that it began with
        self._info = worker_info(worker, workers, recipe.base_seed, dataset)
        self.stream = StreamCopy(dataset, recipe.kind, ChangedAttributes(dataset))
        if recipe.init_worker is not None and workers:
            with self.as_its_worker():
                recipe.init_worker(worker)

    @classmethod
    def of(cls, recipe: Recipe, shard: LogicalShard, limit: FileLimit | None) -> "ShardReader":
        dataset = recipe.kind.resizer.copy_for(recipe.whole, shard)
        recipe.kind.resizer.limit_files(dataset, limit or FileLimit())
        with rng.Timeline(rng.capture()).active():  # The user's `worker_init_fn` may seed.
            opened = cls(recipe, dataset, shard.worker, shard.workers)
        opened.files = limit and limit.kept
        return opened

    def as_its_worker(self) -> AbstractContextManager[None]:
        return as_worker(self._info)


class Mix:
    """Logical shards that take turns, each with an equal part of a batch."""

    def __init__(self, recipe: Recipe, shards: tuple[LogicalShard, ...], samples_per_batch: int) -> None:
        self._recipe = recipe
        self._shards = shards
        self._per_turn = max(samples_per_batch // len(shards), 1)
        self.open_shards: list[ShardReader] = []
        self.new_limits: dict[int, FileLimit] = {}  # for the logical shards that are about to hand files on
        self._turn = 0
        self._given = 0

    def __iter__(self) -> Iterator[Any]:
        while not all(shard.stream.ended for shard in self.open_shards):
            shard = self.open_shards[self._turn]
            with shard.as_its_worker():
                samples = [] if shard.stream.ended else shard.stream.take(1)
            self._given += 1
            if not samples or self._given == self._per_turn:
                self._turn = (self._turn + 1) % len(self.open_shards)
                self._given = 0
            yield from samples

    def state_dict(self) -> Any:
        for shard in self.open_shards:
            with shard.as_its_worker():
                shard.stream.take_snapshot()
        states = tuple(shard.stream.state for shard in self.open_shards)
        ended = tuple(shard.stream.ended for shard in self.open_shards)
        files = tuple(shard.files for shard in self.open_shards)
        return as_plain(MixState(shards=states, ended=ended, files=files, turn=self._turn, given=self._given))

    def load_state_dict(self, state: Any) -> None:
        saved = as_record(state, MixState)
        self._turn = saved.turn
        self._given = saved.given
        if saved.inherited:
            self.open_shards = [_take_over(self._recipe, resharded) for resharded in saved.inherited]
            return
        limits = {index: FileLimit(files) for index, files in enumerate(saved.files) if files is not None}
        limits |= self.new_limits
        self.open_shards = [
            ShardReader.of(self._recipe, shard, limits.get(index)) for index, shard in enumerate(self._shards)
        ]
        for shard, target, ended in zip(self.open_shards, saved.shards, saved.ended, strict=True):
            if not ended:
                with shard.as_its_worker():
                    shard.stream.open(self._recipe.epoch, self._recipe.setup, target, restore=True)
                    shard.stream.take(target.samples - target.snapshot_at)
            shard.stream.ended = ended


def worker_over(recipe: Recipe, shards: tuple[LogicalShard, ...], batching: Batching) -> StreamWorker:
    mix = Mix(recipe, shards, batching.share.total)
    return StreamWorker(StreamCopy(mix, StreamKind(), ChangedAttributes(None)), batching, own_rng=True)


def _take_over(recipe: Recipe, resharded: ReshardedPart) -> ShardReader:
    parts = _divide_files(recipe, resharded) if resharded.parts > 1 else None
    limit = None if parts is None else FileLimit(parts[resharded.part])
    if resharded.part == 0:
        return _replay(recipe, resharded, limit)
    shard = _from_the_top(recipe, resharded, limit)
    shard.stream.ended = not shard.files
    return shard


def _from_the_top(recipe: Recipe, resharded: ReshardedPart, limit: FileLimit | None) -> ShardReader:
    shard = ShardReader.of(recipe, resharded.shards[resharded.index], limit)
    with shard.as_its_worker():
        shard.stream.open(recipe.epoch, recipe.setup, WorkerState(), restore=False)
    return shard


def _divide_files(recipe: Recipe, resharded: ReshardedPart) -> list[frozenset[int]] | None:
    """The files of each part. None if the first has to keep them all."""
    queues = _file_queues(recipe, resharded)
    if queues is None:
        return None
    kept: list[int] = []
    spare: list[int] = []
    for files, begun in queues:
        border = begun + len(files[begun:]) // resharded.parts
        kept += files[:border]
        spare += files[border:]
    # The snapshot is some batches before the position. Had the reading got to a spare file by then, it would come
    # twice.
    try:
        _replay(recipe, resharded, FileLimit(frozenset(kept), fenced=frozenset(spare)))
    except ReachedFence:
        return None
    others = resharded.parts - 1
    return [frozenset(kept), *(frozenset(spare[part::others]) for part in range(others))]


def _file_queues(recipe: Recipe, resharded: ReshardedPart) -> list[FileQueue] | None:
    """As of the logical shard's latest snapshot."""
    state = _dataset_state(resharded.state)
    files = None
    if resharded.is_mixed:
        mix = as_record(state, MixState)
        if mix.inherited or mix.ended[resharded.index]:
            return None
        state = _dataset_state(mix.shards[resharded.index])
        files = mix.files[resharded.index]
    shard = _from_the_top(recipe, resharded, FileLimit(files))
    with shard.as_its_worker():
        return recipe.kind.resizer.file_queues(shard.stream.dataset, state)


def _dataset_state(state: WorkerState) -> Any:
    return state.snapshot and thaw(state.snapshot, WorkerSnapshot).dataset


def _replay(recipe: Recipe, resharded: ReshardedPart, limit: FileLimit | None) -> ShardReader:
    """Build the logical shard's old worker, and read on from its snapshot exactly as it did, random draws included."""
    share = Share(resharded.batch_size, count=resharded.shares)
    batching = recipe.batching._replace(share=share)
    shard = None
    if resharded.is_mixed:
        worker = worker_over(recipe, resharded.shards, batching)
        if limit is not None:
            worker.dataset.new_limits[resharded.index] = limit
    else:
        shard = ShardReader.of(recipe, resharded.shards[0], limit)
        worker = StreamWorker(shard.stream, batching)
    log = rng.RngLog(0, resharded.rng_log)
    with rng.Timeline(resharded.rng).active(), shard.as_its_worker() if shard else as_worker(None):
        worker.open(SeekTarget(recipe.epoch, recipe.setup, resharded.state, restore=True))
        while worker.is_behind:
            log.run(worker.stream.state.samples, worker.catch_up)
    shard = shard or worker.dataset.open_shards[resharded.index]
    shard.stream.effects = None  # From here on, the collator belongs to the mix.
    return shard
