"""What a run has seen of the script's training loop, for the run that resumes it.

A resumed script has to be given the right batch before it has trained on any, so it cannot be observed in time.
`loaders/habits.py` collects these facts, and `loaders/resume.py` acts on them.
"""

from dataclasses import dataclass
from typing import NamedTuple


class Site(NamedTuple):
    """A statement that opens a pass. Statements are checksums of their words, and so hold no line number."""

    function: str
    statement: int
    twin: int  # which of the function's equal statements it is
    twins: int
    training_statement: int  # the one in the same function that led to `backward`
    caller: str | None  # None at the top of a module
    calling_statement: int
    has_grad: bool


class Totals(NamedTuple):
    """The counts from which a script may work out how much to skip."""

    batches: int = 0  # that were trained on, in all epochs
    updates: int = 0  # optimizer steps, in all epochs
    epoch_updates: int = 0
    accumulation: int = 0  # the most batches between two optimizer steps
    length: int = 0  # the batches of the latest whole epoch


@dataclass(frozen=True)
class Loop:
    sites: tuple[Site, ...] = ()  # of the training loop
    # The passes over any loader that came before the first training, by whether they lie in the loop over epochs:
    before_epochs: tuple[Site, ...] = ()
    in_each_epoch: tuple[Site, ...] = ()
    totals: Totals | None = None  # None if they were not recorded
    lead: int = 0  # batches by which the script's fetching stays ahead of its training
    cap: int | None = None  # the step at which it broke off the epoch before
    is_rebuilt: bool = False  # whether it prepares a new loader for each pass
