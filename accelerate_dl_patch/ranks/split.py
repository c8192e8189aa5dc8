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
from contextlib import closing, contextmanager
from typing import NamedTuple

from . import progress
from .balance import Balancer, Shard, peers_of
from .board import Status, Test
from .feed import Feed, Step
from .lending import Claim, Lender, PassNote, claims_on_lenders
from .lookahead import Lookahead
from .rendezvous import Call, Rendezvous
from .seat import Seat, Unconfirmed
from .transport import connected

ENTER_THE_LOOP = "enter the loop over the data"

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


class _Arrival(NamedTuple):
    """What a rank brings to a meeting."""

    is_sure: bool  # that this is a pass of all ranks, and no peek
    to_skip: int  # steps that the pass begins by passing over


class _Ended(NamedTuple):
    """A note: how many passes over a loader have run to their end since the latest collective."""

    moment: int
    passes: int


class SplitFeed(Feed):
    def __init__(self, lookahead: Lookahead, seat: Seat, shard: Shard, needs_others: bool, to_skip: int) -> None:
        super().__init__(lookahead)
        self.read_ahead = shard.ranks + shard.depth + 1
        self._seat = seat
        self._shard = shard
        self._is_threaded = seat.is_in_other_thread
        self._opened = progress.moment()
        if self._is_threaded and (rendezvous := seat.rendezvous()) is not None:
            self._opened = rendezvous.held
        self._lender = Lender(lookahead, PassNote(self._opened, shard.number))
        self._steps = 0
        self._balancer: Balancer | None = None  # while the ranks have met for the present step, or for good
        self._is_joined = False  # for good
        self._expects_others = False  # whether they were there at the step before
        self._has_had_company = False  # whether they have been seen in this pass at all
        self._has_missed_them = False  # whether they were seen to be elsewhere
        self._owed: list[Claim] = []
        self._last_step: int | None = None  # if the others have ended the epoch together with a peek of this rank
        self._rendezvous: Rendezvous | None = None
        self._sit_down()
        if self._is_threaded and self._rendezvous is not None:
            self._rendezvous.board.publish()
        left_over = seat.unconfirmed
        seat.unconfirmed = None
        # This comes before any reading: ranks that meet here wait for each other's replays, however long those take.
        is_due = needs_others or _all_ranks_read or self._is_threaded
        if is_due and not self._meet(to_skip):
            self._take_up(left_over)

    def _take_up(self, peek: Unconfirmed | None) -> None:
        """The others may have met a peek of this rank just now, and have gone on with what that gave them."""
        if peek is not None and peek.moment == self._opened and self._notes_of_the_others():
            self._owed = peek.claims

    def _sit_down(self) -> None:
        self._rendezvous = self._seat.rendezvous()  # Under MPI there may have been none at the step before.
        if self._rendezvous is not None:
            self._lender.rendezvous = self._rendezvous
            self._rendezvous.board.desks[self._seat.name] = self._lender

    def _note(self, **changes: int | None) -> None:
        self._lender.own_note = self._lender.own_note._replace(**changes)  # type: ignore[arg-type]

    # The contract of a feed

    def jump(self, steps: int) -> bool:
        return super().jump(steps) if self._balancer is None else self._balancer.jump(steps)

    def discard(self) -> bool:
        return super().discard() if self._balancer is None else self._balancer.discard()

    def needs_others(self) -> bool:
        if self._is_joined and self._balancer is not None:
            return self._balancer.may_run_out()
        return self._expects_others or self._lender.has_seen_activity

    def close(self) -> None:
        if self._balancer is not None:
            self._balancer.close()
        if self._rendezvous is None:
            return
        desks = self._rendezvous.board.desks
        if desks.get(self._seat.name) is self._lender:
            del desks[self._seat.name]
        if not self._is_threaded and self._lender.lent and not self._lender.has_seen_activity:
            self._seat.unconfirmed = Unconfirmed(self._opened, list(self._lender.lent))

    def step(self) -> Step | None:
        if self._is_joined:
            return self._step_together()
        self._sit_down()
        has_met = self._balancer is not None or self._meet_if_due()
        step = self._step_together() if has_met else self._step_apart()
        self._steps += 1
        if self._is_joined:
            return step
        is_over = step is None or step[2]
        self._note(steps=self._steps, is_over=is_over, is_committed=False)
        if self._steps == 1:
            self._lender.watch_activity()
        if is_over:
            self._announce_end()
        return step

    # Steps

    def _step_together(self) -> Step | None:
        balancer = self._balancer
        assert balancer is not None
        step = balancer.step()
        self.traded = self.traded or balancer.traded
        if not self._is_joined:  # The others may not come back for another step.
            self._lender.lent.update({(self._steps, shard): item for shard, item in balancer.gifts.items()})
            balancer.finish_reports()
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
        self.traded = self.traded or bool(self._lender.lent)
        return step and (step[0], step[1], step[2] or self._steps + 1 == self._last_step, None)

    def _must_know_of_others(self) -> bool:
        """After the first step, a pass that needs them has shown it."""
        return self._has_had_company or (self._steps == 0 and not self._is_threaded)

    def _step_when_short(self) -> Step | None:
        """This rank has one batch left, or none."""
        if self._lender.own_note.covered is None:
            self._note(covered=self._steps + len(self.lookahead.items))
        if self._meet(is_short=True):
            return self._step_together()
        notes = self._notes_of_the_others()
        self._has_had_company = bool(notes)
        if not notes:
            return super().step()
        is_last = self._steps + 1 == self._last_step
        if self.lookahead.items:
            item = self.lookahead.take()
            return item.batch, item.keep, is_last, None
        self.traded = True
        return self._borrow(notes, is_last)

    def _borrow(self, notes: dict[int, PassNote], is_last: bool) -> Step | None:
        assert self._rendezvous is not None
        own = (self._steps, self._shard.number)
        for lender, claims in claims_on_lenders(notes).items():
            if own in claims:
                lent = self._rendezvous.ask(lender, self._call(), claims[: claims.index(own) + 1])
                return lent and (*lent, is_last, None)
        return None

    # Finding the others

    def _call(self) -> Call:
        return Call(self._seat.name, ENTER_THE_LOOP, str(self._steps))

    def _meet_if_due(self) -> bool:
        if self._expects_others:
            return self._meet()
        if not self._lender.has_seen_activity:
            return False
        # An iterator that one rank keeps for itself would wait at every step, to learn the same again.
        is_worth_a_try = not self._has_missed_them or self._is_threaded or self._steps.bit_count() == 1
        return is_worth_a_try and self._meet()

    def _meet(self, to_skip: int = 0, is_short: bool = False) -> bool:
        rendezvous = self._rendezvous
        if rendezvous is None:
            return False
        is_sure = self._lender.has_seen_activity or (_all_ranks_read and not self._is_threaded)
        self._note(is_committed=True)
        met = rendezvous.invite(self._call(), _Arrival(is_sure, to_skip), self._is_elsewhere())
        arrivals: list[_Arrival] = met.result if met else []
        self._expects_others = len({arrival.to_skip for arrival in arrivals}) == 1
        if not self._expects_others:
            if is_sure and not is_short and not self._is_threaded:
                self._has_missed_them = True
                self._lender.watch_activity()
            return False
        self._has_had_company = True
        self._balancer = Balancer(self.lookahead, connected(rendezvous), self._shard)
        self._is_joined = all(arrival.is_sure for arrival in arrivals)
        if self._is_joined:
            self.traded = self.traded or bool(self._lender.lent)
            self._lender.retire()
        return True

    def _same_pass(self, status: Status) -> PassNote | None:
        assert self._rendezvous is not None
        note: PassNote | None = status.notes.get(self._seat.name)
        is_same = note is not None and (note.opened, note.held) == (self._opened, self._rendezvous.held)
        return note if is_same else None

    def _is_further(self, status: Status) -> bool:
        note = self._same_pass(status)
        # One that is over may be the pass before this one.
        return note is not None and note.is_committed and not note.is_over and note.steps > self._steps

    def _is_elsewhere(self) -> Test:
        """Beside the signs that the rendezvous knows."""
        has_finished = self._has_finished_alone()
        counts = progress.counts()

        def test(status: Status) -> bool:
            if self._is_further(status) or has_finished(status):
                return True
            if not self._is_threaded or not status.counts or self._seat.name in status.notes:
                return False
            # The other rank's thread has not begun such a pass. It may yet, unless its script has gone on.
            return self._steps > 0 or progress.is_ahead(status.counts, counts)

        return test

    def _notes_of_the_others(self) -> dict[int, PassNote]:
        """After a meeting has failed: the notes of one rank for each shard, if all are in this pass and go on."""
        rendezvous = self._rendezvous
        if rendezvous is None:
            return {}
        has_finished = self._has_finished_alone()
        is_elsewhere = self._is_elsewhere()
        has_gone_past = rendezvous.has_gone_past()

        def is_settled(status: Status) -> bool:
            note = self._same_pass(status)
            is_short_too = note is not None and note.covered is not None
            return is_short_too or is_elsewhere(status) or (not self._is_threaded and has_gone_past(status))

        notes = {rendezvous.rank: self._lender.own_note}
        others = [rank for rank in range(rendezvous.size) if rank != rendezvous.rank]
        with closing(rendezvous.statuses(others, is_settled, self._call())) as statuses:
            for rank, status in statuses:
                note = self._same_pass(status)
                if note is None or has_finished(status):
                    return {}
                notes[rank] = note
        if not any(note.steps > self._steps for note in notes.values()):
            return {}
        self._last_step = next((note.steps for note in notes.values() if note.is_over), None)
        peers = peers_of(rendezvous.rank, [notes[rank].shard for rank in range(rendezvous.size)])
        return {rank: notes[rank] for rank in peers}

    # A pass without training or collectives leaves no other trace than its end.

    def _ended_so_far(self) -> _Ended:
        assert self._rendezvous is not None
        ended = self._rendezvous.board.announced(f"{self._seat.name} ended")
        moment = progress.moment()
        return ended if ended is not None and ended.moment == moment else _Ended(moment, 0)

    def _announce_end(self) -> None:
        if self._rendezvous is not None and not self._is_threaded:
            moment, passes = self._ended_so_far()
            self._rendezvous.board.announce(f"{self._seat.name} ended", _Ended(moment, passes + 1))

    def _has_finished_alone(self) -> Test:
        own = self._ended_so_far()
        is_quiet = not self._lender.has_seen_activity and not self._is_threaded

        def test(status: Status) -> bool:
            theirs = status.notes.get(f"{self._seat.name} ended")
            return is_quiet and theirs is not None and theirs.moment == own.moment and theirs.passes > own.passes

        return test
