"""Every rule about what a script's loops mean.

A loader sees only `iter` and `next`, and has to answer two questions from them: which pass a checkpoint should
describe, and which pass after a load should go to the position. The rules rest on what `activity.py` observes. Only a
script that is never seen to train is judged by the shape of its loops.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any
from weakref import WeakSet

from ..checkpoint.layout import Layout
from ..checkpoint.position import Position
from ..checkpoint.resume import Outcome, Resume
from ..messages import explain, warn_once
from ..settings import settings
from ..state import rng
from .activity import activity
from .passes import Pass, Plan
from .resume_check import ResumeCheck
from .tracker import Tracker

_everyones: "WeakSet[ScriptRules]" = WeakSet()
_clock = count()


class ScriptRules:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self.check: ResumeCheck | None = None
        self._trains: bool | None = None  # whether this loader is known to be trained on, in this run or the saved one
        self._trained: Pass | None = None  # the latest pass that was
        self.steps_trained = 0
        self._window = 0  # `Position.window`
        self._cap: int | None = None  # the step at which the script has broken off an epoch, to begin another
        self._set_aside: str | None = None  # why a loaded position is not used
        self._is_steered: Callable[[], bool] = lambda: False
        self._is_first_skip = False
        self._is_for_skips_only = False
        self._draws_at_load: rng.RngState | None = None  # if other loaders have been read since
        self.made_at = self.closed_at = next(_clock)
        _everyones.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return ScriptRules, (self._tracker,)

    @property
    def latest(self) -> Pass | None:
        return self._tracker.latest

    @property
    def _is_training_visible(self) -> bool:
        """Whether the script has been seen to train on any loader, in this run or in the saved one."""
        return activity.has_trained or self._trains is not None

    @property
    def may_be_trained_on(self) -> bool:
        return bool(self._trains) or not self._is_training_visible

    # After a load

    def load(self, resume: Resume, layout: Layout) -> None:
        position = resume.position
        self.check = None
        if resume.outcome is Outcome.SET_ASIDE:
            self._set_aside = resume.reason
            self._tracker.unload()
            return
        self._tracker.load(resume)
        if resume.outcome is not Outcome.RESTART:
            self.check = ResumeCheck(resume, self._tracker.steps_that_mean_the_position(layout))
        self._trains = position.trains
        self._trained = self._set_aside = self._draws_at_load = None
        self._window = position.window
        self._cap = position.step if position.capped else None
        self._is_first_skip = True
        self._is_for_skips_only = position.capped

    @property
    def is_in_training_loop(self) -> bool:
        return self._trained in self._tracker.open

    def go_on_after_load(self, current: Pass) -> None:
        """The script has loaded a checkpoint inside its training loop, and asks that loop for its next batch."""
        self._tracker.reopen(current)
        self._trained = current
        self._trains = True
        self.check = None
        warn_once(
            "A checkpoint was loaded inside the training loop, and that loop has gone on. As on stock, the data goes "
            "on from where it was. To roll the data back too, leave the loop after the load and start it again."
        )

    def step_to_skip_to(self, asked: int) -> int:
        """For `skip_first_batches`. Only the first one after a load may get another step than it asks for."""
        if asked and self._set_aside:
            explain(
                f"The checkpoint's position does not fit this loader ({self._set_aside}), so {asked} batches of "
                "another order are skipped, as on stock. Samples of this epoch may be lost or repeated."
            )
        resume = self._tracker.resume
        is_first = self._is_first_skip
        self._is_first_skip = False
        if resume is None or not is_first or not (settings.trust_checkpoint or resume.outcome is Outcome.RESTART):
            return asked
        if resume.position.finished and asked < resume.position.step / 2:
            return 0  # The script has gone on to the next epoch, and does not ask for the rest of the saved one.
        return self._tracker.saved_step

    def on_set_epoch(self) -> None:
        """If the script is about to begin the same epoch, a loop that it has left after one batch was a peek."""
        tracker = self._tracker
        left = tracker.latest
        if left is not None and left.closed and left.epoch == tracker.iteration and not self._is_a_real_loop(left):
            tracker.latest = None

    def plan(self, asked: int | None, layout: Layout, continues_after_break: bool) -> Plan | None:
        """How a new pass begins; None if it is empty. `asked` is None for plain iteration."""
        tracker = self._tracker
        if any(map(self._has_used_the_position, tracker.open)):  # This pass is nested in the resumed one.
            tracker.use_up_position()
        if self._is_rest_of_finished_epoch(asked):
            return None
        plan = replace(self._plan(asked, layout, continues_after_break), is_skip=asked is not None)
        if plan.resume is not None and self._draws_at_load is not None:
            rng.restore(self._draws_at_load)  # The saved run did no such reading in the middle of its loop.
            self._draws_at_load = None
        return plan

    def _plan(self, asked: int | None, layout: Layout, continues_after_break: bool) -> Plan:
        tracker = self._tracker
        resume = tracker.resume
        from_top = tracker.plan_from_top(asked or 0)
        if resume is None:
            return from_top
        position = resume.position
        if position.layout is not None and position.epoch != tracker.iteration:  # Stock does not store the epoch.
            tracker.resume = None
            if continues_after_break and position.in_epoch and not position.finished:
                return replace(from_top, resume=resume, seek=True)
            if tracker.iteration < position.epoch:
                self.check = None
                explain(
                    f"The checkpoint is in epoch {position.epoch}, but set_epoch({tracker.iteration}) was called, so "
                    "its position is dropped. To resume, start the loop over epochs at loader.iteration."
                )
            return from_top
        if asked is None and self._is_for_skips_only:
            tracker.resume = self.check = None
            return from_top
        if asked is None:
            asked = tracker.saved_step if resume.continues else 0
        return tracker.plan_from_position(asked, layout)

    def _is_rest_of_finished_epoch(self, asked: int | None) -> bool:
        """Whether a script that saved on an epoch's last batch is now asking for the rest of that epoch."""
        tracker = self._tracker
        resume = tracker.resume
        if resume is None or not resume.position.finished:
            return False
        position = resume.position
        if asked is None and position.in_epoch and position.in_epoch.closed:
            tracker.resume = None  # That loop was over, so this is a new one, whatever its number.
            return False
        if tracker.iteration != position.epoch:
            skips_whole_epoch = position.step > 0 and asked == position.step
            is_rest = tracker.iteration == position.next_epoch and skips_whole_epoch
        elif asked is None:
            is_rest = resume.continues
        else:
            is_rest = asked >= position.step
        if is_rest:
            tracker.iteration = position.next_epoch
            tracker.resume = replace(resume, continues=False)
        return is_rest

    def _has_used_the_position(self, each: Pass) -> bool:
        """A peek leaves the position to the real loop."""
        resume = self._tracker.resume
        if resume is None or each.plan.resume is None:
            return False
        if each.trained_step is not None or (each.exhausted and resume.continues):
            return True
        return not self._trains and (each.exhausted or each.step > self._tracker.saved_step + 1)

    # While a pass runs

    def open(self, new: Pass, is_steered: Callable[[], bool]) -> None:
        """`is_steered` says that the script has told its sampler or stream where to start."""
        new.is_nested = self._is_inside_another_loop()
        self._tracker.open.append(new)
        activity.open[new] = self._on_training
        self._is_steered = is_steered
        if self.check is not None:
            self.check.on_own_pass(new)
        for other in list(_everyones):
            if other is not self:
                other.on_other_pass()

    def on_other_pass(self) -> None:
        resume = self._tracker.resume
        if resume is not None and self._trains and not self._tracker.open:
            position = resume.position
            if position.is_mid_epoch and position.was_inside_loop and self._draws_at_load is None:
                self._draws_at_load = rng.capture()
        if self.check is not None:
            self.check.on_other_pass()

    def _on_training(self, current: Pass, is_innermost: bool) -> None:
        before = self._trained
        if before is not current and before is not None and before.closed and not before.finished:
            self._cap = before.step
        self._trains = True
        self._trained = current
        self.steps_trained += 1
        if not is_innermost:
            return
        if self.check is not None and not self._is_steered():
            self.check.on_training(current)
        # A resumed pass may have skipped by `continue` before its first step.
        if current.trained_step is not None or not self._window:
            self._window = max(self._window, current.step - (current.trained_step or current.plan.first_step))

    def close(self, left: Pass) -> None:
        tracker = self._tracker
        left.closed = True
        activity.open.pop(left, None)
        if left not in tracker.open:
            return
        self.closed_at = next(_clock)
        # A script that breaks on its last batch has had the whole epoch. An evaluation that does is as on stock.
        tracker.close(left, counts_as_epoch=left.finished and self._is_a_real_loop(left))
        if self._has_used_the_position(left):
            tracker.use_up_position()
        elif left.plan.is_skip and left.handed_out:
            self._is_for_skips_only = True
        # Back to the loop around this one, unless that is only an iterator left over from a peek.
        outer = tracker.open[-1] if tracker.open else None
        if tracker.latest is left and outer is not None and self._is_still_running(outer, left):
            tracker.latest = outer

    def _is_still_running(self, outer: Pass, inner: Pass) -> bool:
        if outer.finished and outer.epoch != inner.epoch:
            return False
        if activity.has_trained and self._trains:
            is_training_loop = self._trained is None or self._trained is outer
            return is_training_loop and inner.trained_step is None
        return outer.step > 1 or inner.step <= 1

    def _is_a_real_loop(self, each: Pass) -> bool:
        """Rather than a peek, or an evaluation that was broken off."""
        if self._is_training_visible:
            return each.trained_step is not None
        return not each.is_nested and (each.handed_out > 1 or each.plan.is_skip)

    def _is_inside_another_loop(self) -> bool:
        return any(each.handed_out and each not in self._tracker.open for each in activity.open)

    # At a save

    def pass_to_save(self, continues_after_break: bool) -> Pass | None:
        """The pass that a checkpoint should describe. None if the next one starts from the top, or from the load."""
        tracker = self._tracker
        latest = tracker.latest
        if latest is None or continues_after_break:
            return latest
        if latest in tracker.open:
            return self._trained if self._trained in tracker.open else latest
        if latest.finished and tracker.iteration > latest.epoch:
            return latest if tracker.iteration == latest.epoch + 1 + latest.nested_epochs else None
        # A loop that was broken off is training that was stopped in order to save, or else a capped evaluation.
        if self._is_training_visible:
            stopped = self._trained
            return stopped if stopped and not stopped.finished and stopped.epoch == tracker.iteration else None
        return latest if latest.epoch == tracker.iteration and self._looks_like_training(latest) else None

    def _looks_like_training(self, left: Pass) -> bool:
        if left.is_nested or self._is_inside_another_loop():
            return False
        if any(self._follows_epoch_of(other, left) for other in _everyones):
            warn_once(
                "A loop was left by break after another loader's whole epoch, and accelerator.backward was never "
                "called, so it is taken for an evaluation and starts over after a resume. To keep its position, save "
                "before the break."
            )
            return False
        return True

    def _follows_epoch_of(self, other: "ScriptRules", left: Pass) -> bool:
        theirs = other.latest
        if theirs is None or not theirs.finished or theirs.step < left.step:
            return False
        return other.made_at < self.made_at < other.closed_at < self.closed_at

    def with_loop_facts(self, position: Position, of: Pass | None) -> Position:
        """`position` with what was seen of the script's loop."""
        trains = bool(self._trains) if activity.has_trained else self._trains
        if of is None:
            return replace(position, trains=trains, window=self._window)
        return replace(
            position,
            trains=trains,
            window=self._window,
            untrained=min(position.step - (of.trained_step or of.plan.first_step), self._window),
            capped=position.step == self._cap and not position.finished,
            nested_epochs=of.nested_epochs,
        )
