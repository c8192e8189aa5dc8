"""A pass over data that is split by rank, until it is known whether the other ranks are in it too.

On stock, one rank may peek at such data or evaluate on it alone, because the loader never talks to the others. So a
rank begins by handing out its own batches, and waits for nobody. Once the script has trained or run a collective in
the pass, the ranks meet before the next step, and `balance.py` takes over.

Two things make a rank look for the others earlier. It may know that they are needed from the start, as after a
checkpoint at which one had run out. Or it may be down to its last batch, and cannot tell whether the epoch is.

A thread that prefetches always meets the others from the start. How far it has read by the time that the script trains
is a matter of timing, and must not decide which rank gets which batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, auto
from typing import NamedTuple

from ..process import process_rank
from .balance import Balancer, Shard
from .feed import Feed, Lookahead, Step
from .identity import LoaderIdentity, Unconfirmed
from .lending import Claim, Lender, PassNote, claims_on_lenders
from .peers import MOST_QUIET_STEPS, PeerFinder, ThreadPeerFinder
from .transport import connected

_all_ranks_read = False


@contextmanager
def all_ranks_reading() -> Iterator[None]:
    """For a caller that knows that every rank is taking batches to train on, as Trainer does."""
    global _all_ranks_read
    _all_ranks_read = True
    try:
        yield
    finally:
        _all_ranks_read = False


class Outlook(NamedTuple):
    """What is known of a pass before it begins."""

    needs_others: bool  # from its first step
    to_skip: int  # steps that it begins by passing over
    window: int  # steps that it may hand out before the script trains on them


class _Contact(IntEnum):
    """With the other ranks, in one pass. Each implies those before it."""

    NONE = auto()
    SEEN = auto()  # They are in this pass.
    MET = auto()  # They were there at the step before.
    JOINED = auto()  # They take every step together from now on.


class SplitFeed(Feed):
    def __init__(self, lookahead: Lookahead, identity: LoaderIdentity, shard: Shard, outlook: Outlook) -> None:
        super().__init__(lookahead)
        self.read_ahead = shard.ranks + shard.depth + 1
        self._identity = identity
        self._shard = shard
        self._window = outlook.window
        self._lender = Lender(lookahead, PassNote(identity.origin, shard.number))
        self._peers = (ThreadPeerFinder if identity.is_in_other_thread else PeerFinder)(identity, self._lender)
        self._steps = 0
        self._balancer: Balancer | None = None  # while the ranks have met for the present step, or for good
        self._contact = _Contact.NONE
        self._has_missed_them = False  # whether they were seen to be elsewhere
        self._owed: list[Claim] = []
        self._last_step: int | None = None  # if the others have ended the epoch together with a peek of this rank
        peek = identity.unconfirmed
        identity.unconfirmed = None
        # This comes before any reading: ranks that meet here wait for each other's replays, however long those take.
        is_due = outlook.needs_others or _all_ranks_read or self._peers.is_threaded
        if is_due and not self._meet(outlook.to_skip):
            self._take_up(peek)

    @property
    def _is_joined(self) -> bool:
        return self._contact is _Contact.JOINED

    def _take_up(self, peek: Unconfirmed | None) -> None:
        """The others may have met a peek of this rank just now, and have gone on with what that gave them."""
        if peek is not None and peek.collective_count == self._lender.own_note.opened and self._look_around():
            self._owed = peek.claims

    # The contract of a feed

    def jump(self, steps: int) -> bool:
        return super().jump(steps) if self._balancer is None else self._balancer.jump(steps)

    def discard(self) -> bool:
        return super().discard() if self._balancer is None else self._balancer.discard()

    def needs_others(self) -> bool:
        if self._is_joined and self._balancer is not None:
            return self._balancer.may_run_out()
        return self._contact >= _Contact.MET or self._lender.has_seen_activity

    def close(self) -> None:
        if self._balancer is not None:
            self._balancer.close()
        self._peers.leave()
        note = self._lender.own_note
        if self._is_joined or self._peers.is_threaded or self._lender.has_seen_activity:
            return
        if self._lender.lent:
            self._identity.unconfirmed = Unconfirmed(note.opened, list(self._lender.lent))
        elif self._steps > 1 and not note.is_over:  # A rank that waits would take a peek's end for that of its pass.
            self._peers.note_end()

    def step(self) -> Step | None:
        if not self._is_joined:
            self._peers.register()
            self._meet_if_due()
        step = self._step_apart() if self._balancer is None else self._step_together()
        is_over = step is None or step[2]
        if not self._is_joined:
            self._steps += 1
            self._lender.note_down(steps=self._steps, is_over=is_over, is_committed=False)
            if self._steps == 1:
                self._lender.watch_activity()
        if is_over and (self._peers.is_threaded or not self._is_joined):
            self._peers.note_end()
        return step

    # Steps

    def _step_together(self) -> Step | None:
        balancer = self._balancer
        assert balancer is not None
        step = balancer.step()
        self.rebalanced = self.rebalanced or balancer.rebalanced
        if self._is_joined:
            return step
        if self._steps < MOST_QUIET_STEPS:  # This may be a peek.
            self._lender.lent.update({(self._steps, shard): item for shard, item in balancer.transfers.items()})
        balancer.finish_reports()  # The others may not come back for another step.
        balancer.close()
        self._balancer = None
        return step

    def _step_apart(self) -> Step | None:
        ahead = self.lookahead
        with self._lender.lock:
            ahead.fill(self._shard.depth + 1)
        if len(ahead.items) <= 1 and ahead.error is None and self._must_know_of_others():
            return self._step_when_short()
        with self._lender.lock:
            step = super().step()
            self._lender.set_aside([claim for claim in self._owed if claim[0] == self._steps])
        self.rebalanced = self.rebalanced or bool(self._lender.lent)
        return step and (step[0], step[1], step[2] or self._steps + 1 == self._last_step, None)

    def _must_know_of_others(self) -> bool:
        if self._contact >= _Contact.SEEN:
            return True
        if self._peers.is_threaded or self._has_missed_them or self._steps >= MOST_QUIET_STEPS:
            return False
        # Without a sign of them, this may be the end of an evaluation on the main process, which must wait for nobody.
        return process_rank() > 0 or self._steps < self._window or self._peers.sees_a_neighbour()

    def _step_when_short(self) -> Step | None:
        """This rank has one batch left, or none."""
        if self._lender.own_note.covered is None:
            self._lender.note_down(covered=self._steps + len(self.lookahead.items))
        if self._meet(is_short=True):
            return self._step_together()
        notes = self._look_around()
        self._contact = _Contact.SEEN if notes else _Contact.NONE
        if not notes:
            return super().step()
        is_last = self._steps + 1 == self._last_step
        if self.lookahead.items:
            item = self.lookahead.take()
            return item.batch, item.valid_fraction, is_last, None
        self.rebalanced = True
        own = (self._steps, self._shard.number)
        for lender, claims in claims_on_lenders(notes).items():
            if own in claims:
                lent = self._peers.ask(lender, claims[: claims.index(own) + 1])
                return lent and (*lent, is_last, None)
        return None

    # Finding the others

    def _look_around(self) -> dict[int, PassNote]:
        notes = self._peers.notes_of_those_further_on()
        self._last_step = next((note.steps for note in notes.values() if note.is_over), None)
        return notes

    def _meet_if_due(self) -> None:
        if self._balancer is not None:  # They have met as the pass was opened.
            return
        is_active = self._lender.has_seen_activity
        # An iterator that one rank keeps for itself would wait at every step, to learn the same again.
        is_worth_a_try = not self._has_missed_them or self._steps.bit_count() == 1
        is_due = self._contact >= _Contact.MET or (is_active and is_worth_a_try)
        if not is_due or self._meet():
            return
        if is_active and not self._peers.is_threaded:
            self._has_missed_them = True
            self._lender.watch_activity()

    def _meet(self, to_skip: int = 0, is_short: bool = False) -> bool:
        peers = self._peers
        is_sure = self._lender.has_seen_activity or (_all_ranks_read and not peers.is_threaded)
        arrivals = peers.meet(is_sure, to_skip, is_short)
        if not arrivals:
            self._contact = min(self._contact, _Contact.SEEN)
            return False
        assert peers.rendezvous is not None
        self._balancer = Balancer(self.lookahead, connected(peers.rendezvous), self._shard)
        self._contact = _Contact.JOINED if all(arrival.is_sure for arrival in arrivals) else _Contact.MET
        if self._is_joined:
            self.rebalanced = self.rebalanced or bool(self._lender.lent)
            self._lender.retire()
        return True
