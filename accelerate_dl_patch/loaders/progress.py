"""Where a loader is: its epoch, its passes, and which of them a checkpoint describes.

That is the latest pass that was trained on. Only where no training is seen at all, as in a job that just embeds its
data, does a loop count for having gone past one batch. The loaders that `skip_first_batches` returns share the progress
of their original.
"""

from dataclasses import replace
from itertools import count
from typing import Any

from ..checkpoint.position import Position, Totals
from ..messages import warn_once
from ..sources.bad_samples import tally
from ..state import rng
from .in_flight import Moment, exception_at_hand, graph_nodes
from .observer import EndedPass, LoopObserver, Training, activity
from .passes import Pass

_turns = count()


class Progress:
    def __init__(self, iteration: int) -> None:
        self.iteration = iteration  # the epoch that the next pass will be
        self.open: list[Pass] = []  # outermost first
        self.latest: Pass | None = None  # the pass that last handed out a batch
        self.trained: Pass | None = None  # the latest one that was trained on
        self.joint_steps = 0  # that all ranks have trained on
        self.moments: dict[Pass, Moment] = {}  # when each asked for the first batch that it has yet to train on
        self.observer = LoopObserver()
        self._made_at = next(_turns)
        self.closed_at = self._made_at  # orders the loaders by their latest use

    def __reduce__(self) -> tuple[Any, ...]:
        return Progress, (self.iteration,), {"observer": self.observer}

    @property
    def is_training_visible(self) -> bool:
        """Whether the script has been seen to train on any loader, in this run or in the saved one."""
        return activity.has_trained or self.observer.trains is not None

    @property
    def is_in_training_loop(self) -> bool:
        return self.trained in self.open

    def load(self, position: Position, epoch: int, totals: Totals) -> None:
        self.observer.load(position, totals)
        self.iteration = epoch
        self.latest = self.trained = None
        self.open = []  # A loop that rolls back from the inside has no more say, unless it goes on.

    def reopen(self, current: Pass) -> None:
        """Undo a load that the script has made inside `current`."""
        self.iteration = current.epoch + current.nested_epochs
        self.open.insert(0, current)
        self.latest = self.trained = current

    def set_epoch(self, epoch: int, continues_after_break: bool) -> None:
        self.iteration = epoch
        left = self.latest
        if left is None or continues_after_break:
            return
        begins_anew = left.closed and left.epoch == epoch
        if begins_anew and not self._counts(left):
            self.latest = None

    # While a pass runs

    def begin(self, new: Pass) -> None:
        new.is_nested = any(each.handed_out and each not in self.open for each in activity.open)
        last = activity.last_pass
        new.follows_steps = last.whole_steps if last.made_at < self._made_at < last.closed_at else 0
        self.observer.note_opening(new.opener, is_nested=any(each.trained_step is not None for each in activity.open))
        self.moments = {each: moment for each, moment in self.moments.items() if each in (*self.open, self.latest)}
        self.open.append(new)

    def advance(self, current: Pass) -> None:
        if current.step and current in self.open:
            self.latest = current

    def note_moment(self, current: Pass) -> None:
        """The script asks for a batch. This counts if it is done with all that it has had."""
        untrained = current.step - (current.trained_step or current.plan.first_step)
        has_dropped_them = current.trained_step is not None and untrained >= self.observer.window > 0
        if untrained and not has_dropped_them:
            return
        position = current.position_later()
        handling = exception_at_hand()
        self.moments[current] = Moment(
            next(_turns), current.step, position, rng.capture(), self.joint_steps, graph_nodes(), handling
        )

    def note_training(self, current: Pass, training: Training) -> None:
        self.observer.note_training(current, training)
        if current.trained_step != current.step:
            self.trained = current
            self.joint_steps += training.is_joint
        if current.trained_step is None and current.on_first_training is not None:
            current.number = self.observer.passes
            current.on_first_training(current)
        current.trained_step = current.step
        if training.is_update:
            current.updated_step = current.step

    def close(self, left: Pass) -> None:
        self.open.remove(left)
        self.closed_at = next(_turns)
        activity.last_pass = EndedPass(self._made_at, self.closed_at, left.step if left.finished else 0)
        if left is self.trained:
            self.observer.note_close(left)
        if left.exhausted and left.finished:  # as on stock, whatever has happened to the number since
            self.iteration += 1
            for outer in self.open:
                outer.nested_epochs += 1
        elif left.finished and self._counts(left) and self.iteration == left.epoch + left.nested_epochs:
            self.iteration += 1  # A script that breaks on its last batch has had the whole epoch.
        if self.latest is left and self.open and self._is_still_running(self.open[-1], left):
            self.latest = self.open[-1]

    def _is_still_running(self, outer: Pass, inner: Pass) -> bool:
        """Rather than an iterator that is left over from a peek."""
        if outer.finished and outer.epoch != inner.epoch:
            return False
        if self.observer.trains:
            return self.trained in (None, outer) and inner.trained_step is None
        return outer.step > 1 or inner.step <= 1

    def _counts(self, each: Pass) -> bool:
        """Whether it is more than a peek, or an evaluation that was broken off."""
        if self.is_training_visible:
            return each.trained_step is not None
        return not each.is_nested and (each.handed_out > 1 or each.plan.is_skip)

    # At a save

    def pass_to_save(self, continues_after_break: bool) -> Pass | None:
        """None if the next pass starts from the top, or from a loaded position."""
        latest = self.latest
        if latest is None or continues_after_break:
            return latest
        if latest in self.open:
            return self.trained if self.trained in self.open else latest
        if latest.finished and self.iteration > latest.epoch:
            return latest if self.iteration == latest.epoch + 1 + latest.nested_epochs else None
        # A loop that was broken off is training that was stopped in order to save, or else a capped evaluation.
        stopped = self.trained if self.is_training_visible else latest
        if stopped is None or stopped.epoch != self.iteration:
            return None
        if self.is_training_visible:
            return None if stopped.finished else stopped
        if stopped.is_nested or any(each.handed_out for each in activity.open):
            return None
        if stopped.step > stopped.follows_steps:
            return stopped
        warn_once(
            "A loop was left by break after another loader's whole epoch, and no training was seen, so it is taken "
            "for an evaluation and starts over after a resume. To keep its position, save before the break."
        )
        return None

    def pass_in_flight(self, saves_model: bool) -> Pass | None:
        """The training loop, if a save has to go back to its moment.

        Without the model, a state may be meant for a later save, so only an interruption counts then.
        """
        current = self.trained if self.trained in self.open else self.latest
        if current is None or current not in self.moments or current.exhausted or not self._may_be_trained_on(current):
            return None
        moment = self.moments[current]
        has_trained_since = (current.trained_step or 0) > moment.step and not activity.is_in_backward
        waiting = current.step - moment.step
        if has_trained_since or waiting > max(self.observer.window, 1):
            return None
        if moment.has_been_interrupted:
            return current
        is_unused = waiting == self.observer.window == 1 and (current.closed or graph_nodes() == moment.graph_nodes)
        # An iterator that is advanced beside the training loop, as for validation, has used its batch.
        is_between_steps = any(each.trained_step == each.step for each in activity.open)
        return current if saves_model and is_unused and not is_between_steps else None

    def _may_be_trained_on(self, each: Pass) -> bool:
        if not self.is_training_visible:  # The run may have failed at its very first batch.
            return each.plan.resume is None and each.epoch == 0 and each.step == 1
        is_known_loop = each.plan.is_loop or self.observer.has_seen_training_in(each.opener)
        return each is self.trained or is_known_loop or (bool(self.observer.trains) and not each.closed)

    def with_observations(self, position: Position, of: Pass | None) -> Position:
        observer = self.observer
        trains = bool(observer.trains) if activity.has_trained else observer.trains
        loop = observer.as_loop()
        position = replace(position, trains=trains, window=observer.window, loop=loop, bad_samples=tuple(tally.keys))
        if of is None:
            return position
        waiting = max(position.step - (of.trained_step or of.plan.first_step), 0)
        return replace(
            position,
            untrained=min(waiting + loop.lead, observer.window, position.step),
            capped=position.is_mid_epoch and position.step - waiting == loop.cap,
            nested_epochs=of.nested_epochs,
        )
