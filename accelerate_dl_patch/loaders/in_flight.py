"""Batches that the script has been handed but has not trained on. A save gives them back, so that a resume has them.

Each time that the script asks for a batch after training on the one before, the pass notes that `Moment`. A save goes
back to it if something has broken into the script since, or if the script has not begun to use the batch.
"""

import inspect
import signal
import sys
import traceback
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

import torch

from ..checkpoint.position import Position
from ..state import rng


class Moment(NamedTuple):
    number: int  # orders the moments of all loaders
    step: int
    position: Callable[[], Position]
    rng_state: rng.RngState
    joint_steps: int  # as in `Progress`
    graph_nodes: int
    handling: object  # `exception_at_hand`, for a script that does all its training inside an `except` block

    @property
    def has_been_interrupted(self) -> bool:
        """Whether the caller runs on behalf of an exception or a signal that has come since."""
        if exception_at_hand() not in (None, self.handling):
            return True
        handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
        return any(frame.f_code in handlers for frame, _ in traceback.walk_stack(inspect.currentframe()))


def exception_at_hand() -> object:
    """Tells it from others, without keeping its frames alive. Its address alone may be that of an earlier one."""
    kind, error, trace = sys.exc_info()
    return None if error is None else (kind, id(error), trace and trace.tb_lineno)


def _code_of(handler: Any) -> CodeType | None:
    """Of a function, a method, a `partial` or an object that can be called."""
    while isinstance(handler, partial):
        handler = handler.func
    return getattr(handler if hasattr(handler, "__code__") else type(handler).__call__, "__code__", None)


def graph_nodes() -> int:
    """How many autograd has made in this thread."""
    return torch.autograd._get_sequence_nr()  # noqa: SLF001  It has no public name.
