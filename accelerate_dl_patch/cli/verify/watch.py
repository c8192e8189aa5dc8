"""Inside a rank: seeing what the script does, and stopping it before it changes a checkpoint.

All that the verifiers know of the patch's inner parts is in this file.

The hooks wrap the patch's own classes, through which Accelerate loops and Trainer both pass. They draw no random
number and talk to no other rank, so the script behaves as it would under `run`. They are never taken off, because the
process ends with the run.
"""

import functools
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch.utils.data import DataLoader, IterableDataset

from ...batches import checksum
from ...checkpoint import files
from ...errors import PatchWarning
from ...loaders.base import Loader
from ...patches import Function
from ...preparing.prepare import is_foreign_loader
from ...saving.loading import Loading
from ...state.declared import declares_state
from ...trainer.resuming import Resuming
from ..run import Program, run_here
from .checksums import Checksums, checksums_of
from .launch import kill_group
from .trace import RankTrace, TracedCheckpoint, TrainedStep

# Files that show a folder to be a checkpoint: the patch's, Accelerate's and Trainer's.
_CHECKPOINT_FILES = ("dl_position_*", "random_states_*.pkl", "trainer_state.json")


def is_loader(candidate: Any) -> bool:
    return isinstance(candidate, DataLoader) or is_foreign_loader(candidate)


def has_replayed(loader: Any, skipped: int) -> bool:
    """Whether the loop that is running got to its first batch by reading the epoch again."""
    if isinstance(loader, Loader):
        reader = loader.patch_core.progress.open[-1].reader
        return reader is not None and reader.facts.replays
    dataset = getattr(loader, "dataset", None)
    return skipped > 0 and isinstance(dataset, IterableDataset) and not declares_state(dataset)


@dataclass
class _ForLoop:
    """One `for` loop over a prepared loader."""

    is_open: bool = True
    has_trained: bool = False


class _HandedOut(NamedTuple):
    loop: _ForLoop
    batch: Checksums
    place: tuple[int, int]


