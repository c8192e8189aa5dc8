"""Reading on in the lanes that other ranks and workers began.

Each lane gets a copy of the stream, which is cut as its old rank's was and believes itself to be in its old worker.
One or more lanes form a `Mix`. That is an ordinary stream with a `state_dict`, so it is anchored, saved and resumed
like any other, and can change hands again.

Several workers may be dealt one lane. They do not talk to each other: each works out the same division of its files
from the saved state.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from ...checkpoint.states import Inheritance, Lane, MixState, WorkerSnapshot, WorkerState
from ...checkpoint.stored import as_plain, as_record, thaw
from ...state import rng
from ...state.attributes import ChangedAttributes
from ..share import Share
from ..workers import as_worker, worker_info
from .copy import StreamCopy
from .kind import PipeSetup, StreamKind
from .resizer import FileLimit, FileQueue, ReachedFence
from .worker import Batching, Goal, StreamWorker


@dataclass(frozen=True)
class Recipe:
    """All that it takes to build the copy for any lane."""

    dataset: Any  # this rank's
    whole: Any  # that it was cut from by file, or the same
    kind: StreamKind
    batching: Batching
    init_worker: Callable[[int], None] | None
    base_seed: int
    epoch: int
    setup: PipeSetup | None


class OpenLane:
    def __init__(self, recipe: Recipe, dataset: Any, worker: int, workers: int) -> None:
        """`dataset` is a copy that nobody else reads."""
        self.files: frozenset[int] | None = None  # None for all that it began with
        self._info = worker_info(worker, workers, recipe.base_seed, dataset)
        self.stream = StreamCopy(dataset, recipe.kind, ChangedAttributes(dataset))
        if recipe.init_worker is not None and workers:
            with self.as_its_worker():
                recipe.init_worker(worker)

    @classmethod
    def of(cls, recipe: Recipe, lane: Lane, limit: FileLimit | None) -> "OpenLane":
        dataset = recipe.kind.resizer.copy_for(recipe.whole, lane)
        recipe.kind.resizer.limit_files(dataset, limit or FileLimit())
        with rng.Rerun(rng.capture()).active():  # The user's `worker_init_fn` may seed.
            opened = cls(recipe, dataset, lane.worker, lane.workers)
        opened.files = limit and limit.kept
        return opened

    def as_its_worker(self) -> AbstractContextManager[None]:
        return as_worker(self._info)


class Mix:
    """Lanes that take turns, each with an equal part of a batch."""

    def __init__(self, recipe: Recipe, lanes: tuple[Lane, ...], samples_per_batch: int) -> None:
        self._recipe = recipe
        self._lanes = lanes
        self._per_turn = max(samples_per_batch // len(lanes), 1)
        self.open_lanes: list[OpenLane] = []
        self.new_limits: dict[int, FileLimit] = {}  # for the lanes that are about to hand files on
        self._turn = 0
        self._given = 0

    def __iter__(self) -> Iterator[Any]:
        while not all(lane.stream.ended for lane in self.open_lanes):
            lane = self.open_lanes[self._turn]
            with lane.as_its_worker():
                samples = [] if lane.stream.ended else lane.stream.take(1)
            self._given += 1
            if not samples or self._given == self._per_turn:
                self._turn = (self._turn + 1) % len(self.open_lanes)
                self._given = 0
            yield from samples

    def state_dict(self) -> Any:
        for lane in self.open_lanes:
            with lane.as_its_worker():
                lane.stream.set_anchor()
        states = tuple(lane.stream.state for lane in self.open_lanes)
        ended = tuple(lane.stream.ended for lane in self.open_lanes)
        files = tuple(lane.files for lane in self.open_lanes)
        return as_plain(MixState(lanes=states, ended=ended, files=files, turn=self._turn, given=self._given))

    def load_state_dict(self, state: Any) -> None:
        saved = as_record(state, MixState)
        self._turn = saved.turn
        self._given = saved.given
        if saved.inherited:
            self.open_lanes = [_take_over(self._recipe, inheritance) for inheritance in saved.inherited]
            return
        limits = {index: FileLimit(files) for index, files in enumerate(saved.files) if files is not None}
        limits |= self.new_limits
        self.open_lanes = [OpenLane.of(self._recipe, lane, limits.get(index)) for index, lane in enumerate(self._lanes)]
        for lane, goal, ended in zip(self.open_lanes, saved.lanes, saved.ended, strict=True):
            if not ended:
                with lane.as_its_worker():
                    lane.stream.open(self._recipe.epoch, self._recipe.setup, goal, restore=True)
                    lane.stream.take(goal.samples - goal.anchored)
            lane.stream.ended = ended


def worker_over(recipe: Recipe, lanes: tuple[Lane, ...], batching: Batching) -> StreamWorker:
    mix = Mix(recipe, lanes, batching.share.total)
    return StreamWorker(StreamCopy(mix, StreamKind(), ChangedAttributes(None)), batching, own_rng=True)


def _take_over(recipe: Recipe, inheritance: Inheritance) -> OpenLane:
    parts = _divide_files(recipe, inheritance) if inheritance.parts > 1 else None
    limit = None if parts is None else FileLimit(parts[inheritance.part])
    if inheritance.part == 0:
        return _retrace(recipe, inheritance, limit)
    lane = _from_the_top(recipe, inheritance, limit)
    lane.stream.ended = not lane.files
    return lane


def _from_the_top(recipe: Recipe, inheritance: Inheritance, limit: FileLimit | None) -> OpenLane:
    lane = OpenLane.of(recipe, inheritance.lanes[inheritance.index], limit)
    with lane.as_its_worker():
        lane.stream.open(recipe.epoch, recipe.setup, WorkerState(), restore=False)
    return lane


def _divide_files(recipe: Recipe, inheritance: Inheritance) -> list[frozenset[int]] | None:
    """The files of each part. None if the first has to keep them all."""
    queues = _file_queues(recipe, inheritance)
    if queues is None:
        return None
    kept: list[int] = []
    spare: list[int] = []
    for files, begun in queues:
        border = begun + len(files[begun:]) // inheritance.parts
        kept += files[:border]
        spare += files[border:]
    # The anchor is some batches before the position. Had the reading got to a spare file by then, it would come twice.
    try:
        _retrace(recipe, inheritance, FileLimit(frozenset(kept), fenced=frozenset(spare)))
    except ReachedFence:
        return None
    others = inheritance.parts - 1
    return [frozenset(kept), *(frozenset(spare[part::others]) for part in range(others))]


def _file_queues(recipe: Recipe, inheritance: Inheritance) -> list[FileQueue] | None:
    """As of the lane's latest anchor."""
    state = _dataset_state(inheritance.state)
    files = None
    if inheritance.is_mixed:
        mix = as_record(state, MixState)
        if mix.inherited or mix.ended[inheritance.index]:
            return None
        state = _dataset_state(mix.lanes[inheritance.index])
        files = mix.files[inheritance.index]
    lane = _from_the_top(recipe, inheritance, FileLimit(files))
    with lane.as_its_worker():
        return recipe.kind.resizer.file_queues(lane.stream.dataset, state)


