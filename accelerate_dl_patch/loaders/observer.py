"""Watching how the script trains, so that a checkpoint can say so. `Loop` in `checkpoint/position.py` is the record.

A loader cannot tell by itself whether it is trained on, evaluated on or only peeked at. But `accelerator.backward` and
every optimizer's step report here, and the loops that are open show which batches are meant.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..checkpoint.position import Loop, Position, Site, Totals
from ..patches import Function
from ..ranks import progress
from . import sites
from .passes import Pass
from .sites import Opener


class Training(NamedTuple):
    """One call that trains, as it concerns one pass."""

    is_update: bool  # whether an optimizer steps
    is_joint: bool  # whether it goes through Accelerate, and so all ranks make it
    is_innermost: bool  # False for a pass with a newer one beside it, such as an iterator left over from a peek


class EndedPass(NamedTuple):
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
    is_in_backward: bool = False  # It stays set if that raises.
    accumulation_step: int | None = None  # `Accelerator.step`, as of the latest `backward` that has returned
    last_pass: EndedPass = field(default_factory=EndedPass)  # the latest one to end


activity = Activity()


def note_training(is_update: bool, is_joint: bool = True) -> None:
    """The batches that have been handed out since the last call are trained on."""
    if torch.compiler.is_compiling():
        activity.has_compiled_training = True
        if is_update:
            activity.has_compiled_update = True
        return
    activity.has_trained = True
    activity.is_in_backward = False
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
    def backward(self: Any, *args: Any, **kwargs: Any) -> Any:
        note_training(is_update=False)
        if torch.compiler.is_compiling():
            return stock(self, *args, **kwargs)
        activity.is_in_backward = True
        result = stock(self, *args, **kwargs)
        activity.is_in_backward = False
        activity.accumulation_step = self.step
        return result

    return backward


def noting_step(stock: Function) -> Function:
    """Scripts count a step that mixed precision leaves out, although torch's optimizer never hears of it."""

    @functools.wraps(stock)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        note_training(is_update=self.gradient_state.sync_gradients)
        return stock(self, *args, **kwargs)

    return step


MOST_WINDOW = 64  # batches that a resume holds while it waits for the script to train on them
_MOST_SITES = 16  # of each kind


@dataclass
class _Script:
    """What all loaders' observers share."""

    latest_trained: "LoopObserver | None" = None
    # The passes that it has opened since its latest optimizer step, each with the `id` of its loader's observer:
    openers: dict[Opener, int] = field(default_factory=dict)
    has_updated: bool = False  # since the last of them


_script = _Script()