class ScriptWatcher:
    """Made by `verify-script`, and handed to each rank. It stops the rank `steps` steps after the checkpoint."""

    def __init__(self, program: Program, steps: int, resumes: bool) -> None:
        self.resumes = resumes  # whether this is the second run
        self._program = program
        self._most_steps = steps
        self._command_pid = os.getpid()
        self._steps = 0
        self._untrained: list[_HandedOut] = []  # since the last step
        self._saving = Path()  # the folder of the latest save
        self._just_saved: list[Path] = []  # since the last step
        # The steps taken up to the checkpoint. A second run that loads none has to stop too.
        self._origin: int | None = 0 if resumes else None

    def run(self, trace_path: Path) -> None:
        self._trace_path = trace_path
        self._pid = os.getpid()
        threading.Thread(target=self._end_with_the_command, daemon=True).start()
        _wrap(Loader, "_batches", self._iterate)
        _wrap(torch.autograd, "backward", self._train)  # behind `accelerator.backward` and `loss.backward`
        _wrap(AcceleratedOptimizer, "step", self._train)
        _wrap(files.Save, "__init__", self._begin_save)
        _wrap(files.Save, "finish", self._finish_save)
        _wrap(Loading, "__init__", self._load)
        _wrap(Resuming, "inner_training_loop", self._start_trainer)
        _wrap(warnings, "warn", self._warn)  # A script may filter them out, or send them to a log.
        sys.addaudithook(self._audit)
        run_here(self._program)

    # Batches and steps

    def _iterate(self, original: Function, loader: Loader, *args: Any) -> Iterator[Any]:
        loop = _ForLoop()
        try:
            with closing(original(loader, *args)) as batches:
                for batch in batches:
                    current = loader.patch_core.progress.latest
                    if current is not None:
                        self._untrained.append(_HandedOut(loop, checksums_of(batch), (current.epoch, current.step)))
                    yield batch
        finally:
            loop.is_open = False

    def _train(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self._untrained:
            self._note_step()
        return original(*args, **kwargs)

    def _note_step(self) -> None:
        # A loop that began and ended between two steps was an evaluation or a peek, unless there is no other.
        trained = [each for each in self._untrained if each.loop.is_open or each.loop.has_trained] or self._untrained
        for each in trained:
            each.loop.has_trained = True
        self._untrained = []
        self._just_saved = []
        self._steps += 1
        rng_state = checksum(torch.get_rng_state())
        step = TrainedStep([each.batch for each in trained], [each.place for each in trained], rng_state)
        RankTrace(steps=[step]).append_to(self._trace_path)
        if self._origin is not None and self._steps >= self._origin + self._most_steps:
            self._stop("it had taken enough steps")

    # Checkpoints

    def _begin_save(self, original: Function, save: files.Save, folder: Path, *args: Any, **kwargs: Any) -> None:
        # Saves with no step between them, such as "best" and "last", count as one checkpoint.
        if self._origin is not None and self._steps > self._origin:
            self._stop("it was about to save another checkpoint")
        self._saving = folder.resolve()
        original(save, folder, *args, **kwargs)

    def _finish_save(self, original: Function, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._just_saved.append(self._saving)
        if self._steps == 0:
            return  # A resume from before the first step would show nothing.
        if self._origin is None:
            self._origin = self._steps
        RankTrace(saves=[self._traced(self._saving)]).append_to(self._trace_path)

    def _load(self, original: Function, loading: Loading, folder: Path, *args: Any, **kwargs: Any) -> None:
        self._note_load(folder)
        original(loading, folder, *args, **kwargs)

    def _start_trainer(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """With `ignore_data_skip`, Trainer resumes and no position is loaded."""
        folder = kwargs.get("resume_from_checkpoint")
        if folder is not None:
            self._note_load(Path(folder))
        return original(*args, **kwargs)

    def _note_load(self, folder: Path) -> None:
        RankTrace(loads=[self._traced(folder)]).append_to(self._trace_path)
        if self.resumes:
            self._origin = self._steps

    def _traced(self, folder: Path) -> TracedCheckpoint:
        first = min(folder.glob("dl_position_*_rank0.bin"), default=None)
        header = None if first is None else files.read_header(first)
        return TracedCheckpoint(str(folder.resolve()), self._steps, header.checksum if header else None)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Scripts that keep only the newest checkpoints often delete the old one before they save the next."""
        if event != "shutil.rmtree" or os.getpid() != self._pid:
            return
        folder = Path(os.fsdecode(arguments[0])).resolve()
        # A script may save to a scratch folder, copy that to its place, and clean up.
        is_scratch = any(saved.is_relative_to(folder) for saved in self._just_saved)
        if not is_scratch and _holds_a_checkpoint(folder):
            self._stop(f"it was about to delete {folder}")

    # Talking to the command

    def _warn(
        self, original: Function, message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any
    ) -> None:
        if category is PatchWarning:
            RankTrace(warnings=[str(message)]).append_to(self._trace_path)
        original(message, category, stacklevel + 2, *args, **kwargs)  # past this method and its wrapper

    def _stop(self, reason: str) -> NoReturn:
        """An exception would run the script's `finally` blocks, which may save. An exit would fail the other ranks."""
        RankTrace(stopped=reason).append_to(self._trace_path)
        while True:
            time.sleep(60)

    def _end_with_the_command(self) -> None:
        """A command that is killed cannot end its ranks, so they look out for that."""
        while os.getppid() == self._command_pid:
            time.sleep(0.2)
        kill_group(self._pid)


def _wrap(owner: Any, name: str, hook: Function) -> None:
    """Calls go to `hook`, with the original as the first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _holds_a_checkpoint(folder: Path) -> bool:
    return any(any(folder.glob(depth + pattern)) for depth in ("", "*/") for pattern in _CHECKPOINT_FILES)
