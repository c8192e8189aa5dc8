"""What becomes of a sample whose error has been caught inside a step.

A step's state counts what the step gives. So a sample that is left out stays in that count as a *gap*, a row that only
says so, and is taken out straight afterwards. That keeps the state right.
"""

from typing import Any

from ....sources.bad_samples import tally
from ....sources.faults import may_pass
from ..edits.former import CannotRepeat
from .places import Finder

GAP = "===LEFT OUT==="  # the column that marks one


def leave_out(error: Exception, finder: Finder, row: dict[str, Any], is_latest: bool) -> None:
    """Raises the error, with the sample's name, unless that may be left out."""
    if may_pass(error) or isinstance(error, CannotRepeat):  # Neither is the sample's fault.
        raise error
    sample = finder.find(row, is_latest)
    tally.leave_out(error, sample.name, sample.identity)
