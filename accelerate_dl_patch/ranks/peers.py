"""Finding the other ranks in one pass over split data, or learning that they are not in it.

In the script's own thread, a pass is known by the count of collectives at which it was opened, and a rank with more
collectives has gone past it. A thread that prefetches is out of step with the collectives, so it goes by other signs.
"""

from contextlib import closing
from typing import Any, NamedTuple

from . import progress
from .balance import peers_of
from .board import RankStatus, Test
from .identity import LoaderIdentity, Origin
from .lending import Claim, Lender, PassNote
from .rendezvous import Call, Rendezvous, script_rendezvous

ENTER_THE_LOOP = "enter the loop over the data"
# A pass that has taken this many steps without training or a collective is one that does neither.
MOST_QUIET_STEPS = 64


class Arrival(NamedTuple):
    """What a rank brings to a meeting."""

    origin: Origin
    is_sure: bool  # that this is a pass of all ranks, and no peek
    to_skip: int  # steps that the pass begins by passing over


class _EndedPasses(NamedTuple):
    """A note: how many passes over a loader have ended since the latest collective. They leave no other trace."""

    collective_count: int
    passes: int


class PeerFinder:
    """For a pass in the script's own thread."""

    is_threaded = False

    def __init__(self, identity: LoaderIdentity, lender: Lender) -> None:
        self.rendezvous: Rendezvous | None = None
        self._identity = identity
        self._lender = lender
        self._topic = self._begin()
        self.register()
        if self.rendezvous is not None:
            lender.note_down(ended=self._ended_so_far().passes)
            self.rendezvous.board.publish()

    def _begin(self) -> str:
        """Returns the name of the pass. Loaders that are iterated side by side are told apart by their order."""
        collective_count = progress.collective_count()
        self._lender.note_down(opened=collective_count)
        rendezvous = script_rendezvous()
        handlers = {} if rendezvous is None else dict(rendezvous.board.handlers)
        topics = (f"pass {slot} from {collective_count}" for slot in range(len(handlers) + 1))
        return next(
            topic for topic in topics if topic not in handlers or handlers[topic].note().origin == self._identity.origin
        )

    def register(self) -> None:
        """Before each step. Under MPI there may have been no store at the one before."""
        self.rendezvous = script_rendezvous()
        self._register()

    def _register(self) -> None:
        if self.rendezvous is not None:
            self._lender.rendezvous = self.rendezvous
            self.rendezvous.board.handlers[self._topic] = self._lender

    def leave(self) -> None:
        if self.rendezvous is not None and self.rendezvous.board.handlers.get(self._topic) is self._lender:
            del self.rendezvous.board.handlers[self._topic]
            self.rendezvous.board.publish()

    @property
    def _steps(self) -> int:
        return self._lender.own_note.steps

    def _call(self) -> Call:
        return Call(self._topic, ENTER_THE_LOOP, str(self._steps))

    def meet(self, is_sure: bool, to_skip: int, is_short: bool) -> list[Arrival]:
        """Empty unless all ranks are at this step of this pass. `is_short` if this rank only wants to know."""
        if self.rendezvous is None:
            return []
        self._lender.note_down(is_committed=not is_short)
        is_elsewhere = self._is_elsewhere()

        def is_not_coming(status: RankStatus) -> bool:
            short = self._short_note(status) if is_short and not is_sure else None
            return is_elsewhere(status) or (short is not None and short.steps < self._steps)

        met = self.rendezvous.invite(self._call(), Arrival(self._identity.origin, is_sure, to_skip), is_not_coming)
        arrivals: list[Arrival] = met.result if met else []
        is_one_call = all(each.origin.matches(arrivals[0].origin) for each in arrivals)
        return arrivals if is_one_call and len({each.to_skip for each in arrivals}) == 1 else []

    def sees_a_neighbour(self) -> bool:
        """Whether one is known to be in this pass already. This does not wait."""
        return self.rendezvous is not None and any(map(self._same_pass, self.rendezvous.board.neighbours()))

    def notes_of_those_further_on(self) -> dict[int, PassNote]:
        """After a meeting has failed: the notes of one rank for each shard, if all are in this pass and it goes on."""
        rendezvous = self.rendezvous
        if rendezvous is None:
            return {}
        has_done_without = self._has_done_without()
        is_elsewhere = self._is_elsewhere()
        has_gone_past = rendezvous.has_gone_past()

        def is_settled(status: RankStatus) -> bool:
            is_short_too = self._short_note(status) is not None
            is_past = not self.is_threaded and has_gone_past(status)
            return is_short_too or is_elsewhere(status) or is_past

        notes = {rendezvous.rank: self._lender.own_note}
        others = [rank for rank in range(rendezvous.size) if rank != rendezvous.rank]
        with closing(rendezvous.statuses(others, is_settled, self._call())) as statuses:
            for rank, status in statuses:
                note = self._same_pass(status)
                if note is None or has_done_without(status):
                    return {}
                notes[rank] = note
        if not any(note.is_committed and note.steps > self._steps for note in notes.values()):
            return {}
        peers = peers_of(rendezvous.rank, [notes[rank].shard for rank in range(rendezvous.size)])
        return {rank: notes[rank] for rank in peers}

    def ask(self, rank: int, request: list[Claim]) -> Any:
        assert self.rendezvous is not None
        return self.rendezvous.ask(rank, self._call(), request)

    def note_end(self) -> None:
        if self.rendezvous is not None:
            collective_count, passes = self._ended_so_far()
            self.rendezvous.board.announce(
                f"{self._identity.origin.line} ended", _EndedPasses(collective_count, passes + 1)
            )

    # What another rank's status shows

    def _same_pass(self, status: RankStatus) -> PassNote | None:
        assert self.rendezvous is not None
        note: PassNote | None = status.notes.get(self._topic)
        own = self._lender.note()
        if note is None or not note.origin.matches(own.origin):
            return None
        return note if (note.generation, note.opened, note.held) == (own.generation, own.opened, own.held) else None

    def _short_note(self, status: RankStatus) -> PassNote | None:
        """If the rank has run out in this very pass, and not in one before it that had no collective either."""
        note = self._same_pass(status)
        is_short = note is not None and note.covered is not None and note.ended == self._lender.own_note.ended
        return note if is_short else None

    def _is_further(self, status: RankStatus) -> bool:
        note = self._same_pass(status)
        if note is None or note.is_over:  # One that is over may be the pass before this one.
            return False
        return note.is_committed and note.steps > self._steps

    def _is_elsewhere(self) -> Test:
        """Beside the signs that the rendezvous knows."""
        has_done_without = self._has_done_without()
        return lambda status: self._is_further(status) or has_done_without(status)

    def _ended_so_far(self) -> _EndedPasses:
        assert self.rendezvous is not None
        ended = self.rendezvous.board.announced(f"{self._identity.origin.line} ended")
        collective_count = progress.collective_count()
        return (
            ended
            if ended is not None and ended.collective_count == collective_count
            else _EndedPasses(collective_count, 0)
        )

    def _has_done_without(self) -> Test:
        """Tells whether a rank has shown that this pass has neither training nor collectives."""
        own = self._ended_so_far()
        is_quiet = not self._lender.has_seen_activity

        def test(status: RankStatus) -> bool:
            ended = status.notes.get(f"{self._identity.origin.line} ended")
            has_ended = (
                ended is not None and ended.collective_count == own.collective_count and ended.passes > own.passes
            )
            note = self._same_pass(status)
            has_gone_far = note is not None and note.steps > self._steps + MOST_QUIET_STEPS
            return is_quiet and (has_ended or has_gone_far)

        return test


