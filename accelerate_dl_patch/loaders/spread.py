"""The two ways in which a loader's batches reach the ranks, and the feed that each gives a pass.

A `Spread` lives as long as its loader, and a `Feed` for one pass. The loop knows only those two, and no rank.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ..checkpoint.layout import BY_THE_DATA, DISPATCHED, Layout
from ..errors import RankError
from ..messages import warn_once
from ..process import process_count
from ..ranks.balance import Balancer
from ..ranks.channel import Channel
from ..ranks.company import ENTER_THE_LOOP, Company
from ..ranks.dispatch import Receiver, Sender
from ..ranks.feed import Feed
from ..ranks.lookahead import Lookahead
from ..ranks.meetings import Meetings
from ..ranks.regroup import Regrouper
from ..sources.contract import Source
from ..sources.workers import pinner
from .passes import Pass, Plan

_WAIT_FOR_REPLAYERS = 5.0  # seconds


class Spread(Protocol):
    def layout(self, source: Source) -> Layout: ...

    def feed(self, source: Source, lookahead: Lookahead, plan: Plan, drop_last: bool) -> Feed: ...

    def common_seed(self) -> Callable[[int], int] | None:
        return None

    def compare_orders(self, current: Pass) -> None:
        """Warn if the ranks lose samples between them."""
        return


def _name_among_ranks() -> str | None:
    return Meetings.current().name_loader() if process_count() > 1 else None


@dataclass
class EachReads(Spread):
    talks: bool = False  # whether the ranks may wait for each other; not with `even_batches=False`
    name: str | None = field(default_factory=_name_among_ranks)

    def layout(self, source: Source) -> Layout:
        return source.layout()

    def feed(self, source: Source, lookahead: Lookahead, plan: Plan, drop_last: bool) -> Feed:
        if not self.talks or process_count() == 1:
            return Feed(lookahead)
        layout = source.layout()
        if layout.mode == BY_THE_DATA:
            return self._balancer(source, lookahead, plan, layout, drop_last)
        replays = (plan.advance and not source.jumps) or (plan.seek and not source.seeks)
        waiting_room = None
        if replays:
            all_have_come = Meetings.current().offer(f"{self.name}/replay", _WAIT_FOR_REPLAYERS)
            if all_have_come:
                with suppress(RankError):  # Without gloo they wait in the model, as on stock.
                    waiting_room = Channel.after_meeting()
        return Feed(lookahead, waiting_room)

    def _balancer(self, source: Source, lookahead: Lookahead, plan: Plan, layout: Layout, drop_last: bool) -> Feed:
        may_start_dry = plan.resume is not None and plan.first_step > 0 and plan.resume.position.traded is not False
        company = Company(str(self.name), is_needed=bool(plan.advance) or may_start_dry)
        # Reading further ahead hides the wait, but without workers it would reorder the random draws.
        depth = 2 if drop_last and getattr(source.loader, "num_workers", None) else 1
        length = len(source.loader) if source.jumps and plan.advance and not plan.seek else None
        return Balancer(lookahead, company, layout.rank, drop_last, depth, length)

    def common_seed(self) -> Callable[[int], int] | None:
        return _seed_of_rank_zero if self.talks and process_count() > 1 else None

    def compare_orders(self, current: Pass) -> None:
        order = current.reader and current.reader.shared_order
        if order is None or process_count() == 1:
            return
        if not Meetings.current().agrees(f"{self.name}/{current.epoch}", order):
            warn_once(
                "The ranks go through the data in different orders, so in each epoch some samples are lost and others "
                "repeated. Seed the shuffle alike on all ranks. A sampler that draws from the global generator needs "
                "one of its own, because work on one rank alone moves the global one.",
                any_rank=True,
            )


def _seed_of_rank_zero(seed: int) -> int:
    meetings = Meetings.current()
    meetings.require(ENTER_THE_LOOP)
    return int(meetings.gather_text(str(seed))[0])


@dataclass
class RankZeroReads(Spread):
    processes: int
    rank: int
    replicas: int  # neighbouring ranks that work on one batch
    split_batches: bool
    slice_fn: Callable[..., Any] | None  # None for Accelerate's own

    @property
    def world(self) -> int:
        return self.processes // self.replicas

    @property
    def per_step(self) -> int:
        """Batches that rank 0 reads for one step."""
        return 1 if self.split_batches else self.world

    def layout(self, source: Source) -> Layout:
        own = source.layout()
        return replace(own, mode=DISPATCHED, world=self.world, rank=self.rank, split_batches=self.split_batches)

    def feed(self, source: Source, lookahead: Lookahead, plan: Plan, drop_last: bool) -> Feed:
        if self.processes != process_count():
            raise RankError(
                "Dispatching batches needs torch.distributed, which this backend has not set up. "
                "Pass dispatch_batches=False, or split the stream with accelerate_dl_patch.shard()."
            )
        channel = Channel.meet(ENTER_THE_LOOP) if self.processes > 1 else None
        if channel is not None and channel.rank > 0:
            return Receiver(lookahead, channel, pinner(source.loader))
        regrouper = Regrouper(self.world, self.split_batches, self.slice_fn)
        return Sender(lookahead, channel, self.replicas, self.per_step, drop_last, regrouper)
