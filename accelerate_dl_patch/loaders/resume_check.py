"""Telling a script that it has resumed somewhere else than it stopped.

The loader cannot put that right, because the script keeps its own count of steps. But it can see which batch is the
first to be trained on after a load. If that is not the one after the position, samples are lost or repeated.
"""

from ..checkpoint.resume import Resume
from ..messages import explain, script_line
from .passes import Pass


class ResumeCheck:
    def __init__(self, resume: Resume, steps: set[int]) -> None:
        """`steps` are the step counts that all mean the position."""
        self._resume = resume
        position = resume.position
        self._position = position
        self._steps = steps if position.is_mid_epoch else {0}
        self._lines: dict[Pass, str] = {}
        self._is_due = position.window > 0  # The saved run was seen to train on this loader.
        self._trained: Pass | None = None  # the latest pass that was trained on
        self._continued_at = 0  # the step at which the first of those went on, without being asked to skip
        self._latest: Pass | None = None
        self._has_spent_position = False  # whether any pass has begun from it
        self._may_miss_evaluation = position.finished and position.was_inside_loop
        self.skip_line: str | None = None

    def on_own_pass(self, new: Pass) -> None:
        if self._is_due:
            self._lines[new] = self.skip_line if new.plan.is_skip and self.skip_line else script_line()
        if self._latest is not None and self._latest.finished:
            self._may_miss_evaluation = False
        self._has_spent_position = self._has_spent_position or new.plan.resume is not None
        self._latest = new

    def on_other_pass(self) -> None:
        """A checkpoint on an epoch's last batch is from before the evaluation that follows that epoch."""
        if not self._may_miss_evaluation or (self._latest is not None and not self._latest.closed):
            return
        if self._latest is None:
            self._may_miss_evaluation = False  # This is that evaluation.
        elif self._latest.finished:
            self._may_miss_evaluation = False
            explain(
                f"The checkpoint was saved on the last batch of epoch {self._position.epoch}, and this script "
                "evaluates after an epoch. The resume has left that evaluation out, so later random draws and "
                "shuffles differ from the saved run's. No sample is lost. To be exact, save after the evaluation."
            )

    def on_training(self, current: Pass) -> None:
        if self._trained is not None and self._trained is not current:
            self._check_for_cap(self._trained)
        self._trained = current
        if not self._is_due:
            return
        position = self._position
        if position.is_mid_epoch and current.plan.resume is None and not current.plan.is_skip:
            self._check_later_epoch(current)
            return
        self._is_due = False
        self._continued_at = 0 if current.plan.is_skip else current.plan.first_step
        if not any(self._goes_on_from(step, current) for step in self._steps):
            self._warn(current)
        self._lines.clear()

    def _goes_on_from(self, step: int, current: Pass) -> bool:
        earliest = step - (self._position.untrained if step else 0)
        starts_right = current.plan.first_step == 0 or earliest <= current.plan.first_step <= step
        return starts_right and earliest < current.step <= step + self._position.window

    def _check_later_epoch(self, current: Pass) -> None:
        """The script has left out the rest of the saved epoch, which is right if all its epochs end at that step."""
        position = self._position
        if self._has_spent_position:
            self._is_due = False
            explain(
                f"The checkpoint was saved after step {position.step} of epoch {position.epoch}, but the loop that "
                "went on from there was not trained on, and training began with another epoch. Later shuffles differ "
                f"from the saved run's. Before {self._lines.get(current)}, evaluate on a loader of its own."
            )
        elif not position.was_inside_loop:
            self._is_due = False
        elif current.step > position.step:
            self._is_due = False
            explain(
                f"The checkpoint was saved after step {position.step} of epoch {position.epoch}, but the script went "
                f"on with step 1 of epoch {current.epoch}, so the rest of the saved epoch is lost. At "
                f"{self._lines.get(current)}, start the loop over epochs at loader.iteration."
            )

    def _check_for_cap(self, left: Pass) -> None:
        """The script has left one loop, and trains on in another."""
        step = self._continued_at
        if step and left.handed_out == step and left.closed and not left.finished:
            explain(
                f"This script ends its epochs after {step} steps, and the checkpoint was saved there. The loader could "
                f"not know that yet, and went on with step {step + 1} where the saved run began anew. Call "
                "loader.set_epoch(epoch) before each epoch."
            )

    def _warn(self, current: Pass) -> None:
        position = self._position
        saved = min(self._steps)
        if current.plan.is_skip:
            remedy = f"skip {saved} batches, which is a count of batches and not of optimizer steps"
            remedy += ", or call accelerate_dl_patch.apply(trust_checkpoint=True)"
        elif self._resume.continues and current.step > saved:
            remedy = "remove the `continue` that skips batches: a stateful loader has skipped them already"
        elif current.step > position.window:
            remedy = f"skip {saved} batches"
        else:
            remedy = f"iterate over accelerator.skip_first_batches(loader, {saved})"
            remedy += ", or call accelerate_dl_patch.apply(stateful=True)"
        where = f"after step {saved} of epoch {position.epoch}" if saved else f"before epoch {position.next_epoch}"
        harm = "lost" if current.step > saved else "trained on again"
        explain(
            f"The checkpoint was saved {where}, but the script went on training at step {current.step}, so samples "
            f"are {harm}. At {self._lines.get(current)}, {remedy}."
        )
