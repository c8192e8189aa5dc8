"""What the script is seen to do, over all of its loaders.

A loader cannot tell by itself whether it is trained on, evaluated on or only peeked at. But `accelerator.backward` and
the optimizer's step report here, and the loops that are open show which are nested.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ..ranks import progress
from .passes import Pass


@dataclass
class Activity:
    open: dict[Pass, Callable[[Pass, bool], None]] = field(default_factory=dict)  # with whom to tell of training
    has_trained: bool = False


activity = Activity()


def note_training() -> None:
    """The batches that have been handed out since the last call are trained on."""
    if torch.compiler.is_compiling():
        return
    activity.has_trained = True
    progress.calls[progress.TRAINING] += 1
    fresh = [each for each in activity.open if each.handed_out and each.trained_step != each.step]
    for each in fresh:
        # An iterator that is left over from a peek is older than the training loop.
        activity.open[each](each, each is fresh[-1])
        if each.trained_step is None and each.on_first_training is not None:
            each.on_first_training(each)
        each.trained_step = each.step