class ThreadPeerFinder(PeerFinder):
    """For a pass in another thread."""

    is_threaded = True
    _newest = 0  # generation that another rank was seen in

    def _begin(self) -> str:
        identity = self._identity
        identity.generation += identity.has_unfinished_thread
        identity.has_unfinished_thread = True
        self._join_generation()
        return f"thread {identity.name}"

    def _join_generation(self) -> None:
        self.rendezvous = self._identity.rendezvous_of_generation()
        opened = 0 if self.rendezvous is None else self.rendezvous.held
        self._lender.note_down(generation=self._identity.generation, opened=opened)

    @property
    def _is_superseded(self) -> bool:
        return self._lender.own_note.generation != self._identity.generation

    def register(self) -> None:
        if self._is_superseded:
            return
        if self.rendezvous is None:
            self._join_generation()
        self._register()

    def meet(self, is_sure: bool, to_skip: int, is_short: bool) -> list[Arrival]:
        while not self._is_superseded:
            arrivals = super().meet(is_sure, to_skip, is_short)
            if arrivals or self._newest <= self._identity.generation:
                return arrivals
            # Another rank has abandoned a thread that this one never had. This pass belongs with its next.
            self._identity.generation = self._newest
            self._join_generation()
            self._register()
        return []

    def note_end(self) -> None:
        if not self._is_superseded:
            self._identity.has_unfinished_thread = False

    def _has_done_without(self) -> Test:
        return lambda status: False

    def _is_elsewhere(self) -> Test:
        counts = progress.counts()

        def test(status: RankStatus) -> bool:
            note: PassNote | None = status.notes.get(self._topic)
            if self._is_superseded or self._is_further(status):
                return True
            if note is not None and note.generation >= self._identity.generation:
                self._newest = max(self._newest, note.generation)
                return note.generation > self._identity.generation
            if self._steps > 0:
                return note is None and bool(status.counts)
            # The other rank's thread has not begun this pass. It may yet, unless its script has gone on.
            return progress.is_ahead(status.counts, counts) or self._waits_in_another_pass(status)

        return test

    def _waits_in_another_pass(self, status: RankStatus) -> bool:
        """If so, each of the two threads may be waiting for the other, and rank 0's gives way."""
        assert self.rendezvous is not None
        handlers = self.rendezvous.board.handlers
        others = [note for topic, note in status.notes.items() if topic.startswith("thread ") and topic not in handlers]
        waits = any(isinstance(note, PassNote) and note.is_committed and note.steps == 0 for note in others)
        return waits and self.rendezvous.rank == 0
