"""What the script is seen to do, over all of its loaders.

A loader cannot tell by itself whether it is trained on, evaluated on or only peeked at. But `accelerator.backward` and
every optimizer's step report here, and the loops that are open show which batches are meant.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..patches import Function
from ..ranks import progress
from .passes import Pass


class Training(NamedTuple):
    """One call that trains, as it concerns one pass."""

    is_update: bool  # whether an optimizer steps
    is_joint: bool  # whether it goes through Accelerate, and so all ranks make it
    is_innermost: bool  # False for a pass with a newer one beside it, such as an iterator left over from a peek


class Ended(NamedTuple):
    """A pass. Its times are the turns of `progress.py`."""

    made_at: int = 0  # of its loader
    closed_at: int = 0
    whole_steps: int = 0  # none if it was broken off


@dataclass
class Activity:
    open: dict[Pass, Callable[[Pass, Training], None]] = field(default_factory=dict)  # with whom to tell of training
    has_trained: bool = False
    # Compiled code can set a flag and do no more:
    has_compiled_training: bool = False
    has_compiled_update: bool = False
    last_pass: Ended = field(default_factory=Ended)  # the latest one to end


activity = Activity()


def note_training(is_update: bool, is_joint: bool = True) -> None:
    """The batches that have been handed out since the last call are trained on."""
    if torch.compiler.is_compiling():
        activity.has_compiled_training = True
        if is_update:
            activity.has_compiled_update = True
        return
    activity.has_trained = True
    progress.calls[progress.TRAINING] += is_joint
    begun = [each for each in activity.open if each.handed_out]
    fresh = [each for each in begun if each.trained_step != each.step]
    for each in begun:
        is_innermost = not fresh or each is fresh[-1]
        activity.open[each](each, Training(is_update, is_joint, is_innermost))


def note_compiled_training() -> None:
    """Before a loader moves on or is saved."""
    if activity.has_compiled_training:
        is_update = activity.has_compiled_update
        activity.has_compiled_training = activity.has_compiled_update = False
        note_training(is_update, is_joint=False)


@cache
def watch_optimizers() -> None:
    """Those that the script has not prepared, too."""
    register_optimizer_step_pre_hook(lambda *_: note_training(is_update=True, is_joint=False))


def noting_backward(stock: Function) -> Function:
    @functools.wraps(stock)
    def backward(*args: Any, **kwargs: Any) -> Any:
        note_training(is_update=False)
        return stock(*args, **kwargs)

    return backward


def noting_step(stock: Function) -> Function:
    """Scripts count a step that mixed precision leaves out, although torch's optimizer never hears of it."""

    @functools.wraps(stock)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        note_training(is_update=self.gradient_state.sync_gradients)
        return stock(self, *args, **kwargs)

    return step
