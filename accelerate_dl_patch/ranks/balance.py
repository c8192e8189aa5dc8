"""Ranks that read their own shards of unknown lengths, and still take the same number of steps.

After each step a rank reports how many batches it holds, and trains while the reports travel. It waits for them
only if it cannot tell from its own batches whether another step follows.
"""

from typing import Any, NamedTuple

from ..errors import RankError
from ..messages import inform
from . import wire
from .channel import Channel, Mail, Poll
from .failure import Failure
from .feed import Feed, Step
from .lookahead import Lookahead


class _Report(NamedTuple):
    serial: int
    shard: int
    held: int
    dry: int
    failed: int
    samples: int


def donors(held: list[int]) -> list[tuple[int, bool]]:
    """For each shard, which one its next batch comes from, and whether that is only a copy to pad the step."""
    spare = [max(count - 1, 0) for count in held]
    plan = []
    for shard, count in enumerate(held):
        richest = max(range(len(held)), key=lambda other: (spare[other], held[other]))
        plan.append((shard, False) if count else (richest, not spare[richest]))
        if not count and spare[richest]:
            spare[richest] -= 1
    return plan


class Balancer(Feed):
    """`shard` is this rank's data-parallel index. `depth` is how many batches it reads beyond the current one."""

    def __init__(
        self, lookahead: Lookahead, channel: Channel, shard: int, drop_last: bool, depth: int, length: int | None
    ):
        super().__init__(lookahead)
        self._channel, self._shard, self._drop_last, self._depth = channel, shard, drop_last, depth
        self._length, self._mail = length, Mail(channel)
        self._serial = channel.meetings << 40
        self._poll = Poll(channel, len(_Report._fields))
        self._reports: list[_Report] = []
        self._peers: list[int] = []  # one rank for each shard, with this rank's place in its model-parallel group
        self.read_ahead = channel.size + depth + 1

    def _offer(self) -> None:
        ahead = self.lookahead
        self._serial += 1
        failed, samples = ahead.error is not None, sum(item.rows or 0 for item in ahead.items)
        self._poll.offer(_Report(self._serial, self._shard, len(ahead.items), ahead.dry, failed, samples))

    def _collect(self) -> list[_Report]:
        if self._poll.is_pending:
            # The first report comes after a replay, which takes as long as it takes.
            self._reports = [_Report(*row) for row in self._poll.collect(bounded=bool(self._peers))]
            if any(report.serial != self._serial for report in self._reports):
                raise RankError("The ranks are at different steps of a loader. Leave its loop on all ranks together.")
            self._peers = self._peers or self._find_peers()
        return self._reports

    def _find_peers(self) -> list[int]:
        groups: dict[int, list[int]] = {}
        for rank, report in enumerate(self._reports):
            groups.setdefault(report.shard, []).append(rank)
        place = groups[self._shard].index(self._channel.rank)
        return [ranks[place] for ranks in groups.values()]

    def _settle(self) -> list[int] | None:
        """Read on until a whole step is held, or all shards are dry. Returns what each holds; None after an error."""
        while not any(report.failed for report in self._collect()):
            held = [self._reports[rank].held for rank in self._peers]
            live = sum(not self._reports[rank].dry for rank in self._peers)
            if sum(held) >= len(held) or not live:
                return held
            self.lookahead.fill(len(self.lookahead.items) - (sum(held) - len(held)) // live)
            self._offer()
        return None

    def _makes_step(self, held: list[int]) -> bool:
        if self._drop_last and 0 < sum(held) < len(held):
            samples = sum(self._reports[rank].samples for rank in self._peers)
            left = f"{sum(held)} batches" + (f" ({samples} samples)" if samples else "")
            inform(f"drop_last: {left} were left at the end of the epoch, too few for a step on {len(held)} ranks.")
        return sum(held) >= (len(held) if self._drop_last else 1)

    def jump(self, steps: int) -> bool:
        fits = not self.lookahead.items and self.lookahead.taken_mark is None and steps < (self._length or 0)
        return all(self._channel.exchange(fits)) and self.lookahead.jump(steps)

    def discard(self) -> bool:
        return self.step(deliver=False) is not None

    def step(self, deliver: bool = True) -> Step | None:
        ahead = self.lookahead
        if not self._reports:
            ahead.fill(self._depth)
            self._offer()
        held = self._settle()
        if held is None:
            self._channel.share_error(ahead.error)
        assert held is not None
        if not self._makes_step(held):
            return None
        if all(held):
            item = ahead.take()
            batch, keep = item.batch, item.keep
        else:
            batch, keep = self._trade(held, deliver)
        ahead.fill(self._depth)
        self._offer()
        return batch, keep, self._is_last(held), None

    def _is_last(self, held_before: list[int]) -> bool:
        if not self._drop_last:
            return not self.lookahead.items and not any(report.held or report.failed for report in self._collect())
        if min(held_before) > 1:
            return False
        held = self._settle()
        return held is not None and not self._makes_step(held)

    def _trade(self, held: list[int], deliver: bool) -> tuple[Any, float | None]:
        me = self._peers.index(self._channel.rank)
        plan = donors(held)
        own = self.lookahead.take() if held[me] else None
        gifts = []
        for shard, (donor, is_copy) in enumerate(plan):
            if donor == me != shard:
                assert own is not None
                item = own if is_copy else self.lookahead.take()
                gifts.append((self._peers[shard], (item.batch, 0 if is_copy else item.keep)))
        if not deliver:
            return None, None
        if own is not None:
            self._mail.send((rank, self._packed(gift)) for rank, gift in gifts)
            return own.batch, own.keep
        return self._mail.receive(self._peers[plan[me][0]])

    def _packed(self, gift: Any) -> Any:
        try:
            return wire.Parcel(gift)
        except Exception as error:
            self.lookahead.error = error
            return wire.Parcel(Failure(error, self._channel.rank))
