"""Where a loader is: its epoch, its passes, and the position that it has loaded.

This is arithmetic only. Which pass counts, and when a loaded position applies, is for `script_rules.py` to say. The
loaders that `skip_first_batches` returns share the tracker of their original.
"""

import math
from dataclasses import replace
from typing import Any

from ..checkpoint.layout import Layout
from ..checkpoint.resume import Outcome, Resume
from .passes import Pass, Plan


class Tracker:
    def __init__(self, iteration: int) -> None:
        self.iteration = iteration  # the epoch that the next pass will be
        self.resume: Resume | None = None  # until a pass has used it up
        self.open: list[Pass] = []  # outermost first
        self.latest: Pass | None = None  # the pass that last handed out a batch
        self._label: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracker, (self.iteration,), {"resume": self.resume, "_label": self._label}

    def load(self, resume: Resume) -> None:
        self.resume = resume
        self.iteration = resume.position.next_epoch
        self.latest = None
        self.open = []  # A loop that rolls back from the inside has no more say, unless it goes on.
        self._label = None

    def unload(self) -> None:
        self.resume = None
        self._label = None

    def reopen(self, current: Pass) -> None:
        """Undo a load that the script has made inside `current`."""
        self.unload()
        self.iteration = current.epoch + current.nested_epochs
        self.open.insert(0, current)
        self.latest = current

    @property
    def saved_step(self) -> int:
        assert self.resume is not None
        return self.resume.position.step if self._label is None else self._label

    def relabel(self, step: int) -> None:
        """Count the loaded position as `step`, for a caller that numbers steps differently."""
        self._label = step

    def steps_that_mean_the_position(self, layout: Layout) -> set[int]:
        """After a resize, a script may keep its own step count, or convert it to the new batch size."""
        assert self.resume is not None
        before = self.resume.resized_from and self.resume.resized_from.samples_per_step
        now = layout.samples_per_step
        if not before or not now:
            return {self.saved_step}
        samples = self.saved_step * before
        if not samples:
            return {0}
        rounded_down = samples // now
        rounded_up = math.ceil(samples / now)
        return {self.saved_step, rounded_down, rounded_up} - {0}  # A skip of no steps means the top of the epoch.

    def steps_skipped(self, first_step: int, layout: Layout) -> int:
        """How many of the epoch's steps a skip to `first_step` leaves out."""
        resume = self.resume
        if not (first_step and resume and resume.resized_from and resume.position.samples and layout.samples_per_step):
            return first_step
        beyond = self._steps_beyond_position(first_step, layout)
        if beyond < 0:
            return first_step
        return resume.position.samples // layout.samples_per_step + beyond

    def _steps_beyond_position(self, first_step: int, layout: Layout) -> int:
        return 0 if first_step in self.steps_that_mean_the_position(layout) else first_step - self.saved_step

    def plan_from_top(self, first_step: int) -> Plan:
        return Plan(first_step, advance=first_step)

    def plan_from_position(self, first_step: int, layout: Layout) -> Plan:
        resume = self.resume
        assert resume is not None
        beyond = self._steps_beyond_position(first_step, layout)
        from_top = replace(self.plan_from_top(first_step), resume=resume)
        if beyond < 0:
            return from_top
        if resume.position.in_epoch is not None:
            return Plan(first_step, resume, seek=True, advance=beyond)
        if resume.outcome is Outcome.REPLAY and not resume.position.traded:
            return Plan(first_step, resume, replay=resume.position.step, advance=beyond)
        return from_top

    def advance(self, current: Pass) -> None:
        if current.step and current in self.open:
            self.latest = current

    def use_up_position(self) -> None:
        """The resumed pass is the real loop, so the passes that had been nested in the saved one count again."""
        assert self.resume is not None
        position = self.resume.position
        if not position.finished and self.iteration >= position.epoch:
            self.iteration += position.nested_epochs
        self.resume = None

    def close(self, left: Pass, counts_as_epoch: bool) -> None:
        self.open.remove(left)
        if left.exhausted and left.finished:  # as on stock, whatever has happened to the number since
            self.iteration += 1
            for outer in self.open:
                outer.nested_epochs += 1
        elif counts_as_epoch and self.iteration == left.epoch + left.nested_epochs:
            self.iteration += 1
