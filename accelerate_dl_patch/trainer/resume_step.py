"""The epoch and the step with which Trainer goes on.

Trainer divides its global step by the steps of an epoch to find its place. That is wrong for a stream without a length,
for an epoch that is shorter than its `len`, and after a change of the global batch size. The loader knows its place, so
for the length of that division the global step is a number that gives the loader's answer.
"""

import sys
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from ..checkpoint.decide import Outcome, Resume
from ..checkpoint.layout import Layout
from ..errors import PatchError
from .run import TrainerRun


class EpochAndStep(NamedTuple):
    epoch: int
    steps: int  # of the optimizer, in that epoch

    def moved_by(self, steps: int, budget: "Budget") -> "EpochAndStep":
        if not budget.has_length:
            return EpochAndStep(self.epoch, max(self.steps + steps, 0))
        return EpochAndStep(
            *divmod(max(self.epoch * budget.steps_per_epoch + self.steps + steps, 0), budget.steps_per_epoch)
        )


class Budget:
    """The tuple that `set_initial_training_values` returns. Its middle differs from version to version."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        if not _is_budget(values):
            raise _unknown_trainer(f"set_initial_training_values returned {values}")
        self._values = values
        self.epochs, self.steps_per_epoch = values[:2]
        self.batches_per_epoch, self.max_steps = values[-2:]
        self.has_length = self.epochs != sys.maxsize

    def values(self) -> tuple[Any, ...]:
        return self.epochs, *self._values[1:-1], self.max_steps


def _is_budget(values: Any) -> bool:
    if not isinstance(values, tuple) or len(values) < 4:
        return False
    # They come from the script's arguments, which may be NumPy's numbers.
    return all(isinstance(number, Real) and not isinstance(number, bool) for number in (*values[:2], values[-1]))


@dataclass(frozen=True)
class Override:
    place: EpochAndStep
    loader_step: int | None  # what the position's step is called in Trainer's count
    surplus: int  # optimizer steps that the run has taken beyond what its place would take under this layout


def override_for(
    resume: Resume, run: TrainerRun, layout: Layout, budget: Budget, args: Any, parts: int = 1
) -> Override:
    """Find the position in Trainer's terms, and leave it enough steps and epochs in `budget` to finish the data.

    Trainer gets each of the loader's batches in `parts` pieces.
    """
    position = resume.position
    accumulation = args.gradient_accumulation_steps
    step = position.step
    if resume.resized_from is not None and step and layout.samples_per_step:
        step = run.samples // layout.samples_per_step
    loader_step = None
    if position.finished or (budget.has_length and step * parts >= budget.batches_per_epoch):
        place = EpochAndStep(position.epoch + 1, 0)
    else:
        steps = step * parts // accumulation
        # Without a length, an epoch lasts at most `max_steps`, and must not seem further along than the run is.
        place = EpochAndStep(position.epoch, steps if budget.has_length else min(steps, run.global_step))
        loader_step = place.steps * accumulation // parts or step or position.step

    surplus = run.global_step - (place.epoch * budget.steps_per_epoch + place.steps)
    if run.steps_per_epoch == budget.steps_per_epoch and resume.outcome is not Outcome.RESTART:
        surplus = run.surplus  # Nothing was resized. A difference comes from epochs that ended early.
    if budget.has_length and args.max_steps < 0:
        budget.max_steps += surplus
    elif budget.has_length:
        budget.epochs = -((surplus - args.max_steps) // budget.steps_per_epoch)
    return Override(place, loader_step, surplus)


class OverriddenStep(int):
    """A global step whose quotient and remainder are an `EpochAndStep`."""

    def __new__(cls, step: int, place: EpochAndStep) -> "OverriddenStep":
        return super().__new__(cls, step)

    def __init__(self, step: int, place: EpochAndStep) -> None:
        self._place = place
        self._asked: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __floordiv__(self, steps_per_epoch: Any) -> int:
        self._asked.add("epoch")
        return self._place.epoch

    def __mod__(self, steps_per_epoch: Any) -> int:
        self._asked.add("steps")
        return self._place.steps

    def check_obeyed(self, steps_per_epoch: int) -> None:
        """Raises if Trainer has found its place some other way, unless that is bound to be the same place."""
        if self._asked != {"epoch", "steps"} and divmod(int(self), steps_per_epoch) != self._place:
            raise _unknown_trainer("it does not find its place by dividing its global step")


def _unknown_trainer(observation: str) -> PatchError:
    return PatchError(
        f"This Trainer cannot be told where the data has stopped: {observation}. Install a tested version of "
        "transformers, or set ignore_data_skip=True to start the epoch again."
    )
