"""`verify` on the same ranks: a short run that saves, its resumes, and their comparison.

The run saves early, half-way and at the end of the first epoch, because state goes wrong in other ways at each. It
draws a random number at every step, as a model with dropout would, so that a resume that disturbs those draws is found.
"""

import time
from dataclasses import dataclass, field
from itertools import count, zip_longest
from pathlib import Path
from typing import NamedTuple

import torch

from .checksums import Checksums, checksums_of, differing_fields
from .report import Difference, Verification
from .target import Prepared, Target, fresh_start

_DRAW = "the model's random draws"
_END = "end_of_dataloader"
EARLY_STEP = 3
APPLY_ADVICE = "Call accelerate_dl_patch.apply() before accelerator.prepare."
STATE_ADVICE = (
    "Some state is not restored. A stream's state_dict() must hold its buffers and generators and count a sample "
    "before yielding it, and __iter__ must start from what load_state_dict() was given."
)


class Cut(NamedTuple):
    """Where a checkpoint was saved."""

    done: int  # steps in all
    epoch: int  # to go on with
    step: int  # steps done in that epoch


START = Cut(0, 0, 0)


@dataclass
class Run:
    """What one rank has seen in one run."""

    steps: list[Checksums] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    seconds: float = 0.0  # from `load_state` to the first batch
    replayed: bool = False
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Trial:
    """`record` and `resume` run on the ranks, and `judge` where `verify` was called."""

    target: Target
    steps: int
    stock: bool
    folder: Path

    def record(self) -> Run:
        return self._run(START, saves=True)

    def resume(self, cuts: list[Cut]) -> list[Run]:
        """A run from each cut, and last one from the start."""
        return [self._run(cut, saves=False) for cut in [*cuts, START]]

    def _run(self, cut: Cut, saves: bool) -> Run:
        run = Run()
        with fresh_start(self.target, self.stock, run.warnings) as prepared:
            self._train(prepared, run, cut, saves)
        return run

    def _train(self, prepared: Prepared, run: Run, cut: Cut, saves: bool) -> None:
        began = time.perf_counter()
        if cut != START:
            prepared.accelerator.load_state(str(self.folder / str(cut.done)))
        half = self.steps // 2
        done = cut.done
        step = cut.step
        for epoch in count(cut.epoch):
            for batch in prepared.epoch(epoch, skipped=step):
                if not run.steps:
                    run.seconds = time.perf_counter() - began
                    run.replayed = prepared.has_replayed(skipped=step)
                done += 1
                step += 1
                is_last = prepared.is_at_last_batch
                draw = int(torch.randint(2**31, ()))
                run.steps.append({**checksums_of(batch), _END: is_last, _DRAW: draw})
                if done == self.steps:
                    return
                ends_first_epoch = is_last and epoch == 0
                if saves and (done in (min(EARLY_STEP, half), half) or ends_first_epoch):
                    prepared.accelerator.save_state(str(self.folder / str(done)))
                    run.cuts.append(Cut(done, epoch + 1, 0) if is_last else Cut(done, epoch, step))
            if step == 0:
                return  # An empty loader would never get to `steps`.
            step = 0

    def judge(self, recorded: list[Run], resumes: list[list[Run]], repeated: list[Run]) -> Verification:
        """Each list of runs is by rank. `resumes` has one for each cut, and `repeated` began at the start."""
        for cut, runs in zip(recorded[0].cuts, resumes, strict=True):
            wanted = [run.steps[cut.done :] for run in recorded]
            difference = first_difference(wanted, [run.steps for run in runs], cut.done, cut.done)
            if difference is not None:
                replayed = any(run.replayed for run in runs)
                advice = self._advice(difference, replayed, recorded, repeated)
                return Verification(False, first_difference=difference, advice=[advice])
        return Verification(True)

    def _advice(self, difference: Difference, replayed: bool, recorded: list[Run], repeated: list[Run]) -> str:
        if self.stock:
            return APPLY_ADVICE
        unsteady = first_difference([run.steps for run in recorded], [run.steps for run in repeated], 0, 0)
        if unsteady is not None:
            return (
                f"Even two runs from the start differ, in {unsteady['field']}. Something is unseeded, or kept outside "
                "the loader: draw from the global torch, NumPy or Python generator, and do not iterate over sets or "
                "the clock."
            )
        if difference["field"] == _DRAW:
            return "The batches are right, but reading them draws another amount of random numbers after a resume."
        if replayed:
            return "The order depends on more than the epoch. Seed the stream's own generator from set_epoch."
        return STATE_ADVICE


def first_difference(
    wanted: list[list[Checksums]], found: list[list[Checksums]], resumed_after: int, steps_before: int
) -> Difference | None:
    """Between two runs' steps, by rank. `steps_before` is how many steps came before those."""
    differences = []
    for rank, (ones, others) in enumerate(zip(wanted, found, strict=True)):
        for number, (one, other) in enumerate(zip_longest(ones, others), steps_before + 1):
            if one == other:
                continue
            name = "the number of batches"
            if one is not None and other is not None:
                name = differing_fields(one, other)[0]
            differences.append(Difference(resumed_after=resumed_after, batch=number, rank=rank, field=name))
            break
    return min(differences, key=lambda each: each["batch"], default=None)
