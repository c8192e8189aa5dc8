"""The training process's side: starting the workers, and putting their states together.

The script's loader is left as it is. A second `DataLoader` with the same settings runs a `WorkerDataset`, so the
workers take their turns, prefetch and get their seeds as they would have.

All workers report a state after the same numbers of batches. Once the last of them has, a round of turns is complete
and the states describe one moment. A resume from there starts with the first worker, as every new `DataLoader` does.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader

from ...sources.workers import Workers
from ...state import rng
from .plan import PipelinePlan
from .resizing import ConsumedRanges
from .state import LoaderState, RepeatState
from .sweep import through
from .user_code import UserCode
from .worker import (
    BatchReport,
    Repeats,
    ReportedBatch,
    WorkerDataset,
    has_virtual_workers,
    reader_count,
    restore_epochs,
)


class PipelineWorkers(Workers):
    """The workers of one torch loader, and the latest report from each."""

    def __init__(self, loader: DataLoader) -> None:
        super().__init__(loader)
        self.loader = loader
        self.reports: list[BatchReport | None] = []  # a new list for each sweep, which its reader keeps up to date

    def start(self, plan: PipelinePlan, saved: LoaderState | None) -> Iterator[ReportedBatch]:
        """Begin a sweep. The script's generator is moved on as `iter(loader)` would move it."""
        loader = self.loader
        are_virtual = has_virtual_workers(saved, loader.num_workers)
        self.begin_pass(has_own=are_virtual)
        if saved is not None:
            self.reset(saved.seeding)
            if are_virtual and loader.persistent_workers:
                # These workers end with this epoch. The workers that follow them count on from this process's stages.
                restore_epochs(plan, saved.workers[0].carry_over)
        if saved is None or saved.seeding is None:
            if not self.carry_on:
                self.draw_seed()
        elif loader.generator is not None and not loader.persistent_workers:
            # A `WebLoader` that repeats will seed its next workers from here.
            rng.draw_seed(rng.set_generator(loader.generator, saved.seeding))
        self.reports = [None] * reader_count(loader, saved)
        return chain.from_iterable(self.iterate(WorkerDataset(loader, saved)))

    def state_between_epochs(self) -> LoaderState | None:
        """Where persistent workers stand, if they have all come to the end of their data."""
        have_ended = all(report and report.is_end for report in self.reports)
        return _loader_state(self.reports, self.seeding, repeat=None) if self.carry_on and have_ended else None


class LoaderPass:
    """One loop over the script's loader, which is the workers' torch loader or a `WebLoader` around it."""

    def __init__(self, loader: Any, plan: PipelinePlan, workers: PipelineWorkers, saved: LoaderState | None) -> None:
        torch_loader = workers.loader
        is_for_others = saved is not None and len(saved.workers) != max(torch_loader.num_workers, 1)
        if is_for_others and not has_virtual_workers(saved, torch_loader.num_workers):
            saved = None  # It is from an earlier epoch, and new workers inherit nothing.
        self._plan = plan
        self._workers = workers
        self._saved = saved
        self.consumed = ConsumedRanges(loader, plan, reader_count(torch_loader, saved), saved)
        self._is_web_loader = loader is not torch_loader
        self._stages = loader.pipeline[1:] if self._is_web_loader else []
        self._user_code = UserCode(self._stages)
        self._repeats = Repeats(loader, saved.repeat if saved else None)
        self._reports: list[BatchReport | None] = []
        self._seeding: bytes | None = None
        self._round_is_complete = False

    def batches(self) -> Iterator[Any]:
        if self._is_web_loader:
            return self._repeats.items(self._begin_sweep)
        only_sweep = self._begin_sweep()  # A plain loader draws its seed in `iter`, and a `WebLoader` only in `next`.
        return self._repeats.items(lambda: only_sweep)

    def state(self) -> LoaderState | None:
        """The place after the latest batch, if the workers' states describe it."""
        if not self._round_is_complete:
            return None
        if self._user_code.has_changed():
            self.consumed.give_up()
            return None
        return _loader_state(self._reports, self._seeding, self._repeats.state())

    def _begin_sweep(self) -> Iterator[Any]:
        saved = self._saved
        self._saved = None
        messages = self._workers.start(self._plan, saved)
        self._reports = self._workers.reports
        self._seeding = self._workers.seeding
        resumed = saved is not None and saved.repeat is not None
        return through(self._stages, self._without_reports(messages), resumed)

    def _without_reports(self, messages: Iterator[ReportedBatch]) -> Iterator[Any]:
        reports = self._reports
        for batch, report in messages:
            reports[report.worker] = report
            self.consumed.note(report)
            if not report.is_end:
                self._round_is_complete = report.state is not None and _are_level(reports, report.batches)
                yield batch


def _are_level(reports: list[BatchReport | None], batches: int) -> bool:
    """Whether every worker has sent that many batches, or has no more."""
    return all(report and (report.is_end or report.batches == batches) for report in reports)


def _loader_state(
    reports: list[BatchReport | None], seeding: bytes | None, repeat: RepeatState | None
) -> LoaderState | None:
    """None unless each report holds a state."""
    states = tuple(report.state for report in reports if report and report.state)
    return LoaderState(states, seeding, repeat) if len(states) == len(reports) else None
