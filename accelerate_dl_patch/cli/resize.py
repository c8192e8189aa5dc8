"""`verify --resume-ranks`: a resume on another number of ranks.

The batches of the saved epoch cannot stay the same, so its samples are counted instead: each has to come once. The
later epochs have to be those of a fresh run on the new ranks.

A loader does not say which samples a batch holds. They are told apart by the checksums of those fields that are the
same in uninterrupted runs on both numbers of ranks. That leaves out random transforms, and fields that are padded.
"""

import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from .checksums import Checksums, samples_of
from .report import Verification
from .target import Prepared, Target, fresh_start
from .trial import APPLY_ADVICE, EARLY_STEP, START, STATE_ADVICE, Cut, Run, first_difference

Sample = tuple[int | None, ...]  # the checksums of the fields that tell samples apart


@dataclass
class EpochRun(Run):
    """In place of `steps` it has each step's samples."""

    first_epoch: list[list[Checksums]] = field(default_factory=list)  # each step's samples, over all ranks
    later: list[list[Checksums]] = field(default_factory=list)  # the later epochs' steps, on this rank
    droppable: int = 0  # the most samples that `drop_last` may leave out of an epoch

    def samples(self, until: int | None = None) -> list[Checksums]:
        return [sample for step in self.first_epoch[:until] for sample in step]


@dataclass(frozen=True)
class Resize:
    """Has the methods of `Trial`."""

    target: Target
    steps: int
    stock: bool
    folder: Path

    def record(self) -> EpochRun:
        run = EpochRun()
        with fresh_start(self.target, self.stock, run.warnings) as prepared:
            self._first_epoch(prepared, run, START, save_at={1, EARLY_STEP, self.steps // 2})
        return run

    def resume(self, cuts: list[Cut]) -> list[EpochRun]:
        """A run from each cut, and last one from the start."""
        runs = []
        for cut in [*cuts, START]:
            run = EpochRun()
            with fresh_start(self.target, self.stock, run.warnings) as prepared:
                self._first_epoch(prepared, run, cut, save_at=set())
                self._later_epochs(prepared, run)
            runs.append(run)
        return runs

    def _first_epoch(self, prepared: Prepared, run: EpochRun, cut: Cut, save_at: set[int]) -> None:
        accelerator = prepared.accelerator
        began = time.perf_counter()
        if cut != START:
            accelerator.load_state(str(self.folder / str(cut.done)))
        for step, batch in enumerate(prepared.epoch(0, skipped=cut.step), cut.step + 1):
            if not run.first_epoch:
                run.seconds = time.perf_counter() - began
                run.replayed = prepared.has_replayed(skipped=cut.step)
            # This leaves out the samples that only fill up the epoch's last step.
            run.first_epoch.append(accelerator.gather_for_metrics(samples_of(batch)))
            if step in save_at and not prepared.is_at_last_batch:
                accelerator.save_state(str(self.folder / str(step)))
                run.cuts.append(Cut(step, 0, step))
        if _drops_last(prepared.loader):
            # Each worker of a stream drops a batch of its own.
            readers = max(getattr(prepared.loader, "num_workers", 0), 1)
            run.droppable = readers * max(map(len, run.first_epoch), default=0)

    def _later_epochs(self, prepared: Prepared, run: EpochRun) -> None:
        for epoch in count(1):
            steps_before = len(run.later)
            for batch in prepared.epoch(epoch):
                run.later.append(samples_of(batch))
                if len(run.later) == self.steps:
                    return
            if len(run.later) == steps_before:
                return  # An empty loader would never get to `steps`.

    def judge(self, recorded: list[EpochRun], resumes: list[list[EpochRun]], fresh: list[EpochRun]) -> Verification:
        """Each list of runs is by rank. `resumes` has one for each cut, and `fresh` began at the start."""
        old = recorded[0]
        new = fresh[0]
        droppable = max(old.droppable, new.droppable)
        names = _telling_fields(old.samples(), new.samples(), droppable)
        if not names:
            return Verification(
                False,
                error=f"Even uninterrupted epochs on {len(recorded)} and on {len(fresh)} ranks have other samples.",
                advice=[
                    "If every field is random or padded, add one with the sample's id. If there is one, the data is "
                    "not split rightly over the ranks, or each epoch draws other samples."
                ],
            )

        in_old = _count(old.samples(), names)
        in_new = _count(new.samples(), names)
        report = Verification(True, samples=in_old.total())
        lost = []
        repeated = []
        for cut, runs in zip(old.cuts, resumes, strict=True):
            got = _count(old.samples(until=cut.done) + runs[0].samples(), names)
            # With `drop_last`, the two uninterrupted epochs may lack different samples, and the resumed one others.
            missing = ((in_old | in_new) - got).total()
            lost.append(missing if missing > droppable else 0)
            repeated.append(_surplus(got, in_old | in_new, droppable))
            if report.first_difference is None:
                report.first_difference = first_difference(
                    [_only(run.later, names) for run in fresh],
                    [_only(run.later, names) for run in runs],
                    resumed_after=cut.done,
                    steps_before=cut.done + len(runs[0].first_epoch),
                )
        report.lost = max(lost)
        report.repeated = max(repeated)
        report.exact = not (report.lost or report.repeated or report.first_difference)
        report.advice = self._advice(report, distinct=len(in_old))
        return report

    def _advice(self, report: Verification, distinct: int) -> list[str]:
        advice = []
        if not report.exact and self.stock:
            advice.append(APPLY_ADVICE)
        elif report.lost or report.repeated:
            advice.append(STATE_ADVICE)
        elif report.first_difference:
            advice.append(
                "The saved epoch is whole, but a later one is not that of a fresh run on the new ranks. Let the order "
                "depend on a seed and the epoch alone, as FeistelSampler's does."
            )
        if report.samples and distinct < report.samples / 2:
            advice.append(
                f"Only {distinct} samples could be told apart, so some losses would not show. Add a field with the "
                "sample's id."
            )
        return advice


def _drops_last(loader: Any) -> bool:
    return any(getattr(each, "drop_last", False) for each in (loader, getattr(loader, "batch_sampler", None)))


def _telling_fields(old: list[Checksums], new: list[Checksums], droppable: int) -> list[str]:
    names = []
    for name in dict.fromkeys(name for sample in old for name in sample):
        in_old = {sample.get(name) for sample in old}
        in_new = {sample.get(name) for sample in new}
        unshared = max(len(in_old - in_new), len(in_new - in_old))
        if unshared <= min(droppable, len(in_old) // 2):
            names.append(name)
    return names


def _count(samples: list[Checksums], names: list[str]) -> Counter[Sample]:
    return Counter(tuple(map(sample.get, names)) for sample in samples)


def _surplus(got: Counter[Sample], known: Counter[Sample], droppable: int) -> int:
    """How many samples came too often. With `drop_last`, one that no uninterrupted run had may come once."""
    allowed = known | Counter(set(got)) if droppable else known
    return (got - allowed).total()


def _only(steps: list[list[Checksums]], names: list[str]) -> list[Checksums]:
    """Each step's samples as one checksum for each of the fields in `names`."""
    return [{name: hash(tuple(sample.get(name, 0) for sample in step)) for name in names} for step in steps]
