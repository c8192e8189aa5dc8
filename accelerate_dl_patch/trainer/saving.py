"""The hooks that put the train loader's position into Trainer's checkpoints.

Trainer saves the model, then each rank its random state, then its own state; after that it deletes older checkpoints
and calls `on_save`. The positions go in before the model, and the records after the random state. There the ranks wait
for each other, so that whatever follows finds the checkpoint complete.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..checkpoint import files, stored
from ..checkpoint.position import Position
from ..checkpoint.samples import without_samples
from ..messages import warn_once
from ..patches import Function
from ..ranks.group import Group
from ..ranks.rendezvous import Call
from ..ranks.split import all_ranks_reading
from ..state import rng
from .preemption import Preemption
from .resuming import Resuming, lasting_eval_loaders
from .run import TrainerRun

PREFIX = "checkpoint-"


class _Window(NamedTuple):
    """The moment before Trainer read the batches of one optimizer step."""

    global_step: int
    position: Callable[[], Position]
    rng_state: rng.RngState
    parts_left: int


class Saving:
    def __init__(self, trainer: Any, resuming: Resuming, preemption: Preemption) -> None:
        self._preemption = preemption
        self._trainer = trainer
        self._resuming = resuming
        self._window: _Window | None = None
        self._has_ended_epoch = False
        self._folder: Path | None = None  # of the checkpoint that Trainer is about to save
        self._save: files.Save | None = None
        self._group = Group()  # of the ranks that take part in that save

    def get_batch_samples(self, stock: Function, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        loader = self._resuming.loader
        if loader is None:
            return stock(epoch_iterator, *args, **kwargs)
        self._resuming.cutter.before_window(epoch_iterator)
        window = self._open_window()
        if window is None:
            position = loader.patch_core.position_later()
            window = _Window(
                self._trainer.state.global_step, position, rng.capture(), self._resuming.cutter.parts_left(loader)
            )
        with all_ranks_reading():
            result = stock(epoch_iterator, *args, **kwargs)
        if result[0]:
            self._window = window
            self._has_ended_epoch = False
        return result

    def _open_window(self) -> _Window | None:
        """If batches were read that are in no optimizer step yet. A checkpoint on a notice can come then."""
        window = self._window
        return window if window is not None and window.global_step == self._trainer.state.global_step else None

    def on_epoch_end(self, stock: Function, *args: Any) -> Any:
        self._has_ended_epoch = True
        return stock(*args)

    def save_checkpoint(self, stock: Function, model: Any, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Nothing is written here, because a subclass may decide not to save."""
        trainer = self._trainer
        self._folder = Path(trainer._get_output_dir(trial=trial), f"{PREFIX}{trainer.state.global_step}")
        try:
            result = stock(model, trial, *args, **kwargs)
            if self._save is not None:  # A subclass has saved the model, and no random state.
                self._finish()
            return result
        finally:
            self._folder = self._save = None

    def save_model(self, stock: Function, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        is_checkpoint = output_dir is not None and Path(output_dir) == self._folder
        if is_checkpoint and not self._trainer.args.save_only_model:
            self._begin(Path(str(output_dir)))
        return stock(output_dir, *args, **kwargs)

    def save_rng_state(self, stock: Function, output_dir: str) -> None:
        self._begin(Path(output_dir))
        stock(output_dir)
        if self._save is not None:
            self._finish()

    def on_save(self, stock: Function, *args: Any) -> Any:
        before = torch.get_rng_state()
        control = stock(*args)
        if not torch.equal(before, torch.get_rng_state()):
            warn_once(
                "A callback draws random numbers in on_save, after the checkpoint has been written, so a run that "
                "resumes from it gets other draws. No sample is lost. To be exact, do that work in on_step_end."
            )
        return control

    def _begin(self, folder: Path) -> None:
        loader = self._resuming.loader
        if loader is None or self._save is not None:
            return
        accelerator = self._trainer.accelerator
        window = self._open_window()
        position = self._resuming.position_elsewhere(self._has_ended_epoch)
        if position is None:
            position = window.position() if window else loader.patch_core.position()
        run = self._run(position, window)
        rank = accelerator.process_index
        self._save = files.Save(folder, rank, accelerator.num_processes, {0: position}, run, public_run=_public(run))
        self._save.begin()
        # A callback may have asked for this save on one rank alone.
        call = Call(f"save {run.serial}", "save the checkpoint")
        self._group = Group.of_those_who_come(call)

    def _finish(self) -> None:
        save = self._save
        assert save is not None
        self._save = None
        self._group.wait()
        save.finish(all_finished=self._group.everyone or self._trainer.accelerator.num_processes == 1)
        self._group.wait()  # A copy that is taken next must not catch another rank's record half written.

    def _run(self, position: Position, window: _Window | None) -> TrainerRun:
        resuming = self._resuming
        layout = position.layout
        assert layout is not None and resuming.budget is not None and resuming.loader is not None
        samples = position.step * (layout.samples_per_step or 0)
        if position.samples and not layout.is_split_stream:  # A split stream counts only its own.
            samples = position.samples
        not_yet_loaded = resuming.run.evaluation if resuming.run else {}
        evaluation = {name: loader.state_dict() for name, loader in lasting_eval_loaders(self._trainer).items()}
        step = int(self._trainer.state.global_step)
        return TrainerRun(
            serial=step,
            global_step=step,
            processes=self._trainer.accelerator.num_processes,
            samples=samples,
            epoch_end_is_due=position.finished and window is None and not self._has_ended_epoch,
            evaluation_is_due=self._preemption.has_saved and window is None and self._trainer.control.should_evaluate,
            window_rng=window and window.rng_state,
            evaluation=not_yet_loaded | evaluation,
            rng=rng.capture(),
            steps_per_epoch=resuming.budget.steps_per_epoch,
            surplus=resuming.override.surplus if resuming.override else 0,
            parts_left=window.parts_left if window else resuming.cutter.parts_left(resuming.loader),
        )


def _public(run: TrainerRun) -> TrainerRun | None:
    """None unless the evaluation loaders' states hold samples."""
    positions = {name: stored.from_dict(state) for name, state in run.evaluation.items()}
    published = {name: without_samples(position) for name, position in positions.items()}
    if all(published[name] is position for name, position in positions.items()):
        return None
    return replace(run, evaluation={name: stored.to_dict(position) for name, position in published.items()})