def _dataset_state(state: WorkerState) -> Any:
    return state.anchor and thaw(state.anchor, WorkerSnapshot).dataset


def _retrace(recipe: Recipe, inheritance: Inheritance, limit: FileLimit | None) -> OpenLane:
    """Build the lane's old worker, and read on from its anchor exactly as it did, random draws included."""
    share = Share(inheritance.batch_size, count=inheritance.shares)
    batching = recipe.batching._replace(share=share)
    lane = None
    if inheritance.is_mixed:
        worker = worker_over(recipe, inheritance.lanes, batching)
        if limit is not None:
            worker.dataset.new_limits[inheritance.index] = limit
    else:
        lane = OpenLane.of(recipe, inheritance.lanes[0], limit)
        worker = StreamWorker(lane.stream, batching)
    log = rng.RngLog(0, inheritance.rng_log)
    with rng.Rerun(inheritance.rng).active(), lane.as_its_worker() if lane else as_worker(None):
        worker.open(Goal(recipe.epoch, recipe.setup, inheritance.state, restore=True))
        while worker.is_behind:
            log.run(worker.stream.state.samples, worker.catch_up)
    lane = lane or worker.dataset.open_lanes[inheritance.index]
    lane.stream.effects = None  # From here on, the collator belongs to the mix.
    return lane
