"""Ranks that read their own shards of unknown lengths, and still take the same number of steps.

After each step a rank reports how many batches it holds, and trains while the reports travel. It waits for them
only if it cannot tell from its own batches whether another step follows. A rank that has run out is sent the others'
spare batches. All this happens only while the ranks are in the loop together: see `split.py`.
"""

from typing import Any, NamedTuple

from ..errors import RankError
from ..messages import inform
from ..sources.contract import Item
from . import wire
from .failure import Failure
from .feed import Lookahead, Step
from .transport import Messenger, Poll, Transport


class Shard(NamedTuple):
    """This rank's part of the data, and how it is read."""

    number: int  # among the data-parallel ranks
    ranks: int  # processes
    drop_last: bool
    depth: int  # how many batches are read beyond the current one
    length: int | None  # in batches, if they can be skipped by index


class _Supply(NamedTuple):
    serial: int
    shard: int
    held: int
    exhausted: int
    failed: int
    samples: int


def source_shards(held: list[int]) -> list[tuple[int, bool]]:
    """For each shard, which one its next batch comes from, and whether that is only a copy to pad the step."""
    spare = [max(count - 1, 0) for count in held]
    plan = []
    for shard, count in enumerate(held):
        if count:
            plan.append((shard, False))
            continue
        richest = max(range(len(held)), key=lambda other: (spare[other], held[other]))
        plan.append((richest, not spare[richest]))
        if spare[richest]:
            spare[richest] -= 1
    return plan


def peers_of(rank: int, shards: list[int]) -> list[int]:
    """One rank for each shard, with the place that `rank` has in its model-parallel group."""
    groups: dict[int, list[int]] = {}
    for each, shard in enumerate(shards):
        groups.setdefault(shard, []).append(each)
    place = groups[shards[rank]].index(rank)
    return [ranks[place] for ranks in groups.values()]


class Balancer:
    """For ranks that have all just met."""

    def __init__(self, lookahead: Lookahead, transport: Transport, shard: Shard) -> None:
        self.lookahead = lookahead
        self.rebalanced = False
        self.transfers: dict[int, Item] = {}  # of the latest rebalancing, by the shard that got each
        self._transport = transport
        self._shard = shard.number
        self._drop_last = shard.drop_last
        self._depth = shard.depth
        self._length = shard.length
        self._messenger = Messenger(transport)
        self._poll = Poll(transport, len(_Supply._fields))
        self._serial = transport.rendezvous.held << 32
        self._reports: list[_Supply] = []
        self._peers: list[int] = []

    def _offer(self) -> None:
        ahead = self.lookahead
        self._serial += 1
        failed = ahead.error is not None
        samples = sum(item.rows or 0 for item in ahead.items)
        self._poll.offer(_Supply(self._serial, self._shard, len(ahead.items), ahead.exhausted, failed, samples))

    def _collect(self) -> list[_Supply]:
        if self._poll.is_pending:
            # The first report comes after a replay, which takes as long as it takes.
            self._reports = [_Supply(*row) for row in self._poll.collect(bounded=bool(self._peers))]
            if any(report.serial != self._serial for report in self._reports):
                raise RankError("The ranks are at different steps of a loader. Leave its loop on all ranks together.")
            self._peers = self._peers or peers_of(self._transport.rank, [report.shard for report in self._reports])
        return self._reports

    def _settle(self) -> list[int] | None:
        """What each shard holds, once a whole step is held or all are exhausted. None after an error."""
        while not any(report.failed for report in self._collect()):
            held = [self._reports[rank].held for rank in self._peers]
            live = sum(not self._reports[rank].exhausted for rank in self._peers)
            if sum(held) >= len(held) or not live:
                return held
            self.lookahead.fill(len(self.lookahead.items) - (sum(held) - len(held)) // live)
            self._offer()
        return None

    def _makes_step(self, held: list[int]) -> bool:
        if self._drop_last and 0 < sum(held) < len(held):
            samples = sum(self._reports[rank].samples for rank in self._peers)
            left = f"{sum(held)} batches"
            if samples:
                left += f" ({samples} samples)"
            inform(f"drop_last: {left} were left at the end of the epoch, too few for a step on {len(held)} ranks.")
        return sum(held) >= (len(held) if self._drop_last else 1)

    def jump(self, steps: int) -> bool:
        fits = not self.lookahead.items and not self.lookahead.has_taken and steps < (self._length or 0)
        return self._transport.exchange(fits, all) and self.lookahead.jump(steps)

    def discard(self) -> bool:
        return self._step_together(deliver=False) is not None

    def step(self) -> Step | None:
        self._messenger.count_step()
        return self._step_together(deliver=True)

    def may_run_out(self) -> bool:
        """False if every rank is known to have a batch for the next step. This does not wait to find out."""
        rows = self._poll.peek()
        return rows is None or not all(_Supply(*row).held for row in rows)

    def finish_reports(self) -> None:
        self._collect()

    def close(self) -> None:
        self._messenger.close()

    def _step_together(self, deliver: bool) -> Step | None:
        ahead = self.lookahead
        if not self._reports:
            ahead.fill(self._depth)
            self._offer()
        held = self._settle()
        if held is None:
            self._transport.share_error(ahead.error)
        assert held is not None
        if not self._makes_step(held):
            return None
        if all(held):
            item = ahead.take()
            batch = item.batch
            valid_fraction = item.valid_fraction
        else:
            self.rebalanced = True
            batch, valid_fraction = self._rebalance(held, deliver)
        ahead.fill(self._depth)
        self._offer()
        return batch, valid_fraction, self._is_last(held), None

    def _is_last(self, held_before: list[int]) -> bool:
        if not self._drop_last:
            return not self.lookahead.items and not any(report.held or report.failed for report in self._collect())
        if min(held_before) > 1:
            return False
        held = self._settle()
        return held is not None and not self._makes_step(held)

    def _rebalance(self, held: list[int], deliver: bool) -> tuple[Any, float | None]:
        me = self._peers.index(self._transport.rank)
        plan = source_shards(held)
        own = self.lookahead.take() if held[me] else None
        transfers = []
        self.transfers = {}
        for shard, (source, is_copy) in enumerate(plan):
            if source == me != shard:
                assert own is not None
                item = own if is_copy else self.lookahead.take()
                if not is_copy:
                    self.transfers[shard] = item
                transfers.append((self._peers[shard], (item.batch, 0 if is_copy else item.valid_fraction)))
        if not deliver:
            return None, None
        if own is not None:
            self._messenger.send((rank, self._packed(transfer)) for rank, transfer in transfers)
            return own.batch, own.valid_fraction
        return self._messenger.receive(self._peers[plan[me][0]])

    def _packed(self, transfer: tuple[Any, float | None]) -> wire.Message:
        try:
            return wire.Message(transfer)
        except Exception as error:
            self.lookahead.error = error
            return wire.Message(Failure(error, self._transport.rank))
