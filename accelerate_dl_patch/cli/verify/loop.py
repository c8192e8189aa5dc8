"""Inside a rank of `verify`: the user's loader, in a training loop that is known to resume rightly.

Starting a process costs seconds, so each rank makes several runs. Every one of them gets a new `Accelerator`, the same
seeds and a new loader, which is as near to a new process as it can come.
"""

import inspect
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import accelerate
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState

from ...errors import PatchWarning
from ...patching.registry import apply, revert
from .checksums import Checksums, checksums_of, samples_of
from .trace import RankTrace, TrainedStep
from .watch import has_replayed, is_loader

LoaderFactory = Callable[[], Any]

DRAWS = "the model's random draws"  # compared like a field of the batch
_EARLY_STEP = 3


class NoLoaderError(Exception):
    """The target has returned something else."""


class SavePoint(NamedTuple):
    done: int  # steps in all
    epoch: int  # to go on with
    step: int  # steps done in that epoch


_START = SavePoint(0, 0, 0)


@dataclass
class LoopTrace(RankTrace):
    """For a resize, `steps` begins after the first epoch, and lists each sample as a batch of its own."""

    save_points: list[SavePoint] = field(default_factory=list)
    seconds: float = 0.0  # from `load_state` to the first batch
    replayed: bool = False
    first_epoch: list[list[Checksums]] = field(default_factory=list)  # for a resize: each step's samples, of all ranks
    droppable_steps: int = 0  # how many steps' samples `drop_last` may leave out of an epoch


@dataclass(frozen=True)
class Trial:
    """What the ranks are to do. The arguments of `verify` say what the fields mean."""

    target: str | LoaderFactory
    steps: int
    stock: bool
    resizes: bool
    folder: Path  # for the checkpoints

    def record(self) -> LoopTrace | NoLoaderError:
        """Wrong usage comes back as a value, because all that a rank raises counts as the loader's failure."""
        try:
            return self._run(_START, saves=True)
        except NoLoaderError as error:
            return error

    def resume(self, points: list[SavePoint]) -> list[LoopTrace]:
        """A run from each point, and last one from the start."""
        return [self._run(point, saves=False) for point in [*points, _START]]

    def _run(self, start: SavePoint, saves: bool) -> LoopTrace:
        accelerator = _new_accelerator(self.stock)
        accelerate.utils.set_seed(0)
        loader = resolve(self.target)()
        if not is_loader(loader):
            raise NoLoaderError(f"{self.target} returned a {type(loader).__name__}, not a DataLoader.")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", PatchWarning)
            trace = self._train(accelerator, accelerator.prepare(loader), start, saves)
        messages = [str(each.message) for each in caught if each.category is PatchWarning]
        # Advice to run `verify` is of no use in its own report.
        trace.warnings = [message for message in messages if "verify`" not in message]
        return trace

    def _train(self, accelerator: Any, loader: Any, start: SavePoint, saves: bool) -> LoopTrace:
        trace = LoopTrace(droppable_steps=_droppable_steps(loader))
        wanted = self.steps if self.resizes else self.steps - start.done
        began = time.perf_counter()
        if start != _START:
            accelerator.load_state(str(self.folder / str(start.done)))
        done, epoch, step = start
        while True:
            for batch in _rest_of_epoch(accelerator, loader, epoch, skipped=step):
                if done == start.done:
                    trace.seconds = time.perf_counter() - began
                    trace.replayed = has_replayed(loader, skipped=step)
                done += 1
                step += 1
                is_last = accelerator.gradient_state.end_of_dataloader
                if not self.resizes:
                    draw = int(torch.randint(2**31, ()))  # as a model with dropout would
                    trace.steps.append(TrainedStep([checksums_of(batch) | {"end_of_dataloader": is_last, DRAWS: draw}]))
                elif epoch > 0:
                    trace.steps.append(TrainedStep(samples_of(batch)))
                else:
                    # This leaves out the samples that only fill up the epoch's last step.
                    trace.first_epoch.append(accelerator.gather_for_metrics(samples_of(batch)))
                if len(trace.steps) == wanted:
                    return trace
                if saves and self._is_time_to_save(done, ends_first_epoch=is_last and epoch == 0):
                    accelerator.save_state(str(self.folder / str(done)))
                    trace.save_points.append(SavePoint(done, epoch + 1, 0) if is_last else SavePoint(done, epoch, step))
            # An empty loader would never get to `steps`, and a resize needs only one epoch of the old ranks.
            if step == 0 or (saves and self.resizes):
                return trace
            epoch += 1
            step = 0

    def _is_time_to_save(self, done: int, ends_first_epoch: bool) -> bool:
        """Early, half-way and at the end of the first epoch, because state goes wrong in other ways at each."""
        half = self.steps // 2
        if self.resizes:
            return done in (1, _EARLY_STEP, half) and not ends_first_epoch
        return done in (min(_EARLY_STEP, half), half) or ends_first_epoch


def resolve(target: str | LoaderFactory) -> LoaderFactory:
    function = target if callable(target) else _import(target)
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise ValueError(f"{target} must be a function that takes no argument and returns a DataLoader.") from error
    return function


def _import(target: str) -> Any:
    module, _, name = str(target).partition(":")
    if not module or not name:
        raise ValueError(f"The target has the form MODULE:FUNCTION, such as data:make_loader, not {target!r}.")
    try:
        return getattr(import_module(module), name)
    except Exception as error:
        raise ValueError(f"Cannot import {target}: {type(error).__name__}: {error}") from error


def _new_accelerator(stock: bool) -> Any:
    for state in (AcceleratorState, GradientState, PartialState):
        state._reset_state()
    if not stock:
        apply(stateful=True)
        return accelerate.Accelerator(cpu=True)
    revert()
    # Stock gets its best chance: its own stateful loader, in the versions that have one.
    configuration: Any = getattr(accelerate.utils, "DataLoaderConfiguration", None)
    if hasattr(configuration, "use_stateful_dataloader"):
        return accelerate.Accelerator(cpu=True, dataloader_config=configuration(use_stateful_dataloader=True))
    return accelerate.Accelerator(cpu=True)


def _rest_of_epoch(accelerator: Any, loader: Any, epoch: int, skipped: int) -> Any:
    if hasattr(loader, "set_epoch"):
        loader.set_epoch(epoch)
    if skipped and not getattr(loader, "use_stateful_dataloader", False):
        return accelerator.skip_first_batches(loader, skipped)
    return loader


def _droppable_steps(loader: Any) -> int:
    drops_last = any(getattr(each, "drop_last", False) for each in (loader, getattr(loader, "batch_sampler", None)))
    # Each worker of a stream drops a batch of its own.
    return max(getattr(loader, "num_workers", 0), 1) if drops_last else 0
