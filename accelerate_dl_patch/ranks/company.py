"""Whether the other ranks are in this pass over a loader too.

On stock, one rank may peek at a stream that is split by rank, or evaluate on it alone, because the loader never talks
to the others. So the patch must not assume that they will come. Before each step there is a roll call with a short
wait, and a rank that is left alone reads on as on stock. Once the loop's body is seen to run a collective, the ranks
are in lockstep: they need no more roll calls, and may wait for each other as long as the model would.
"""

import os
from collections import Counter
from contextlib import suppress

from .meetings import Meetings, collectives_so_far

ENTER_THE_LOOP = "enter the loop over the data"
_FIRST_WAIT = 1.0  # seconds, which is what a peek on one rank costs, twice
_LATER_WAIT = 10.0  # for ranks that have taken the step before together

_open_passes: Counter[str] = Counter()  # on this rank, by loader


class Company:
    def __init__(self, loader: str, is_needed: bool) -> None:
        """`is_needed` says that this pass cannot even begin without the others."""
        self._meetings = Meetings.current()
        self._loader = loader
        self._process = os.getpid()
        self._count_in(+1)
        self._collectives = collectives_so_far()
        self.size = self._meetings.size
        self.is_in_lockstep = False
        self.is_here = False
        if is_needed or self._collectives is None:
            self._enter_lockstep()
        else:
            # Before any reading: ranks that meet here wait for each other's first batch, however long that takes.
            self.is_here = self._offer("entry", _FIRST_WAIT)

    def call_roll(self, step: int, is_empty: bool) -> None:
        """Find out whether all ranks take this step."""
        if step == 0:
            # A rank that has nothing to hand out cannot go ahead, so it makes the others wait for the rest.
            self.is_here = self.is_here or self._offer(step, _FIRST_WAIT, insist=is_empty)
        elif collectives_so_far() != self._collectives and self._meetings.are_all_in_pass(self._loader):
            self._enter_lockstep()
        elif self.is_here:
            self.is_here = self._offer(step, _LATER_WAIT)

    def leave(self) -> None:
        # An abandoned loop may be collected in a forked worker, or after the store has gone.
        if os.getpid() == self._process:
            with suppress(RuntimeError):
                self._count_in(-1)

    def _count_in(self, change: int) -> None:
        _open_passes[self._loader] += change
        self._meetings.set_in_pass(self._loader, _open_passes[self._loader] > 0)

    def _offer(self, step: int | str, seconds: float, insist: bool = False) -> bool:
        return self._meetings.offer(f"{self._loader}/{self._meetings.moment()}/{step}", seconds, insist)

    def _enter_lockstep(self) -> None:
        self._meetings.require(ENTER_THE_LOOP)
        self.is_here = self.is_in_lockstep = True
