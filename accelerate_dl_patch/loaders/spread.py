"""The two ways in which a loader's batches reach the ranks, and the feed that each gives a pass.

A `Spread` lives as long as its loader, and a `Feed` for one pass. The loop knows only those two, and no rank.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

from accelerate.state import GradientState, PartialState
from torch.utils.data import default_collate

from ..batches import copied, unstrided
from ..checkpoint.files import digest
from ..checkpoint.layout import BY_THE_DATA, DISPATCHED, Layout
from ..errors import RankError
from ..messages import warn_once
from ..process import process_count
from ..ranks.balance import Shard
from ..ranks.board import current_board
from ..ranks.channel import Inbox, Outbox
from ..ranks.dispatch import Receiver, Sender, SoleReader
from ..ranks.feed import Feed, Lookahead
from ..ranks.identity import LoaderIdentity
from ..ranks.peers import ENTER_THE_LOOP, MOST_QUIET_STEPS
from ..ranks.regroup import Regrouper
from ..ranks.rendezvous import Call, Rendezvous, script_rendezvous
from ..ranks.split import Outlook, SplitFeed
from ..ranks.transport import Transport, connected, connected_if_possible
from ..sources.contract import Source
from ..sources.workers import pinner_for_thread
from .passes import Pass, Plan


class Spread(Protocol):
    identity: LoaderIdentity

    def layout(self, source: Source) -> Layout: ...

    def feed(self, source: Source, lookahead: Lookahead, plan: Plan, drop_last: bool) -> Feed: ...

    def keeps_ranks_in_step(self) -> bool:
        """Whether all ranks that train on this loader are at the same step of it."""

    def common_seed(self) -> Callable[[int], int] | None:
        return None

    def compare_orders(self, current: Pass) -> None:
        """Warn if the ranks lose samples between them."""
        return


class Lengths(NamedTuple):
    """In batches, as of `prepare`."""

    own: int
    evened_out: int  # the steps that all ranks take


def _rendezvous_of_all(identity: LoaderIdentity) -> Rendezvous:
    """For a pass that needs all ranks on stock too."""
    rendezvous = identity.rendezvous_of_all()
    if rendezvous is None:
        raise RankError(
            "This back end has no store, and the ranks cannot reach one on rank 0. Set MASTER_ADDR to an address of "
            "rank 0's machine."
        )
    return rendezvous


@dataclass
class EachReads(Spread):
    talks: bool = False  # whether the ranks may wait for each other; not with `even_batches=False`
    identity: LoaderIdentity = field(default_factory=LoaderIdentity)
    lengths: Lengths | None = None  # of parts that `prepare` has found to be split

    def layout(self, source: Source) -> Layout:
        return source.layout()

    def keeps_ranks_in_step(self) -> bool:
        return self.talks and not self.identity.has_been_in_other_thread

    def feed(self, source: Source, lookahead: Lookahead, plan: Plan, drop_last: bool) -> Feed:
        if process_count() == 1:
            return Feed(lookahead)
        self.identity.note_pass()
        if not self.talks:
            return Feed(lookahead)
        layout = source.layout()
        if layout.mode == BY_THE_DATA:
            return self._split_feed(source, lookahead, plan, layout, drop_last)
        skips_by_reading = plan.advance > 0 and not source.traits.jumps
        replays = skips_by_reading or (plan.seek and _seeks_by_reading(source, plan))
        return Feed(lookahead, self._waiting_room() if replays else None)

    def _waiting_room(self) -> Transport | None:
        """Without one, the ranks wait for each other's replays in the model, as on stock."""
        rendezvous = script_rendezvous()
        if rendezvous is None or self.identity.is_in_other_thread:
            return None
        if rendezvous.invite(Call(self.identity.origin.line, ENTER_THE_LOOP, "replay")) is None:
            return None
        return connected_if_possible(rendezvous)

    def _split_feed(self, source: Source, lookahead: Lookahead, plan: Plan, layout: Layout, drop_last: bool) -> Feed:
        # Reading further ahead hides the wait, but without workers it would reorder the random draws.
        depth = 2 if drop_last and getattr(source.loader, "num_workers", None) else 1
        length = len(source.loader) if source.traits.jumps and plan.advance and not plan.seek else None
        shard = Shard(layout.rank, process_count(), drop_last, depth, length)
        return SplitFeed(lookahead, self.identity, shard, _outlook(source, plan, drop_last))

    def common_seed(self) -> Callable[[int], int] | None:
        return self._seed_of_rank_zero if self.talks and process_count() > 1 else None

    def _seed_of_rank_zero(self, seed: int) -> int:
        return _rendezvous_of_all(self.identity).require("begin the DataPipe's epoch", seed, itemgetter(0))

    def compare_orders(self, current: Pass) -> None:
        """Each rank looks at its neighbours' notes after leaving its own, so the later of two sees a difference."""
        order = current.reader and current.reader.facts.shared_order
        board = None if order is None else current_board()
        if board is None:
            return
        topic = f"{self.identity.name} order"
        name = f"{current.epoch} {current.number}"  # An epoch that is broken off does not move the count of epochs.
        board.announce(topic, (name, digest(order)))
        with suppress(RuntimeError):  # The rank that holds the store may have finished and left.
            notes = filter(None, (status.notes.get(topic) for status in board.neighbours()))
            differs = any(of == name and theirs != digest(order) for of, theirs in notes)
            if not differs:
                return
            warn_once(
                "The ranks go through the data in different orders, so in each epoch some samples are lost and others "
                "repeated. Seed the shuffle alike on all ranks. If each rank is meant to read data of its own, prepare "
                "accelerate_dl_patch.already_sharded(loader).",
                any_rank=True,
            )


