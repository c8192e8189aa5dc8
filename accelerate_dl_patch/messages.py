"""How the patch talks to users: log lines, warnings that come once, and the replay progress bar.

An inexact resume has one cause and many symptoms. The user hears the cause if it is known, and else one symptom.
"""

import inspect
import logging
import sys
import traceback
import warnings
from collections.abc import Iterable

from tqdm import tqdm

from .errors import PatchWarning
from .process import process_rank

logger = logging.getLogger("accelerate_dl_patch")
_warned: set[str] = set()
# Since the latest load:
_causes: list[str] = []
_informed: set[str] = set()


class _UnlessConfigured(logging.Handler):
    """Shows our few lines to scripts that never set logging up."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and logger.handlers == [self]:
            print(f"[{logger.name}] {record.getMessage()}", file=sys.stderr)


logger.addHandler(_UnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def is_main_process() -> bool:
    return process_rank() == 0


def inform(message: str) -> None:
    if is_main_process():
        logger.info(message)


def inform_once(message: str, topic: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        inform(message)


def inform_of_resume(message: str) -> None:
    """Once for each load, although a peek may go to the same place before the training loop does."""
    if message not in _informed:
        _informed.add(message)
        inform(message)


def warn_once(message: str, *, any_rank: bool = False) -> None:
    """Warn on the main process or, for what one rank alone can notice, on `any_rank`."""
    if message not in _warned and (any_rank or is_main_process()):
        _warned.add(message)
        warnings.warn(message, PatchWarning, stacklevel=2)


def warn_inexact(cause: str, *, any_rank: bool = False) -> None:
    """Warn of something that makes the present resume inexact."""
    _causes.append(cause)
    warn_once(cause, any_rank=any_rank)


def warn_of_symptom(symptom: str) -> None:
    """Warn of what an inexact resume looks like on this rank, unless the user has been told its cause."""
    if not _causes:
        _causes.append(symptom)
        warn_once(symptom, any_rank=True)


def script_line() -> str:
    """The line of the user's script that has led here."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("accelerate", "accelerate_dl_patch"):
            return f"{frame.f_code.co_filename}:{line}"
    return "the script"


def begin_resume() -> None:
    _causes.clear()
    _informed.clear()


def replaying(count: int, unit: str) -> Iterable[int]:
    """`range(count)`, with a progress bar on the main process."""
    return tqdm(range(count), desc="Replaying the data stream", unit=unit, disable=not is_main_process())
