"""Ranks that read their own shards of unknown lengths, and still take the same number of steps.

After each step a rank reports how many batches it holds, and trains while the reports travel. It waits for them
only if it cannot tell from its own batches whether another step follows. A rank that has run out is sent the others'
spare batches. All this happens only while the ranks are in the loop together: see `company.py`.
"""

from typing import Any, NamedTuple

from ..errors import RankError
from ..messages import inform, warn_once
from . import wire
from .channel import Channel, Mail, Poll
from .company import Company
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
        if count:
            plan.append((shard, False))
            continue
        richest = max(range(len(held)), key=lambda other: (spare[other], held[other]))
        plan.append((richest, not spare[richest]))
        if spare[richest]:
            spare[richest] -= 1
    return plan


class Balancer(Feed):
    """`shard` is this rank's data-parallel index. `depth` is how many batches it reads beyond the current one."""

    def __init__(
        self, lookahead: Lookahead, company: Company, shard: int, drop_last: bool, depth: int, length: int | None
    ) -> None:
        """`length` is this rank's number of batches, if it can skip them by index."""
        super().__init__(lookahead)
        self._company = company
        self._shard = shard
        self._drop_last = drop_last
        self._depth = depth
        self._length = length
        self._steps = 0
        self._is_joined = False
        self._reports: list[_Report] = []
        self._peers: list[int] = []  # one rank for each shard, with this rank's place in its model-parallel group
        self.read_ahead = company.size + depth + 1
        if company.is_here:
            self._join()

    def _join(self) -> None:
        self._channel = Channel.after_meeting()
        self._mail = Mail(self._channel)
        self._poll = Poll(self._channel, len(_Report._fields))
        self._serial = self._channel.meetings.held << 40
        self._reports = []
        self._is_joined = True

    def _offer(self) -> None:
        ahead = self.lookahead
        self._serial += 1
        failed = ahead.error is not None
        samples = sum(item.rows or 0 for item in ahead.items)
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
            left = f"{sum(held)} batches"
            if samples:
                left += f" ({samples} samples)"
            inform(f"drop_last: {left} were left at the end of the epoch, too few for a step on {len(held)} ranks.")
        return sum(held) >= (len(held) if self._drop_last else 1)

    def jump(self, steps: int) -> bool:
        fits = not self.lookahead.items and not self.lookahead.has_taken and steps < (self._length or 0)
        return all(self._channel.exchange("fits" if fits else "")) and self.lookahead.jump(steps)

    def discard(self) -> bool:
        return self._step_together(deliver=False) is not None

    def close(self) -> None:
        self._company.leave()

    def step(self) -> Step | None:
        if not self._company.is_in_lockstep:
            self.lookahead.fill(self._depth)
            is_empty = not self.lookahead.items and self.lookahead.error is None
            self._company.call_roll(self._steps, is_empty)
            if self._company.is_in_lockstep:  # The pass that this rank had joined may have been another rank's peek.
                self._is_joined = False
        self._steps += 1
        if not self._company.is_here:
            return self._step_alone()
        if not self._is_joined:
            self._join()
        step = self._step_together(deliver=True)
        if not self._company.is_in_lockstep:
            self._collect()  # The others may not come back for another step.
        return step

    def _step_alone(self) -> Step | None:
        self._is_joined = False
        step = super().step()
        if step is None and self._steps == 1:
            warn_once(
                "This rank's part of the data is empty, and the other ranks did not enter the loop together with it, "
                "so they cannot feed it. Call accelerator.wait_for_everyone() before the loop.",
                any_rank=True,
            )
        if step is not None and self._steps == 1:  # The others may only be late, and feed it from the next step on.
            return step[0], step[1], False, None
        return step

    def _step_together(self, deliver: bool) -> Step | None:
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
            batch = item.batch
            keep = item.keep
        else:
            self.traded = True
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
