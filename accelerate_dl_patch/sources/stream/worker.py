"""Making batches from one copy of a stream, in a worker or in the training process.

A worker reports its state with every batch. The large parts of that are sent only when they have changed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import get_worker_info

from ...checkpoint.states import WorkerState
from ...errors import CheckpointError, LateMismatchError
from ...messages import warn_inexact
from ...state.effects import SideEffects, is_time_to_look
from ...state.snapshot import Snapshot
from ..common_rng import with_rng_of_rank_zero
from ..contract import Relay
from ..epochs import Reach
from ..replay import SnapshotSchedule, ended_early
from ..share import Share
from ..workers import Note
from .copy import StreamCopy
from .kind import PipeSetup

T = TypeVar("T")

_REMEDY = (
    "Undo the change until the epoch ends. To skip as many steps of the new data as stock does, call "
    'accelerate_dl_patch.apply(on_mismatch="continue").'
)


class Batching(NamedTuple):
    """How a loader turns samples into batches."""

    effects: SideEffects  # with the collator
    is_batched: bool  # False with `batch_size=None`
    share: Share
    snapshot_every: int  # batches


class SeekTarget(NamedTuple):
    """Where a worker has to begin its pass."""

    epoch: int
    setup: PipeSetup | None
    state: WorkerState
    restore: bool  # whether the copy has yet to take on `state.start`
    old_share: Share | None = None  # with which the samples after the snapshot were read, if that was another
    reach: Reach = Reach.AS_STOCK
    is_retry: bool = False  # whether the pass has been open before, and has raised
    may_replay: bool = False  # whether to read from the top, as stock does, if the state turns out not to fit


class Batch(NamedTuple):
    batch: Any
    rows: int | None
    valid_fraction: float | None


class WorkerReport(NamedTuple):
    sizes: tuple[int | None, float | None] | None  # the batch's `rows` and `valid_fraction`; None if there is no batch
    news: WorkerState  # with None for each part that is as in the report before
    carry_over: Snapshot | None


class StreamWorker:
    def __init__(self, stream: StreamCopy, batching: Batching, own_rng: bool = False) -> None:
        self.stream = stream
        self.dataset = stream.dataset
        self._batching = batching
        self._own_rng = own_rng
        self.relay: Relay | None = None  # if the stream shuffles with the training process's global generators
        stream.effects = batching.effects

    def _in_common_order(self, number: int, read: Callable[[], T]) -> T:
        return read() if self.relay is None else with_rng_of_rank_zero(self.relay, number, read)

    def open(self, target: SeekTarget) -> None:
        """Begin a pass at the snapshot before the target. `catch_up` reads the rest of the way."""
        effects = self._batching.effects
        effects.look_again()
        self.stream.own_rng = self._own_rng or get_worker_info() is not None
        self.stream.reach = target.reach
        if target.is_retry:
            target = target._replace(state=self.stream.before_retry(target.state))
        self._in_common_order(0, partial(self.stream.open, target.epoch, target.setup, target.state, target.restore))
        effects.begin_reading()
        self._target = target
        self._batches = 0
        self._schedule = SnapshotSchedule(self._batching.snapshot_every, 0 if target.state.snapshot_at else None)
        self._reported = WorkerState()

    @property
    def is_behind(self) -> bool:
        return self.stream.state.samples < self._target.state.samples and not self.stream.ended

    def catch_up(self) -> None:
        """Read one batch again. It is collated too, because collators draw random numbers."""
        stream = self.stream
        wanted = self._target.state.samples
        share = self._target.old_share or self._batching.share
        try:  # Less than a batch is missing after a short one, which met the end.
            self._read(share, min(wanted - stream.state.samples, share.total))
        except LateMismatchError as error:
            self._replay_instead(error)
            return
        if stream.ended and stream.state.samples < wanted:
            raise ended_early(stream.state.samples, wanted, "samples")
        if self._target.old_share and not self.is_behind:
            stream.take_snapshot()  # A snapshot must be followed by batches of one size only.

    def read(self) -> Batch | None:
        share = self._batching.share
        try:
            return None if self.stream.ended else self._read(share, share.total)
        except LateMismatchError as error:
            self._replay_instead(error)
        return self.read()

    def _replay_instead(self, error: LateMismatchError) -> None:
        target = self._target
        if not target.may_replay or target.state.snapshot is None:
            raise CheckpointError(f"{error} {_REMEDY}") from error
        warn_inexact(f"{error} It is read from its top, and samples may be lost or repeated.", any_rank=True)
        self.open(target._replace(state=WorkerState(target.state.samples, start=target.state.start), is_retry=False))
        share = target.old_share or self._batching.share
        while self.is_behind:
            self.stream.take(min(target.state.samples - self.stream.state.samples, share.total))

    def _read(self, share: Share, count: int) -> Batch | None:
        stream = self.stream
        samples = self._in_common_order(stream.state.samples + 1, partial(stream.take, count))
        if stream.state.head is None and share.pad and not share.drop_last:
            stream.state = stream.state._replace(head=Snapshot(samples))
        is_whole = len(samples) == share.total
        dealt = share.of(samples, () if is_whole else self._padding(instead=samples))
        batch = None if dealt is None else self._batching.effects.read(self._collate, *dealt)
        self._batches += 1
        if is_time_to_look(self._batches):
            self._batching.effects.look_again()
        if self._schedule.count_read() and (is_whole or stream.ended):
            stream.take_snapshot()
            self._schedule.note_snapshot()
        return batch

    def _collate(self, samples: Any, valid_fraction: float | None) -> Batch:
        collate = self._batching.effects.collate
        if self._batching.is_batched:
            return Batch(collate(samples), len(samples), valid_fraction)
        return Batch(collate(samples[0]), None, valid_fraction)

    def _padding(self, instead: list[Any]) -> list[Any]:
        head = self.stream.state.head
        return head.thaw() if head is not None and head.is_whole else instead

    # The tasks of a worker. Each answers with a batch or None, and a `WorkerReport`.

    def open_task(self, target: SeekTarget) -> tuple[None, Note]:
        self.open(target)
        return None, self._report(None)

    def catch_up_task(self, batches: int) -> tuple[None, Note]:
        for _ in range(batches):
            if self.is_behind:
                self.catch_up()
        return None, self._report(None)

    def read_task(self, is_persistent: bool) -> tuple[Any, Note]:
        was_over = self.stream.ended
        read = self.read()
        has_just_ended = self.stream.ended and not was_over
        carry_over = self.stream.carry_over() if is_persistent and has_just_ended else None
        return read and read.batch, self._report(read, carry_over)

    def _report(self, read: Batch | None, carry_over: Snapshot | None = None) -> Note:
        old = self._reported
        new = self._reported = self.stream.state
        news = WorkerState(
            samples=new.samples,
            snapshot_at=new.snapshot_at,
            snapshot=new.snapshot.without(old.snapshot) if new.snapshot and new.snapshot is not old.snapshot else None,
            head=None if new.head is old.head else new.head,
            start=None if new.start is old.start else new.start,
        )
        return Note(WorkerReport(None if read is None else (read.rows, read.valid_fraction), news, carry_over))


def updated(state: WorkerState, news: WorkerState) -> WorkerState:
    """A worker's state after a report from it."""
    snapshot = news.snapshot.rejoin(state.snapshot) if news.snapshot else state.snapshot
    return WorkerState(news.samples, news.snapshot_at, snapshot, news.head or state.head, news.start or state.start)
