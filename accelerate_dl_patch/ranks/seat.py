"""How the ranks know one loader among the script's others, and where its passes meet."""

import os
import threading
from collections import Counter
from typing import Any, NamedTuple

from ..messages import script_line
from .rendezvous import Rendezvous, script_rendezvous

_prepared: Counter[str] = Counter()


class Unconfirmed(NamedTuple):
    """What a pass had given to other ranks when the script left it, without having trained or gathered in it."""

    moment: int
    claims: list[tuple[int, int]]


class Seat:
    """Made when a loader is prepared, and named after the line that does so.

    A count of all loaders would not do as a name: one rank may prepare a loader that the others do not have.
    """

    def __init__(self, kind: str = "") -> None:
        line = f"{os.path.basename(script_line())} {kind}"  # Nodes may keep the script in different folders.
        _prepared[line] += 1
        self.name = f"{line} {_prepared[line]}"
        self.unconfirmed: Unconfirmed | None = None
        self.has_been_in_other_thread = False
        self._script_thread = threading.get_ident()
        self._of_other_thread: Rendezvous | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_of_other_thread": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _script_thread=threading.get_ident())

    @property
    def is_in_other_thread(self) -> bool:
        """Whether the caller is a thread that prefetches, and so is out of step with the script's collectives."""
        return threading.get_ident() != self._script_thread

    def note_pass(self) -> None:
        self.has_been_in_other_thread |= self.is_in_other_thread

    def rendezvous(self, all_are_here: bool = False) -> Rendezvous | None:
        scripts = script_rendezvous(all_are_here)
        if scripts is None or not self.is_in_other_thread:
            return scripts
        if self._of_other_thread is None or self._of_other_thread.board is not scripts.board:
            self._of_other_thread = Rendezvous(scripts.board, self.name)
        return self._of_other_thread