def _outlook(source: Source, plan: Plan, drop_last: bool) -> Outlook:
    position = plan.position
    if position is None or not position.is_mid_epoch:
        window = getattr(GradientState(), "num_steps", 1) or 1
        return Outlook(plan.advance > 0, plan.advance, max(window, position.window if position else 0))
    had_run_short = position.needs_others or position.rebalanced
    may_run_out = bool(had_run_short or drop_last or position.window > 1)
    goes_straight_there = plan.seek and not plan.advance and not _seeks_by_reading(source, plan)
    # Without `seek`, the script skips by `continue`, in steps that have no collective.
    return Outlook(may_run_out or not goes_straight_there, plan.advance, MOST_QUIET_STEPS if position.trains else 1)


def _seeks_by_reading(source: Source, plan: Plan) -> bool:
    return not source.traits.seeks or (plan.position is not None and plan.position.lacks_samples)


@dataclass
class RankZeroReads(Spread):
    processes: int
    rank: int
    replicas: int  # neighbouring ranks that work on one batch
    split_batches: bool
    slice_fn: Callable[..., Any] | None  # None for Accelerate's own
    identity: LoaderIdentity = field(default_factory=lambda: LoaderIdentity(DISPATCHED))

    def keeps_ranks_in_step(self) -> bool:
        return not self.identity.has_been_in_other_thread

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
        self.identity.note_pass()
        if self.processes != process_count():
            raise RankError(
                "Dispatching batches needs torch.distributed, which this backend has not set up. "
                "Pass dispatch_batches=False, or split the stream with accelerate_dl_patch.shard()."
            )
        transport = None
        if self.processes > 1:
            rendezvous = _rendezvous_of_all(self.identity)
            rendezvous.require(ENTER_THE_LOOP, combine=len)
            transport = connected(rendezvous)
        return self._feed_over(transport, source, lookahead, drop_last)

    def _feed_over(self, transport: Transport | None, source: Source, lookahead: Lookahead, drop_last: bool) -> Feed:
        """Stock hands out copies. A script may edit or keep them, and a stream may use its buffers again."""
        pin = pinner_for_thread(source.loader)
        stays_on_cpu = PartialState().device.type == "cpu"
        if transport is not None and transport.rank > 0:
            return Receiver(lookahead, Inbox(transport, pin or (copied if stays_on_cpu else None)))
        detach_own = None
        if getattr(source.loader, "num_workers", None):
            detach_own = copied if stays_on_cpu and pin is None else unstrided
        elif getattr(source.loader, "collate_fn", None) is not default_collate:  # which stacks into new memory
            lookahead.detach = copied  # Pinning makes no copy of a buffer that the stream has pinned itself.
        if transport is None and self.slice_fn is None and detach_own is None:
            return SoleReader(lookahead)
        regrouper = Regrouper(self.world, self.split_batches, self.slice_fn)
        outbox = None if transport is None else Outbox(transport, self.replicas)
        return Sender(lookahead, outbox, self.per_step, drop_last, regrouper, detach_own)
