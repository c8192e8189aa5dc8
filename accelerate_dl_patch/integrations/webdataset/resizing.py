"""Finishing an epoch with other ranks, workers or batch sizes: which samples are left, and how to start on them.

A worker's state names all that it had left at one moment: its shuffle buffers, the rest of its shard, and its later
shards. States are rare, so each batch in between says where its samples lay. Taking those out of the latest state
gives what is left after any batch, and nothing has to be replayed.

The ranges that a rank is dealt go to its workers in turn. Each worker gets the state of a sweep that has read nothing
yet, and that has those ranges in place of its own shards. From there on, it is saved and resumed like any other.
"""

import copy
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from ...checkpoint.remainder import Remainder, ShardRanges, in_turns, pack_ranges, unpack_ranges
from ...errors import IncompatibleError
from ...state import rng
from .plan import PipelinePlan, is_shuffle, name_of
from .shards import shards_of_worker
from .state import (
    BEFORE_ALL_SHARDS,
    NO_HEADER,
    LoaderState,
    PipelineCarryOver,
    PipelineState,
    RepeatState,
    ShuffleState,
    Span,
    SweepState,
    pack_generator,
    pack_spans,
    unpack_spans,
)
from .worker import BatchReport

UNKNOWN = "the WebDataset has shards, stages or a loader with which it does not resume by offset"
_NO_OFFSETS = (
    "the WebDataset could only be replayed at that point, because a shard is compressed or damaged, or a function of "
    "the script keeps state or draws random numbers before a shuffle"
)
_CHANGED_IN_WORKER = "the WebDataset's workers had other shards or stages than the training process"
_AT_THE_TOP = RepeatState(sweeps_done=0, items=0)


def check_resizable(loader: Any, plan: PipelinePlan) -> None:
    """Raises `IncompatibleError` unless an epoch of the script's loader is every shard once."""
    from webdataset.utils import pytorch_worker_info

    stages = [name_of(stage) for stage in plan.shard_stages]
    _, world, _, _ = pytorch_worker_info()
    if "ResampledShards" in stages:
        raise IncompatibleError("the WebDataset draws its shards at random")
    if any(getattr(pipeline, "repetitions", 1) != 1 for pipeline in (loader, plan.dataset)):
        raise IncompatibleError("the WebDataset's epoch is set by with_epoch or repeat")
    if len(plan.shard_indices) < len(plan.urls):
        raise IncompatibleError("the WebDataset lists a shard more than once")
    if world > 1 and "split_by_node" not in stages:
        raise IncompatibleError("the WebDataset is not split by split_by_node")


def state_for(remainder: Remainder, plan: PipelinePlan, workers: int, epochs: list[int], seed: str) -> LoaderState:
    """`epochs` is what the stages that count them have to hold. All seeds are fixed here, so that a resume has them."""
    seeds = random.Random(seed)
    carry_over = PipelineCarryOver(epochs, generators=[], rng=None)
    states = []
    for worker in range(workers):
        sweep = _sweep_over(list(remainder.ranges[worker::workers]), plan, seeds)
        states.append(PipelineState(plan.summary, carry_over, _AT_THE_TOP, sweep))
    seeding = rng.generator_bytes(torch.Generator().manual_seed(seeds.getrandbits(60)))
    return LoaderState(tuple(states), seeding, _AT_THE_TOP)


def refitted(saved: LoaderState, plan: PipelinePlan, epochs: list[int]) -> LoaderState:
    """The same place, with each worker's shards spelled out, so that a process with another number can read them."""
    states = []
    for worker, state in enumerate(saved.workers):
        sweep = state.sweep
        if sweep is not None and sweep.ranges is None:
            shards = shards_of_worker(plan, sweep.shard_seeds, worker, len(saved.workers))
            sweep = replace(sweep, ranges=pack_ranges(shards))
        carry_over = PipelineCarryOver(epochs, generators=[], rng=state.carry_over.rng)
        states.append(replace(state, carry_over=carry_over, sweep=sweep))
    return replace(saved, workers=tuple(states))


def _sweep_over(share: list[ShardRanges], plan: PipelinePlan, seeds: random.Random) -> SweepState:
    generators = [random.Random(seeds.getrandbits(60)) for stage in plan.sample_stages if is_shuffle(stage)]
    return SweepState(
        shard_seeds=[],
        tar=BEFORE_ALL_SHARDS,
        shuffles=tuple(ShuffleState(b"", pack_generator(generator), draining=False) for generator in generators),
        rng_before_held=rng.seeded(seeds.getrandbits(60)) if plan.batcher is not None else None,
        ranges=pack_ranges(share),
    )


class _Account(NamedTuple):
    """What is known of one worker."""

    state: PipelineState | None = None  # its latest; None before its first batch
    given: tuple[bytes, ...] = ()  # the packed spans of each batch since
    is_lost: bool = False  # whether a state was due and did not come, or a sample had no span


