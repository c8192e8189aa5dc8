"""One pass over a stream: its workers take turns, and each batch comes with the state of all of them.

A resume opens each worker at its snapshot, lets it read up to the position, and goes on with the one whose turn it was.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, cycle, islice
from typing import Any

from ...batches import fingerprint
from ...checkpoint.encoding import is_loadable
from ...checkpoint.states import Snapshots, StreamCursor, StreamStart, WorkerState
from ...messages import warn_once
from ...state import rng
from ...state.snapshot import Snapshot
from ..contract import Collector, Item, PassFacts, Reader
from ..replay import repeated_reads
from ..workers import Task
from .worker import SeekTarget, StreamWorker, WorkerReport, updated

WorkerCall = tuple[int, str, Any]  # a worker's number, a task of `StreamWorker`, and its argument
Calls = Generator[WorkerCall, None, None]
RunTasks = Callable[[Calls], Generator[Any, None, None]]  # It replies in order.
_StreamMark = tuple[tuple[WorkerState, ...], int]  # each worker's state, and whose turn it is
# Not a bound method, because a cycle would keep persistent workers alive after their loader has gone.
_Read = Callable[["StreamReader"], Generator[Item, None, None]]

_CATCH_UP_BATCHES = 8  # per task, so that the progress bar moves and the loader's timeout holds


def routed(calls: Iterator[WorkerCall], processes: int, are_virtual: bool) -> Generator[Task, None, None]:
    """torch hands tasks to its processes strictly in turn, so those that a call is not meant for get None."""
    turn = 0
    for number, name, argument in calls:
        yield from [None] * ((number - turn) % processes)
        yield ("task", number, name, argument) if are_virtual else (name, argument)
        turn = number + 1


def _calls(targets: list[SeekTarget], rounds: int, turns: Iterator[int], is_persistent: bool) -> Calls:
    """Not a method, because persistent workers keep it, and a cycle would keep them alive."""
    for number, target in enumerate(targets):
        yield number, "open_task", target
    for number in list(range(len(targets))) * rounds:
        yield number, "catch_up_task", _CATCH_UP_BATCHES
    for number in turns:
        yield number, "read_task", is_persistent


class StreamReader(Reader):
    """The source says who reads, by calling `read_here` or `read_through`."""

    def __init__(
        self,
        start: StreamStart,
        targets: list[SeekTarget],
        template: StreamCursor,
        per_batch: int,
        log: rng.RngLog,
        facts: PassFacts,
        seeks: bool,
    ) -> None:
        """`template` gives the first turn, and what this pass's cursors say of other hardware."""
        self._start = start
        self._targets = targets
        self._template = template
        self._log = log
        self.cursor = (tuple(target.state for target in targets), template.turn)
        self.collector: Collector | None = None
        self.on_catching_up: Callable[[bool], None] | None = None
        self.on_end: Callable[[Snapshots], None] | None = None
        self.starts: Snapshots = ()  # that workers which have to be replaced had inherited from the epoch before
        self._per_batch = per_batch
        self._seeks = seeks
        self._turn = template.turn
        self._has_opened = False
        self._rng_at_opening: rng.RngState | None = None
        self.facts = replace(facts, replays=self._replays(targets))

    def _size_in(self, target: SeekTarget) -> int:
        return target.old_share.total if target.old_share else self._per_batch

    def _replays(self, targets: list[SeekTarget]) -> bool:
        return any(each.state.samples >= self._size_in(each) and each.state.snapshot is None for each in targets)

    @property
    def _batches_behind(self) -> int:
        behind = (-((each.state.snapshot_at - each.state.samples) // self._size_in(each)) for each in self._targets)
        return max(behind, default=0)

    def read_here(self, worker: StreamWorker, pin: Callable[[Any], Any] | None) -> None:
        """With a single worker, which shares the training process's generators."""
        self._read: _Read = partial(StreamReader._from_here, worker=worker, pin=pin)
        self.items = self._read(self)

    def read_through(self, run: RunTasks, is_persistent: bool) -> None:
        self._read = partial(StreamReader._from_workers, run=run, is_persistent=is_persistent)
        self.items = self._read(self)

    def reopen(self, cursor: _StreamMark) -> bool:
        states, turn = cursor
        targets = [self._target_at(number, state) for number, state in enumerate(states)]
        has_state = self._seeks or any(state.snapshot for state in states)
        if not has_state or self._replays(targets):
            return False
        self._targets = targets
        self._turn = turn
        self._log.take_back_failure()
        self.items = self._read(self)
        return True

    def _target_at(self, number: int, state: WorkerState) -> SeekTarget:
        target = self._targets[number]
        if state.start is None and number < len(self.starts):
            state = state._replace(start=self.starts[number])
        old_share = target.old_share if state.snapshot is target.state.snapshot else None
        return target._replace(state=state, restore=True, old_share=old_share, is_retry=True)

    def _from_here(self, worker: StreamWorker, pin: Callable[[Any], Any] | None) -> Generator[Item, None, None]:
        stream = worker.stream
        was_open = self._rng_at_opening
        self._rng_at_opening = was_open or rng.capture()
        with rng.Timeline(was_open).active() if was_open else nullcontext():
            worker.open(self._targets[0])
            for _ in repeated_reads(self._batches_behind, "batch", self.facts.replays):
                self._log.run(stream.state.samples, worker.catch_up)
        self._note_opening(((stream.state,), 0))
        while (read := self._log.run(stream.state.samples, worker.read)) is not None:
            yield Item(pin(read.batch) if pin else read.batch, read.rows, read.valid_fraction, ((stream.state,), 0))

    def _from_workers(self, run: RunTasks, is_persistent: bool) -> Generator[Item, None, None]:
        count = len(self._targets)
        if not count:  # More ranks have come than there are logical shards.
            return
        rounds = -(-self._batches_behind // _CATCH_UP_BATCHES)
        unit = f"{_CATCH_UP_BATCHES * count} batches"
        replies = run(_calls(self._targets, rounds, self._turns(), is_persistent))
        try:
            states = [WorkerState()] * count
            for _ in chain(["opening"], repeated_reads(rounds, unit, self.facts.replays)):
                states = [updated(state, next(replies)[1].content.news) for state in states]
            self._note_opening((tuple(states), self._turn))
            yield from self._batches(replies, states)
        finally:
            replies.close()

    def _note_opening(self, cursor: _StreamMark) -> None:
        """The workers' own states are fuller than their targets. A retry opens them further on."""
        if not self._has_opened:
            self.cursor = cursor
        self._has_opened = True

    def _turns(self) -> Iterator[int]:
        return islice(cycle(range(len(self._targets))), self._turn, None)

    def _batches(self, replies: Iterator[Any], states: list[WorkerState]) -> Iterator[Item]:
        count = len(states)
        handed_out = tuple(states)  # `states` also knows of the reads that met a worker's end.
        carry_overs: list[Snapshot | None] = [None] * count
        running = set(range(count))
        to_compare = 2 * count if count > 1 and self._template.shards is None else 0
        checksums: list[int] = []
        for number, (batch, note) in zip(self._turns(), replies, strict=False):
            report: WorkerReport = note.content
            states[number] = updated(states[number], report.news)
            carry_overs[number] = report.carry_over or carry_overs[number]
            if report.sizes is not None:
                if len(checksums) < to_compare:
                    checksums.append(fingerprint(batch))
                    _warn_if_repeated(checksums, count)
                handed_out = (*handed_out[:number], states[number], *handed_out[number + 1 :])
                yield Item(batch, *report.sizes, (handed_out, (number + 1) % count))
                continue
            running.discard(number)
            if not running:
                break
        if self.on_end is not None:
            self.on_end(tuple(carry_overs))

    def complete(self, cursor: _StreamMark) -> tuple[StreamStart, StreamCursor]:
        states, turn = cursor
        return self._start, replace(
            self._template,
            samples=sum(state.samples for state in states),
            workers=tuple(state._replace(head=_storable(state.head)) for state in states),
            turn=turn,
            rng_log=self._log.since(states[0].snapshot_at) if states else [],
        )

    def caught_up(self, precisely: bool) -> None:
        if self.on_catching_up is not None:
            self.on_catching_up(precisely)


def _warn_if_repeated(checksums: list[int], workers: int) -> None:
    """Given those of a pass's first batches. Two rounds tell repeats from batches that only look alike."""
    first, second = set(checksums[:workers]), set(checksums[workers:])
    is_same_in_all_workers = len(checksums) == 2 * workers and len(first) == len(second) == 1
    if is_same_in_all_workers and first != second:
        warn_once(
            f"All {workers} workers of this stream yield the same samples, so an epoch has each of them {workers} "
            "times. Split the stream with torch.utils.data.get_worker_info(), or use one worker at most."
        )


def _storable(head: Snapshot | None) -> Snapshot | None:
    if head is None or is_loadable(head):
        return head
    warn_once(
        "The samples that pad this stream's last batch cannot be stored, so a resumed epoch is padded with others. "
        "No real sample is affected. Pass their classes to torch.serialization.add_safe_globals to store them."
    )
    return None
