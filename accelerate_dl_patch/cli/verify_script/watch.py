"""Inside a rank: seeing what the script does, and holding it before it changes a checkpoint.

The hooks wrap the patch's own classes, through which Accelerate loops and Trainer both pass. They draw no random
number and talk to no other rank, so the script behaves as it would under `run`. They are never taken off, because the
process ends with the run.
"""

import functools
import os
import pickle
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from accelerate.optimizer import AcceleratedOptimizer

from ...batches import checksum
from ...checkpoint import files
from ...errors import PatchWarning
from ...loaders.base import Loader
from ...saving.loading import Loading
from ...trainer.resuming import Resuming
from ..checksums import checksums_of
from ..ranks import kill_group
from ..run import Program, run
from . import trace
from .trace import Batch, Held, Loaded, Saved, Step, Warned

Function = Callable[..., Any]

# Files that show a folder to be a checkpoint: the patch's, Accelerate's and Trainer's.
_CHECKPOINT_FILES = ("dl_position_*", "random_states_*.pkl", "trainer_state.json")


@dataclass(frozen=True)
class Job:
    """What one rank is to do."""

    program: Program
    resumes: bool  # whether this is the second run
    steps: int  # to take after the checkpoint
    trace_path: Path
    command_pid: int


@dataclass
class _Loop:
    """One `for` loop over a prepared loader."""

    is_open: bool = True
    has_trained: bool = False


class Watcher:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._pid = os.getpid()
        self._steps = 0
        self._untrained: list[tuple[_Loop, Batch]] = []  # handed out since the last step
        self._saving: Path | None = None
        self._just_saved: list[Path] = []  # since the last step
        # The steps taken up to the checkpoint. A second run that loads none has to stop too.
        self._origin: int | None = 0 if job.resumes else None

    def install(self) -> None:
        _wrap(Loader, "_batches", self._iterate)
        _wrap(torch.autograd, "backward", self._train)  # behind `accelerator.backward` and `loss.backward`
        _wrap(AcceleratedOptimizer, "step", self._train)
        _wrap(files.Save, "__init__", self._begin_save)
        _wrap(files.Save, "finish", self._finish_save)
        _wrap(Loading, "__init__", self._load)
        _wrap(Resuming, "inner_training_loop", self._start_trainer)
        _wrap(warnings, "warn", self._warn)  # A script may filter them out, or send them to a log.
        sys.addaudithook(self._audit)

    # Batches and steps

    def _iterate(self, original: Function, loader: Loader, *args: Any) -> Iterator[Any]:
        loop = _Loop()
        try:
            with closing(original(loader, *args)) as batches:
                for batch in batches:
                    current = loader.patch_core.progress.latest
                    if current is not None:
                        self._untrained.append((loop, Batch(current.epoch, current.step, checksums_of(batch))))
                    yield batch
        finally:
            loop.is_open = False

    def _train(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self._untrained:
            self._note_step()
        return original(*args, **kwargs)

    def _note_step(self) -> None:
        # A loop that began and ended between two steps was an evaluation or a peek, unless there is no other.
        trained = [(loop, batch) for loop, batch in self._untrained if loop.is_open or loop.has_trained]
        if not trained:
            trained = self._untrained
        for loop, _ in trained:
            loop.has_trained = True
        self._untrained = []
        self._just_saved = []
        self._steps += 1
        self._report(Step(tuple(batch for _, batch in trained), checksum(torch.get_rng_state())))
        if self._origin is not None and self._steps >= self._origin + self._job.steps:
            self._hold("it had taken enough steps")

    # Checkpoints

    def _begin_save(self, original: Function, save: files.Save, folder: Path, *args: Any, **kwargs: Any) -> None:
        # Saves with no step between them, such as "best" and "last", count as one checkpoint.
        if self._origin is not None and self._steps > self._origin:
            self._hold("it was about to save another checkpoint")
        self._saving = folder.resolve()
        original(save, folder, *args, **kwargs)

    def _finish_save(self, original: Function, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        folder = self._saving
        assert folder is not None
        self._just_saved.append(folder)
        if self._steps == 0:
            return  # A resume from before the first step would show nothing.
        if self._origin is None:
            self._origin = self._steps
        self._report(Saved(str(folder), _identity_of(folder), self._steps))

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
        self._report(Loaded(str(folder.resolve()), _identity_of(folder), self._steps))
        if self._job.resumes:
            self._origin = self._steps

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Scripts that keep only the newest checkpoints often delete the old one before they save the next."""
        if event != "shutil.rmtree" or os.getpid() != self._pid:
            return
        folder = Path(os.fsdecode(arguments[0])).resolve()
        # A script may save to a scratch folder, copy that to its place, and clean up.
        is_scratch = any(saved.is_relative_to(folder) for saved in self._just_saved)
        if not is_scratch and _holds_a_checkpoint(folder):
            self._hold(f"it was about to delete {folder}")

    # Talking to the command

    def _warn(
        self, original: Function, message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any
    ) -> None:
        if category is PatchWarning:
            self._report(Warned(str(message)))
        original(message, category, stacklevel + 2, *args, **kwargs)  # past this method and its wrapper

    def _report(self, event: trace.Event) -> None:
        trace.append(self._job.trace_path, event)

    def _hold(self, reason: str) -> NoReturn:
        """An exception would run the script's `finally` blocks, which may save. An exit would fail the other ranks."""
        self._report(Held(reason))
        while True:
            time.sleep(60)


def _wrap(owner: Any, name: str, hook: Function) -> None:
    """Calls go to `hook`, with the original as the first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _identity_of(folder: Path) -> str | None:
    first = min(folder.glob("dl_position_*_rank0.bin"), default=None)
    header = None if first is None else files.read_header(first)
    return header.checksum if header else None


def _holds_a_checkpoint(folder: Path) -> bool:
    return any(any(folder.glob(depth + pattern)) for depth in ("", "*/") for pattern in _CHECKPOINT_FILES)


def _end_with_the_command(command_pid: int) -> None:
    """A command that is killed cannot end its ranks, so they look out for that."""
    while os.getppid() == command_pid:
        time.sleep(0.2)
    kill_group(os.getpid())


def main(job_path: str) -> None:
    """The entry point of a rank's process."""
    job: Job = pickle.loads(Path(job_path).read_bytes())
    threading.Thread(target=_end_with_the_command, args=(job.command_pid,), daemon=True).start()
    Watcher(job).install()
    run(job.program)