class LoopObserver:
    """Made when the loader is prepared."""

    def __init__(self) -> None:
        self.trains: bool | None = None  # as in `Position`
        self.window = 0
        self._loop = Loop(totals=Totals())  # without the sites that this run has seen
        self.totals = Totals()
        self.prepared_at = sites.here()
        self._early: dict[Opener, bool] = {}  # the passes before the first update, and whether each was this loader's
        self._trained: dict[Opener, tuple[sites.Stack, bool]] = {}  # where each trains, and whether it has updated
        self.passes = 0  # that were trained on
        self._first_window = 0
        self._longest_gap = 0
        self.left_at: int | None = None  # the step at which the latest of them was broken off
        self._left: Opener | None = None  # of that pass
        self._knows_early_passes = False

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            LoopObserver,
            (),
            {"trains": self.trains, "window": self.window, "_loop": self._loop, "totals": self.totals},
        )

    def load(self, position: Position, totals: Totals) -> None:
        self.trains = position.trains
        self.window = position.window
        self._loop = position.loop
        self.totals = totals
        self.left_at = None
        # What comes before the training now may be there only because this is a resume.
        self._knows_early_passes = bool(position.loop.sites)

    # Watching

    def note_opening(self, opener: Opener, is_nested: bool) -> None:
        if _script.has_updated:
            _script.openers = {}
            _script.has_updated = False
        if not is_nested:
            _script.openers[opener] = id(self)
        if len(_script.openers) > _MOST_SITES:
            del _script.openers[next(iter(_script.openers))]

    def note_training(self, current: Pass, training: Training) -> None:
        """Before `current` has noted it."""
        if current.trained_step is None:
            self._note_first_training(current)
        elif current.trained_step != current.step:
            gap = current.step - current.trained_step
            self._longest_gap = max(self._longest_gap, gap)
            self.window = max(self.window, gap)
            self._add(batches=gap)
        # An iterator that is left over from a peek is beside the training loop for one step only.
        is_sure = training.is_innermost or current.trained_step not in (None, current.step)
        is_fresh = current.trained_step != current.step
        if is_sure and is_fresh and not current.is_training_loop:
            current.is_training_loop = True
            self._trained[current.opener] = sites.here(), False
        if training.is_update and current.updated_step != current.step:
            self._note_update(current)

    def _note_first_training(self, current: Pass) -> None:
        before = _script.latest_trained
        if self.trains is None and before is not None and before.prepared_at.lines == self.prepared_at.lines:
            self._take_over(before)
        _script.latest_trained = self
        if not self._knows_early_passes:
            self._early = {opener: owner == id(self) for opener, owner in _script.openers.items()}
        self.trains = True
        self.passes += 1
        position = current.plan.position
        if position is not None and position.is_mid_epoch:
            self._add(batches=current.step - position.step + position.untrained - self._loop.lead)
            return
        self.totals = self.totals._replace(batches=self.totals.batches + current.step, epoch_updates=0)
        if self.left_at is not None and self._left is not None and self._is_another_loop(self._left, current):
            del self._trained[self._left]  # It was a warm-up.
        elif self.left_at is not None:
            self._loop = replace(self._loop, cap=self.left_at)
        if not current.plan.follows_load and current.handed_out <= MOST_WINDOW:
            self._first_window = min(self._first_window or MOST_WINDOW, current.handed_out)
            self.window = max(self.window, self._first_window)

    def _is_another_loop(self, left: Opener, current: Pass) -> bool:
        if left not in self._trained or left.next.lines == current.opener.next.lines:
            return False
        training, _ = self._trained[left]
        now = sites.here()
        is_same_site = sites.site_of(left.next, training) == sites.site_of(current.opener.next, now)
        return not is_same_site and training.lines != now.lines

    def _take_over(self, before: "LoopObserver") -> None:
        """The script has prepared this loader where it prepared the one that it trained on until now."""
        self.window = before.window
        self._loop = before.as_loop()
        self.totals = before.totals
        self.left_at = before.left_at
        self._knows_early_passes = True

    def _note_update(self, current: Pass) -> None:
        if current.is_training_loop and current.opener in self._trained:
            self._trained[current.opener] = self._trained[current.opener][0], True
        _script.has_updated = self._knows_early_passes = True
        self._add(updates=1)
        earlier = current.updated_step if current.plan.follows_load else current.updated_step or current.plan.first_step
        if earlier is not None:
            self.totals = self.totals._replace(accumulation=max(self.totals.accumulation, current.step - earlier))

    def _add(self, batches: int = 0, updates: int = 0) -> None:
        totals = self.totals
        self.totals = totals._replace(
            batches=totals.batches + batches,
            updates=totals.updates + updates,
            epoch_updates=totals.epoch_updates + updates,
        )

    def note_close(self, left: Pass) -> None:
        """Of a pass that was trained on."""
        self.left_at = None if left.finished or left.plan.is_filler else left.trained_step
        self._left = left.opener
        if left.finished:
            self._loop = replace(self._loop, cap=None)
            self.totals = self.totals._replace(length=left.step)

    # At a save

    def has_seen_training_in(self, opener: Opener) -> bool:
        return any(known.next.lines == opener.next.lines for known in self._trained)

    def as_loop(self) -> Loop:
        loop = replace(self._loop, totals=self.totals)
        if self._first_window and self._longest_gap:
            loop = replace(loop, lead=max(self._first_window - self._longest_gap, 0))
        # A pass with `backward` and no optimizer's step collects statistics, unless that is all the training there is.
        updated = {opener: stack for opener, (stack, has_updated) in self._trained.items() if has_updated}
        trained = updated or {opener: stack for opener, (stack, _) in self._trained.items()}
        if not trained:
            return loop
        opener, training = next(iter(trained.items()))
        early = [each for each in self._early if each not in trained]
        recurring = [each for each in early if sites.is_in_epoch_loop(each.next, opener.next, training)]
        found = [sites.site_of(stack, training) for each, training in trained.items() for stack in each]
        # A statement that has also opened a pass of another kind tells nothing.
        others = [each.next for each in early if self._early[each]]
        telling = [site for site in found if site and not any(sites.is_at(other, site) for other in others)]
        is_rebuilt = self.passes == 1 and sites.is_in_epoch_loop(self.prepared_at, opener.next, training)
        once = [each for each in early if each not in recurring]
        return replace(
            loop,
            sites=_joined(telling, loop.sites),
            before_epochs=_joined(_sites_of(once, opener, training), loop.before_epochs),
            in_each_epoch=_joined(_sites_of(recurring, opener, training), loop.in_each_epoch),
            is_rebuilt=is_rebuilt,
        )


def _sites_of(openers: list[Opener], trained: Opener, training: sites.Stack) -> list[Site]:
    found = (sites.site_of(opener.next, training) for opener in openers)
    # Their statements are no part of the training loop, so only their own words may identify them.
    own_words = [site._replace(training_statement=-1) for site in found if site is not None]
    return [site for site in own_words if not sites.is_at(trained.next, site)]  # as in `for stage in stages: stage()`


def _joined(new: list[Site], old: tuple[Site, ...]) -> tuple[Site, ...]:
    return tuple(dict.fromkeys([*new, *old]))[:_MOST_SITES]
