"""The training process's side: starting the workers, and putting their states together.

The script's loader is left as it is. A second `DataLoader` with the same settings runs a `WorkerDataset`, so the
workers take their turns, prefetch and get their seeds as they would have.

All workers report a state after the same numbers of batches. Once the last of them has, a round of turns is complete
and the states describe one moment. A resume from there starts with the first worker, as every new `DataLoader` does.
"""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader

from ...sources.workers import start_worker, with_workers_of
from ...state import rng
from .guests import has_guests
from .ledger import Ledger
from .plan import plan_for
from .repeats import Repeats
from .state import LoaderState, WorkerState
from .sweep import through
from .user_code import UserCode
from .worker import Report, WorkerDataset, restore_epochs


class Workers:
    """Starts a loader's workers, and keeps them from one epoch to the next if they are persistent."""

    def __init__(self) -> None:
        self._persistent: DataLoader | None = None
        self._reports: list[Report | None] = []  # the latest from each worker, in the latest run
        self.seeding: bytes | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, ()  # Processes cannot be copied.

    def start(self, loader: DataLoader, saved: LoaderState | None) -> tuple[Iterator[Any], list[Report | None]]:
        """What the workers send, and a list for the caller to keep each one's latest report in."""
        runner = self._persistent
        if runner is None or saved is not None:
            runner = self._build(loader, saved)
        self._persistent = runner if runner.persistent_workers else None
        self._reports = [None] * (len(saved.workers) if saved else max(loader.num_workers, 1))
        return chain.from_iterable(iter(runner)), self._reports

    def final_states(self) -> list[WorkerState] | None:
        """Where persistent workers stand, if they have all come to the end of their data."""
        if self._persistent is None or not all(report and report.is_end for report in self._reports):
            return None
        return _states_in(self._reports)

    def _build(self, loader: DataLoader, saved: LoaderState | None) -> DataLoader:
        self.seeding = _seeding(loader, saved)
        is_persistent = loader.persistent_workers
        if is_persistent and saved is not None and has_guests(saved, loader.num_workers):
            # The hosts end with this epoch. The workers that follow them count on from the training process's stages.
            is_persistent = False
            plan = plan_for(loader.dataset)
            assert plan is not None
            restore_epochs(plan, saved.workers[0].carry_over)
        return with_workers_of(
            loader,
            WorkerDataset(loader, saved),
            self.seeding,
            worker_init_fn=partial(start_worker, loader.worker_init_fn),
            persistent_workers=is_persistent,
        )


class LoaderPass:
    """One loop over the script's loader, which is `torch_loader` or a `WebLoader` around it."""

    def __init__(
        self, loader: Any, torch_loader: DataLoader, workers: Workers, saved: LoaderState | None, ledger: Ledger
    ) -> None:
        self._torch_loader = torch_loader
        self._workers = workers
        self._saved = saved
        self.ledger = ledger
        self._is_web_loader = loader is not torch_loader
        self._stages = loader.pipeline[1:] if self._is_web_loader else []
        self._user_code = UserCode(self._stages)
        self._repeats = Repeats(loader, saved.repeat if saved else None)
        self._reports: list[Report | None] = []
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
            self.ledger.give_up()
            return None
        states = _states_in(self._reports)
        if states is None:
            return None
        return LoaderState(states, self._seeding, self._repeats.state())

    def _begin_sweep(self) -> Iterator[Any]:
        saved = self._saved
        self._saved = None
        messages, self._reports = self._workers.start(self._torch_loader, saved)
        self._seeding = self._workers.seeding
        resumed = saved is not None and saved.repeat is not None
        return through(self._stages, self._without_reports(messages), resumed)

    def _without_reports(self, messages: Iterator[Any]) -> Iterator[Any]:
        reports = self._reports
        for batch, report in messages:
            reports[report.worker] = report
            self.ledger.note(report)
            if not report.is_end:
                self._round_is_complete = report.state is not None and _are_level(reports, report.batches)
                yield batch


def _are_level(reports: list[Report | None], batches: int) -> bool:
    """Whether every worker has sent that many batches, or has no more."""
    return all(report and (report.is_end or report.batches == batches) for report in reports)


def _states_in(reports: list[Report | None]) -> list[WorkerState] | None:
    states = [report.state for report in reports if report and report.state]
    return states if len(states) == len(reports) else None


def _seeding(loader: DataLoader, saved: LoaderState | None) -> bytes:
    """The generator state to seed workers from. The script's generator is moved on as `iter(loader)` would move it."""
    if saved is None or saved.seeding is None:
        seeding = rng.next_seed_source(loader.generator)
        rng.draw_seed(loader.generator)
        return seeding
    if loader.generator is not None and not loader.persistent_workers:
        # A `WebLoader` that repeats will seed its next workers from here.
        rng.draw_seed(rng.set_generator(loader.generator, saved.seeding))
    return saved.seeding