class ConsumedRanges:
    """One pass's accounts. `plan` is that of the training process. None are kept for a loader that cannot resize."""

    def __init__(self, loader: Any, plan: PipelinePlan, workers: int, saved: LoaderState | None) -> None:
        self._plan = _with_own_shard_list(plan)
        self._incompatibility: str | None = None
        try:
            check_resizable(loader, plan)
        except IncompatibleError as error:
            self._incompatibility = str(error)
        self._accounts = [_Account()] * workers
        if saved is not None and saved.repeat is not None:
            self._accounts = [_Account(state) for state in saved.workers]
        self._seeds: list[Any] = []  # of the first worker to report
        self._queues: dict[tuple[int, str], list[ShardRanges]] = {}  # Ordering many shards takes a while.

    def give_up(self) -> None:
        """A function in the training process has turned out to keep state."""
        self._incompatibility = self._incompatibility or _NO_OFFSETS

    def note(self, report: BatchReport) -> None:
        if self._incompatibility is not None:
            return
        self._seeds = self._seeds or report.shard_seeds or []
        account = self._accounts[report.worker]
        if report.state is not None:
            account = _Account(report.state)
        elif report.given is None or account.is_lost:
            account = _Account(is_lost=True)
        else:
            account = _Account(account.state, (*account.given, report.given))
        self._accounts[report.worker] = account

    def remainder_later(self) -> Callable[[], Remainder]:
        return partial(self._remainder, tuple(self._accounts))

    def _remainder(self, accounts: tuple[_Account, ...]) -> Remainder:
        shard_list = self._plan.shard_list
        if self._incompatibility is not None:
            return Remainder(shard_list, incompatibility=self._incompatibility)
        try:
            queues = [self._left_to(worker, account) for worker, account in enumerate(accounts)]
        except IncompatibleError as error:
            return Remainder(shard_list, incompatibility=str(error))
        return Remainder(shard_list, tuple(in_turns(queues)))

    def _left_to(self, worker: int, account: _Account) -> list[ShardRanges]:
        state = account.state
        if account.is_lost or not (state or self._seeds):
            raise IncompatibleError(_NO_OFFSETS)
        if state is None:
            # A seed that differs from worker to worker is one from the clock, and then any other is as good.
            return self._queue(worker, self._seeds)
        if state.summary != self._plan.summary:
            raise IncompatibleError(_CHANGED_IN_WORKER)
        if state.sweep is None:
            return []
        share = state.sweep.ranges
        queue = self._queue(worker, state.sweep.shard_seeds) if share is None else list(unpack_ranges(share))
        return _left_after(state.sweep, queue, unpack_spans(b"".join(account.given)))

    def _queue(self, worker: int, seeds: list[Any]) -> list[ShardRanges]:
        """The shards that a worker began the epoch with."""
        key = (worker, repr(seeds))
        if key not in self._queues:
            self._queues[key] = shards_of_worker(self._plan, seeds, worker, len(self._accounts))
        return self._queues[key]


def _with_own_shard_list(plan: PipelinePlan) -> PipelinePlan:
    """The script may change its list for the next epoch before it saves this one."""
    shard_list = copy.copy(plan.shard_stages[0])
    shard_list.urls = list(shard_list.urls)
    return replace(plan, shard_stages=[shard_list, *plan.shard_stages[1:]])


def _left_after(sweep: SweepState, queue: list[ShardRanges], given: list[Span]) -> list[ShardRanges]:
    """What `sweep` had left of `queue`, without the samples `given` since. Begun shards come first."""
    unread = [] if sweep.tar.ended else queue[sweep.tar.shards_done :]
    spans = [span for shuffle in sweep.shuffles for span in unpack_spans(shuffle.spans)]
    if sweep.tar.rest is not None:
        (rest,) = unpack_spans(sweep.tar.rest)
        if not unread or unread[0].shard != rest.shard:
            raise IncompatibleError(_CHANGED_IN_WORKER)
        current = unread.pop(0)
        spans += rest.and_later(unpack_spans(current.byte_ranges or b""))
    for entry in unread:
        spans += unpack_spans(entry.byte_ranges or b"")

    left = _by_shard(spans)
    gone = _by_shard(given)
    whole = []
    for shard, byte_ranges in unread:
        if byte_ranges is None and shard in gone:  # It has been begun since the state.
            size = gone[shard][0].shard_size
            left[shard] = [Span(shard, size, 0, size, NO_HEADER)]
        elif byte_ranges is None:
            whole.append(ShardRanges(shard))
    begun = []
    for shard, shard_spans in left.items():
        still_left = _without(_joined(shard_spans), gone[shard])
        if still_left:
            begun.append(ShardRanges(shard, pack_spans(still_left)))
    return begun + whole


def _by_shard(spans: list[Span]) -> defaultdict[int, list[Span]]:
    """Each shard's spans, from front to back."""
    found = defaultdict(list)
    for span in sorted(spans):
        found[span.shard].append(span)
    return found


def _joined(spans: list[Span]) -> list[Span]:
    joined: list[Span] = []
    for span in spans:
        if joined and joined[-1].stop == span.start:
            joined[-1] = joined[-1]._replace(stop=span.stop)
        else:
            joined.append(span)
    return joined


def _without(spans: list[Span], holes: list[Span]) -> list[Span]:
    """Both lists are sorted, and each hole lies inside one of the spans."""
    waiting = holes[::-1]
    kept = []
    for span in spans:
        while waiting and waiting[-1].start < span.stop:
            hole = waiting.pop()
            kept.append(span._replace(stop=hole.start))
            span = span._replace(start=hole.stop, header=NO_HEADER)
        kept.append(span)
    return [span for span in kept if span.start < span.stop]
