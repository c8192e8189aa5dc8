"""Batches for a rank that runs out before the ranks have met in a pass.

At a pass's first step, a rank that has a batch hands it out without asking anyone, because it may be alone. If it is
not, it is soon blocked in a collective. A rank that has nothing to hand out then gets its batch from that rank's
board thread, through the store. This happens at most for the few steps before the ranks meet.
"""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..sources.contract import Item
from . import progress
from .feed import Lookahead
from .identity import Origin
from .rendezvous import Rendezvous

Claim = tuple[int, int]  # a step, and the shard that has no batch for it


class PassNote(NamedTuple):
    """What a rank tells the others about a pass in which it has not met them for good."""

    origin: Origin
    shard: int
    opened: int = 0  # the count of collectives, or in another thread than the script's the meetings before it
    generation: int = 0  # `LoaderIdentity.generation`
    ended: int = 0  # passes over the loader that had ended at that count of collectives
    held: int = 0  # the meetings so far, by which a note that is out of date shows
    steps: int = 0  # that it has handed out
    covered: int | None = None  # the steps that its own batches were enough for, once it has run out
    is_over: bool = False  # whether the last of those has ended the epoch
    is_committed: bool = False  # whether it takes this for a pass of all ranks


def claims_on_lenders(notes: Mapping[int, PassNote]) -> dict[int, list[Claim]]:
    """For each rank that has batches, what it has to lend. `notes` has one rank for each shard."""
    steps = max(note.steps for note in notes.values())
    furthest = {rank: note for rank, note in sorted(notes.items()) if note.steps == steps}
    lenders = [rank for rank, note in furthest.items() if note.covered is None or note.covered > steps]
    covered = {note.shard: note.covered for note in notes.values() if note.covered is not None}
    claims = sorted((step, shard) for shard, first in covered.items() for step in range(first, steps))
    return {rank: claims[place :: len(lenders)] for place, rank in enumerate(lenders)}


class Lender:
    """A pass's handler on the board."""

    def __init__(self, lookahead: Lookahead, note: PassNote) -> None:
        self.own_note = note
        self.lock = threading.RLock()  # for the lookahead
        self.lent: dict[Claim, Item] = {}
        self.rendezvous: Rendezvous | None = None
        self._lookahead = lookahead
        self._activity: tuple[int, ...] | None = None

    def note_down(self, **changes: Any) -> None:
        self.own_note = self.own_note._replace(**changes)

    def watch_activity(self) -> None:
        """From now on, training or a collective shows that the other ranks take this pass's steps too."""
        self._activity = progress.activity()

    @property
    def has_seen_activity(self) -> bool:
        return self._activity is not None and self._activity != progress.activity()

    def note(self) -> PassNote:
        note = self.own_note
        held = 0 if self.rendezvous is None else self.rendezvous.held
        return note._replace(held=held, is_committed=note.is_committed or self.has_seen_activity)

    def retire(self) -> None:
        """The ranks have met for good. All that is left to tell is that the pass is open."""
        self._activity = None
        self.lent = {}
        self.note_down(steps=0, covered=None, is_committed=False)

    def expects_requests(self) -> bool:
        return self.note().is_committed

    def answer(self, request: list[Claim]) -> Any:
        """The batch for the last claim, and its `Item.valid_fraction`. The others come first, whoever asks first."""
        self.set_aside(request)
        if (item := self.lent.get(request[-1])) is not None:
            return item.batch, item.valid_fraction
        padding = next(iter(self.lent.values()), None)
        return padding and (padding.batch, 0)

    def set_aside(self, claims: list[Claim]) -> None:
        """Asking again gives the same batch, so a peek on the other rank costs nothing."""
        with self.lock:
            for claim in claims:
                if claim not in self.lent and self._lookahead.items:
                    self.lent[claim] = self._lookahead.take()
                    self._lookahead.fill(1)  # A position always has a read ahead of it.
