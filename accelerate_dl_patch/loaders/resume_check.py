"""Telling a script that it has resumed somewhere else than it stopped, where the loader could not put that right."""

from ..checkpoint.position import Position
from ..messages import script_line, warn_inexact
from . import sites
from .observer import activity
from .passes import Pass


class ResumeCheck:
    def __init__(self, position: Position, counts: set[int], window: int) -> None:
        """`counts` are the step numbers that all name the position."""
        self._position = position
        self._window = window
        self._steps = counts if position.is_mid_epoch else {0}
        if position.given_back:  # The script may have dropped those batches on purpose.
            self._steps = self._steps | {position.step + position.given_back}
        self._line = "the script"  # that has opened the latest pass
        self._is_due = position.window > 0  # The saved run was seen to train on this loader.
        self._continued_at = 0  # the step at which a plain loop went on, while the script's cap is not known
        self._is_at_cap = False  # whether the latest loop was broken off after as many steps
        self._trained: Pass | None = None
        self._training: sites.Stack | None = None  # where that pass trains
        self._may_miss_evaluation = position.finished and position.was_inside_loop

    def on_opening(self, new: Pass) -> None:
        if not self._position.trains:  # Then any pass over this loader stands for the training.
            self._trained = new
        if self._is_due:
            self._line = script_line()

    def on_close(self, left: Pass) -> None:
        """Of a pass over any loader."""
        if left.trained_step is None:
            self._check_for_evaluation(left)
        else:
            self._check_for_cap(left)

    def _check_for_evaluation(self, left: Pass) -> None:
        trained = self._trained
        if not self._may_miss_evaluation or left.plan.is_prelude or left is trained:
            return
        if trained is None:
            self._may_miss_evaluation = False  # This is that evaluation.
        elif trained.closed and self._is_in_epoch_loop(left, trained):
            self._may_miss_evaluation = False
            warn_inexact(
                f"The checkpoint was saved on the last batch of epoch {self._position.epoch}, and this script "
                "evaluates after an epoch. The resume has left that evaluation out, so later random draws and "
                "shuffles differ from the saved run's. No sample is lost. To be exact, save after the evaluation."
            )

    def _is_in_epoch_loop(self, left: Pass, trained: Pass) -> bool:
        if self._training is None:
            return trained.finished
        return sites.is_in_epoch_loop(left.opener.next, trained.opener.next, self._training)

    def on_training(self, current: Pass) -> None:
        if self._trained is not None and self._trained is not current:
            self._may_miss_evaluation = False
        self._training = self._training or sites.here()
        self._trained = current
        if current.plan.goes_on and not current.plan.advance:  # Whatever its step is called, it misses nothing.
            self._is_due = False
        if not self._is_due:
            return
        position = self._position
        is_in_later_epoch = position.is_mid_epoch and current.plan.resume is None and not current.plan.first_step
        if is_in_later_epoch:
            self._check_later_epoch(current)
            return
        if current.step in self._steps and len(activity.open) > 1:  # It has skipped here, and trains on another loader.
            return
        self._is_due = False
        if not current.plan.is_skip and position.loop.cap is None:
            self._continued_at = current.plan.first_step
        if not any(self._goes_on_from(step, current) for step in self._steps):
            self._warn(current)

    def _goes_on_from(self, step: int, current: Pass) -> bool:
        earliest = step - (self._position.untrained if step else 0)
        latest = step + self._window
        starts_right = current.plan.first_step == 0 or earliest <= current.plan.first_step <= step
        reached = current.first_used_step or current.step
        return reached == latest or (starts_right and earliest < reached <= latest)

    def _check_later_epoch(self, current: Pass) -> None:
        """The script has left out the rest of the saved epoch, which is right if all its epochs end at that step."""
        position = self._position
        if not position.was_inside_loop or position.capped or current.epoch < position.epoch:
            self._is_due = False
        elif current.step > position.step:
            self._is_due = False
            warn_inexact(
                f"The checkpoint was saved after step {position.step} of epoch {position.epoch}, but the script went "
                f"on with step 1 of epoch {current.epoch}, so the rest of the saved epoch is lost. At "
                f"{self._line}, start the loop over epochs at loader.iteration."
            )

    def _check_for_cap(self, left: Pass) -> None:
        """It shows in two loops in a row that are broken off after as many steps as the checkpoint had."""
        step = self._continued_at
        was_at_cap = self._is_at_cap
        self._is_at_cap = not left.finished and left.trained_step == left.plan.first_step + step
        if was_at_cap and self._is_at_cap:
            warn_inexact(
                f"This script ends its epochs after {step} steps, and the checkpoint was saved there. The loader could "
                f"not know that yet, and went on with step {step + 1} where the saved run began anew. Call "
                "loader.set_epoch(epoch) before each epoch."
            )

    def _warn(self, current: Pass) -> None:
        position = self._position
        saved = min(self._steps)
        where = f"after step {saved} of epoch {position.epoch}" if saved else f"before epoch {position.next_epoch}"
        harm = "lost" if current.step > saved else "trained on again"
        plan = current.plan
        is_unrecognised = plan.follows_load and not (plan.is_loop or plan.is_skip or plan.seek)
        cause = " This loop was not recognised as the saved run's training loop." if is_unrecognised else ""
        remedy = f"iterate over accelerator.skip_first_batches(loader, {saved})"
        warn_inexact(
            f"The checkpoint was saved {where}, but the script went on training at step {current.step}, so samples "
            f"are {harm}.{cause} Unless that is on purpose, at {self._line}, {remedy}."
        )
