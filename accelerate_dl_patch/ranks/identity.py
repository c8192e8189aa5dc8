"""What the passes over one loader have in common, as far as the other ranks are concerned."""

import os
import threading
from collections import Counter
from typing import Any, NamedTuple

from ..messages import script_line
from .rendezvous import Rendezvous, script_rendezvous

_prepared: Counter[str] = Counter()  # by kind, and by line


class Origin(NamedTuple):
    """Where a loader was prepared."""

    line: str
    number: int  # among the loaders of its kind

    def matches(self, other: "Origin") -> bool:
        """Either may differ alone: ranks may prepare it in different branches, and one may have a loader more."""
        return self.line == other.line or self.number == other.number


class Unconfirmed(NamedTuple):
    """What a pass had given to other ranks when the script left it, without having trained or gathered in it."""

    collective_count: int
    claims: list[tuple[int, int]]


class LoaderIdentity:
    """Made when a loader is prepared."""

    def __init__(self, kind: str = "") -> None:
        line = f"{os.path.basename(script_line())} {kind}"  # Nodes may keep the script in different folders.
        _prepared.update((kind, line))
        self.origin = Origin(line, _prepared[kind])
        self.name = f"{line} {_prepared[line]}"
        self.unconfirmed: Unconfirmed | None = None
        self.has_been_in_other_thread = False
        # A thread that the script has abandoned may still be in its pass, so the next one needs meetings of its own.
        self.generation = 0
        self.has_unfinished_thread = False
        self._script_thread = threading.get_ident()
        self._of_generation: Rendezvous | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_of_generation": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _script_thread=threading.get_ident())

    @property
    def is_in_other_thread(self) -> bool:
        """Whether the caller is a thread that prefetches, and so is out of step with the script's collectives."""
        return threading.get_ident() != self._script_thread

    def note_pass(self) -> None:
        self.has_been_in_other_thread |= self.is_in_other_thread

    def rendezvous_of_all(self) -> Rendezvous | None:
        """For a pass that runs collectives on stock. No script can have two of those in threads at once."""
        return script_rendezvous(all_are_here=True, thread="a thread" if self.is_in_other_thread else "")

    def rendezvous_of_generation(self) -> Rendezvous | None:
        scripts = script_rendezvous()
        if scripts is None:
            return None
        name = f"{self.name} generation {self.generation}"
        known = self._of_generation
        if known is None or known.board is not scripts.board or known.thread != name:
            self._of_generation = Rendezvous(scripts.board, name)
        return self._of_generation
