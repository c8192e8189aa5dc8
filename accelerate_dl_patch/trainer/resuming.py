"""The hooks that make Trainer go on from a checkpoint's position, with the saved run's random draws.

Trainer still calls `skip_first_batches` itself. These hooks load the position, make Trainer ask for it (see
`resume_step.py`), and restore the generators at the moment of the loop at which they were saved.
"""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checkpoint import stored
from ..checkpoint.position import Position
from ..checkpoint.stock import numpy_arrays_allowed
from ..errors import CheckpointError, PatchError
from ..loaders.base import Loader
from ..loaders.detours import detour
from ..messages import warn_inexact, warn_once
from ..patches import Function
from ..ranks.group import Group
from ..ranks.loads import LOAD_THE_CHECKPOINT
from ..saving.loading import Loading, LoadTarget
from ..state import rng
from .cutter import BatchCutter
from .resume_step import Budget, OverriddenStep, Override, override_for
from .run import TrainerRun


def lasting_eval_loaders(trainer: Any) -> dict[str, Loader]:
    """Trainer keeps those with persistent workers, which draw their seed only once in a run."""
    kept = getattr(trainer, "_eval_dataloaders", {})
    return {name: loader for name, loader in kept.items() if isinstance(loader, Loader)}


class Resuming:
    def __init__(self, trainer: Any, cutter: BatchCutter) -> None:
        self._trainer = trainer
        self.cutter = cutter
        self._stock_load_rng_state = trainer._load_rng_state
        self._begin({})

    def _begin(self, arguments: dict[str, Any]) -> None:
        self._checkpoint: str | None = arguments.get("resume_from_checkpoint")
        self._evaluation_arguments = arguments.get("trial"), arguments.get("ignore_keys_for_eval")
        self.loader: Loader | None = None
        self.budget: Budget | None = None
        self.run: TrainerRun | None = None  # if the checkpoint has a position
        self.override: Override | None = None
        self._rng_state: rng.RngState | None = None
        self._has_restored_rng_state = False
        self._first_step = 0  # the global step with which this run began

    def inner_training_loop(self, stock: Function, *args: Any, **kwargs: Any) -> Any:
        self._begin(kwargs)  # It is called again for each batch size that `auto_find_batch_size` tries.
        return stock(*args, **kwargs)

    def set_initial_training_values(
        self, stock: Function, args: Any, dataloader: Any, *rest: Any, **kwargs: Any
    ) -> Any:
        values = stock(args, dataloader, *rest, **kwargs)
        if not isinstance(dataloader, Loader):
            warn_once(
                f"get_train_dataloader returned a {type(dataloader).__name__} that accelerator.prepare has not seen, "
                "so checkpoints hold no data position. Return self.accelerator.prepare(loader)."
            )
            return values
        try:
            self.budget = Budget(values)
        except PatchError:  # Stock trains all the same.
            warn_once(
                f"This Trainer's set_initial_training_values returned {values}, which the patch does not understand, "
                "so it saves and resumes as stock does. Install a tested version of transformers."
            )
            return values
        self.loader = dataloader
        if self._checkpoint is not None and not args.ignore_data_skip:
            self._load(Path(self._checkpoint), dataloader, self.budget, args)
        return self.budget.values()

    def _load(self, folder: Path, loader: Loader, budget: Budget, args: Any) -> None:
        accelerator = self._trainer.accelerator
        core = loader.patch_core
        group = Group.of_all(LOAD_THE_CHECKPOINT)
        loading = Loading(folder, [LoadTarget(core, True)], accelerator.process_index, accelerator.num_processes, group)
        (resume,) = loading.resumes
        if not loading.has_positions or resume is None:
            has_more_than_the_model = any(name.startswith("rng_state") for name in os.listdir(folder))
            how = "without accelerate_dl_patch" if has_more_than_the_model else "with save_only_model"
            warn_inexact(
                f"{folder} was written {how} and holds no data position. As in stock, a shuffled epoch may get "
                "another order, and a stream is replayed."
            )
            return
        loading.carry_out()
        self.run = stored.as_record(loading.run, TrainerRun)
        self.override = override_for(
            resume, self.run, core.layout, budget, args, self.cutter.parts_under(self._trainer)
        )
        self.cutter.on_trainer_resume(loader, self.run.parts_left)
        core.override_step(self.override.loader_step, args.gradient_accumulation_steps)
        if self.run.processes == accelerator.num_processes:
            self._rng_state = loading.rng_state(self.run.window_rng or self.run.rng)
        _warn_of_lost_generations(args, self.run)

    def load_callback_state(self, stock: Function) -> None:
        """Trainer has just read its state, and is about to work out its place."""
        stock()
        if self.override is None or self.run is None or self.budget is None:
            return
        state = self._trainer.state
        if edited_by := state.global_step - self.run.global_step:  # as people do to get past a loss spike
            self.override = replace(self.override, place=self.override.place.moved_by(edited_by, self.budget))
        self._first_step = state.global_step
        state.global_step = OverriddenStep(state.global_step, self.override.place)
        will_skip = self.override.place.steps > 0 and self.cutter.parts_under(self._trainer) == 1
        if will_skip and self.loader is not None:
            self.loader.patch_core.expect_skip()  # so that a callback's own pass starts at the top

    def get_resumed_dataloader(self, stock: Function, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """A subclass may skip in a way of its own, or leave that to the loader."""
        if self.loader is None:
            return stock(dataloader, *args, **kwargs)
        self.loader.patch_core.expect_training_loop(skips_by_hand=True)
        rest = stock(dataloader, *args, **kwargs)
        self.loader.patch_core.expect_training_loop(skips_by_hand=rest is not dataloader)
        return rest

    def position_elsewhere(self, has_ended_epoch: bool) -> Position | None:
        """If a subclass has made another loader for the rest of the epoch, only Trainer's count says where that is."""
        steps = self._trainer.state.global_step - self._first_step
        if self.loader is None or self.override is None or self.budget is None:
            return None
        if not (steps and self.loader.patch_core.is_armed):
            return None
        epoch, before = self.override.place
        step = (before + steps) * self._trainer.args.gradient_accumulation_steps
        is_last = self.budget.has_length and step >= self.budget.batches_per_epoch
        return Position(epoch, step, has_ended_epoch or is_last, layout=self.loader.patch_core.layout, trains=True)

    def on_train_begin(self, stock: Function, args: Any, state: Any, control: Any) -> Any:
        if self.override is not None and self.budget is not None:
            step = state.global_step
            overridden = step if isinstance(step, OverriddenStep) else OverriddenStep(step, self.override.place)
            overridden.check_obeyed(self.budget.steps_per_epoch)
        state.global_step = int(state.global_step)
        return stock(args, state, control)

    def load_rng_state(self, stock: Function, checkpoint: str | None) -> None:
        # Trainer restores after the first window is read, which would undo that reading's draws.
        if self.run is None:
            stock(checkpoint)

    def on_epoch_begin(self, stock: Function, *args: Any) -> Any:
        """A run that was saved between epochs had yet to get here."""
        run = self.run
        if run is not None and self.override is not None and not self._has_restored_rng_state:
            is_between_epochs = self.override.loader_step is None
            if is_between_epochs:
                self._restore_rng_state()
            if is_between_epochs and run.epoch_end_is_due:
                self._end_saved_epoch()
        return stock(*args)

    def get_batch_samples(self, stock: Function, *args: Any, **kwargs: Any) -> Any:
        if self.run is not None and not self._has_restored_rng_state:
            self._restore_rng_state()
        return stock(*args, **kwargs)

    def _restore_rng_state(self) -> None:
        self._has_restored_rng_state = True
        detour.undo()
        with numpy_arrays_allowed():
            self._stock_load_rng_state(self._checkpoint)  # also for the devices that only Trainer knows
        if self._rng_state is not None:
            rng.restore(self._rng_state)
        if self.run is not None and self.run.evaluation_is_due and self._trainer.args.eval_strategy != "no":
            self._trainer._evaluate(*self._evaluation_arguments)  # It may draw random numbers.
            self._trainer.control.should_save = False
            detour.keep()

    def _end_saved_epoch(self) -> None:
        """The saved run went on to its callbacks and its evaluation, which may draw random numbers."""
        trainer = self._trainer
        trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
        if trainer.control.should_evaluate:
            trainer._evaluate(*self._evaluation_arguments)
        trainer.control.should_log = trainer.control.should_save = False  # This step has had both.

    def get_eval_dataloader(self, stock: Function, *args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        for name, loader in lasting_eval_loaders(self._trainer).items():
            if self.run is not None and (state := self.run.evaluation.pop(name, None)):
                with suppress(CheckpointError):  # Evaluation data may change between runs.
                    loader.patch_core.load_state_dict(state, is_stateful=False)
        return result


def _warn_of_lost_generations(args: Any, run: TrainerRun) -> None:
    """TRL's online trainers train on one generation for several steps, and keep it in no checkpoint."""
    batches = (getattr(args, "steps_per_generation", None) or 1) * (getattr(args, "num_iterations", None) or 1)
    if run.global_step * args.gradient_accumulation_steps % batches:
        warn_inexact(
            f"This checkpoint lies between two generations, which are {batches} batches apart. The completions of the "
            "one that was in use are not saved, so the run goes on with others. To resume exactly, make save_steps "
            f"times gradient_accumulation_steps a multiple of {batches}."
        )
