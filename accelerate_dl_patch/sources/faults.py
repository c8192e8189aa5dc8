"""Telling a fault that may pass from an error in the data, and saying where an error was met."""

import asyncio
import sys

from ..messages import logger
from ..state.walk import derives_from

# Libraries' own classes for a lost connection or a timeout: each one's package and name. `integrations/` fills it.
PASSING_ERRORS: list[tuple[str, str]] = []
_MARK = "_may_pass"
_LOST_WORKER = ("DataLoader worker (pid", "DataLoader timed out after")  # torch has no class for these.


def may_pass(error: BaseException) -> bool:
    """Whether it is a dead worker, a lost connection or a timeout."""
    if _MARK in vars(error):
        return True
    if type(error) is RuntimeError:
        return str(error).startswith(_LOST_WORKER)
    if isinstance(error, (ConnectionError, TimeoutError, asyncio.TimeoutError)):
        return True
    return any(derives_from(error, package, name) for package, name in PASSING_ERRORS)


def mark_as_passing(error: BaseException) -> None:
    """For one that has lost its type on the way from a worker."""
    vars(error)[_MARK] = True


def add_note(error: BaseException, note: str) -> None:
    """Its type and its text stay as they are, for the script's `except` clauses."""
    vars(error).setdefault("__notes__", []).append(note)
    if sys.version_info < (3, 11):  # Its tracebacks do not show notes.
        logger.error(note)


def summary_of(error: BaseException) -> str:
    """One line. An error from a worker has the whole traceback in its text, and the cause near the end of that."""
    name = type(error).__name__
    lines = str(error).strip().splitlines() or [""]
    cause = next((line for line in reversed(lines) if f"{name}: " in line), None)
    return (cause or f"{name}: {lines[0]}")[:300]
