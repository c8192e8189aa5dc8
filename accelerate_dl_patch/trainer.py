"""`transformers.Trainer`: the train loader's position goes into each checkpoint, and a resume starts from it.

The hooks are set on the instance, for the length of `train()`, so that they wrap whatever a subclass overrides.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .checkpoint import files
from .checkpoint.position import Position
from .errors import CheckpointError
from .loaders.base import Loader
from .loaders.progress import samples_per_step
from .loaders.saving import read_positions
from .messages import warn_once
from .state import rng

Method = Callable[..., Any]
_PREFIX, _TRAINER_STATE = "checkpoint-", "trainer_state.json"

# Each hooked method, and the parameters that the hook reads.
_HOOKS = {
    "_inner_training_loop": ("resume_from_checkpoint",),
    "set_initial_training_values": ("args", "dataloader"),
    "_load_callback_state": (),
    "_load_rng_state": ("checkpoint",),
    "_save_checkpoint": ("model", "trial"),
    "_save_rng_state": ("output_dir",),
    "get_eval_dataloader": (),
    "get_batch_samples": ("epoch_iterator", "num_batches"),
}


def misfit(trainer_class: type) -> str | None:
    for name, parameters in (_HOOKS | {"_evaluate": ("trial", "ignore_keys_for_eval")}).items():
        method = getattr(trainer_class, name, None)
        if method is None or not set(parameters) <= set(inspect.signature(method).parameters):
            return f"it has no {name}({', '.join(parameters)})"
    return None


def patched_train(stock: Method) -> Method:
    @functools.wraps(stock)
    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            whole = files.newest_whole(files.numbered(Path(self.args.output_dir), _PREFIX), needs=_TRAINER_STATE)
            resume_from_checkpoint = True if whole is None else str(whole)
        with _Training(self).hooked():
            return stock(self, resume_from_checkpoint, *args, **kwargs)

    return train


class _SteeredStep(int):
    """A global step that tells Trainer where the loader is.

    Trainer divides its global step by the steps of an epoch to find its place. That is wrong for a stream without a
    length, and after a change of the global batch size.
    """

    place: tuple[int, int]

    def __floordiv__(self, steps_per_epoch: Any) -> int:
        return self.place[0]

    def __mod__(self, steps_per_epoch: Any) -> int:
        return self.place[1]


class _Training:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._load_rng_state = trainer, trainer._load_rng_state
        self._begin(None)

    def _begin(self, checkpoint: str | None) -> None:
        self._checkpoint = checkpoint
        self._loader: Loader | None = None
        self._saved: dict[str, Any] | None = None  # what the checkpoint holds beside the position
        self._place = (0, 0)  # the epoch, and the optimizer steps done in it
        self._window: tuple[int, Callable[[], Position], rng.RngState] | None = None
        self._epoch_closed = False
        self._resumed = self._holds_rotation = False

    @contextmanager
    def hooked(self) -> Iterator[None]:
        trainer, handler = self._trainer, self._trainer.callback_handler
        targets = [(trainer, name) for name in _HOOKS] + [(handler, "on_train_begin"), (handler, "on_epoch_end")]
        shadowed = [(owner, name, vars(owner).get(name)) for owner, name in targets]
        for owner, name in targets:
            original = getattr(owner, name)
            hook = functools.partial(getattr(self, name.lstrip("_")), original)
            setattr(owner, name, functools.update_wrapper(hook, original))
        try:
            yield
        finally:
            for owner, name, before in shadowed:
                if before is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, before)

    def inner_training_loop(self, stock: Method, *args: Any, **kwargs: Any) -> Any:
        self._begin(kwargs.get("resume_from_checkpoint"))
        return stock(*args, **kwargs)

    def set_initial_training_values(self, stock: Method, args: Any, dataloader: Any, *rest: Any, **kwargs: Any) -> Any:
        values = stock(args, dataloader, *rest, **kwargs)
        if not isinstance(dataloader, Loader):
            warn_once(
                f"get_train_dataloader returned a {type(dataloader).__name__} that accelerator.prepare has not seen, "
                "so checkpoints hold no data position. Return self.accelerator.prepare(loader)."
            )
            return values
        self._loader = dataloader
        if self._checkpoint is None or args.ignore_data_skip:
            return values
        accelerator = self._trainer.accelerator
        (position,), self._saved = read_positions(
            Path(self._checkpoint),
            [dataloader],
            accelerator.process_index,
            accelerator.num_processes,
        )
        if position is None or self._saved is None:
            return values
        dataloader._adopt(position, continues=True)
        return self._steer(position, dataloader, args, list(values))

    def _steer(self, position: Position, loader: Loader, args: Any, values: list[Any]) -> tuple[Any, ...]:
        """Find the position in Trainer's terms, and leave it enough steps and epochs to finish the data."""
        assert self._saved is not None
        # These are (epochs, optimizer steps per epoch, ..., batches per epoch, optimizer steps in all).
        per_epoch, accumulation, step = values[1], args.gradient_accumulation_steps, position.step
        if position.is_resized(loader._layout) and (per_step := samples_per_step(loader._layout)):
            step = self._saved["samples"] // per_step
        steps_in_epoch = values[-2] if values[0] != sys.maxsize else None  # Without a length, epochs are unlimited.
        if position.finished or (steps_in_epoch is not None and step >= steps_in_epoch):
            self._place = (position.epoch + 1, 0)
        else:
            # Without a length, an epoch lasts at most `max_steps`, and must not seem further along than the run is.
            windows = step // accumulation if steps_in_epoch else min(step // accumulation, self._saved["global_step"])
            self._place = (position.epoch, windows)
            loader._relabel(self._place[1] * accumulation or step or position.step)
        surplus = self._saved["global_step"] - (self._place[0] * per_epoch + self._place[1])
        if steps_in_epoch is not None and args.max_steps < 0:
            values[-1] += surplus
        elif steps_in_epoch is not None:
            values[0] = -((surplus - args.max_steps) // per_epoch)
        return tuple(values)

    def load_callback_state(self, stock: Method) -> None:
        stock()
        if self._saved is not None:
            state = self._trainer.state
            state.global_step = _SteeredStep(state.global_step)
            state.global_step.place = self._place

    def on_train_begin(self, stock: Method, args: Any, state: Any, control: Any) -> Any:
        state.global_step = int(state.global_step)
        return stock(args, state, control)

    def on_epoch_end(self, stock: Method, *args: Any) -> Any:
        self._epoch_closed = True
        return stock(*args)

    def load_rng_state(self, stock: Method, checkpoint: str | None) -> None:
        # Trainer restores after the first window is read, which would undo that reading's draws.
        if self._saved is None:
            stock(checkpoint)

    def _resume_draws(self) -> None:
        trainer, saved = self._trainer, self._saved
        assert saved is not None
        self._load_rng_state(self._checkpoint)
        if saved["window_rng"] is not None and saved["processes"] == trainer.accelerator.num_processes:
            rng.restore(saved["window_rng"])
        by_epoch = trainer.args.eval_strategy == "epoch" and trainer.args.eval_delay <= self._place[0]
        if by_epoch and saved["epoch_end_is_due"]:  # The saved run went on to evaluate, which draws.
            trainer._evaluate(None, None)

    def get_batch_samples(self, stock: Method, *args: Any, **kwargs: Any) -> Any:
        if self._loader is None:
            return stock(*args, **kwargs)
        if self._saved is not None and not self._resumed:
            self._resumed = True
            self._resume_draws()
        step = self._trainer.state.global_step
        window = self._open_window() or (step, self._loader._mark(), rng.capture())
        result = stock(*args, **kwargs)
        if result[0]:
            self._window, self._epoch_closed = window, False
        return result

    def _open_window(self) -> tuple[int, Callable[[], Position], rng.RngState] | None:
        """The moment before the batches that were read but are in no optimizer step yet."""
        return self._window if self._window and self._window[0] == self._trainer.state.global_step else None

    def _lasting_eval_loaders(self) -> dict[str, Loader]:
        """Trainer keeps those with persistent workers, which draw their seed only once in a run."""
        kept = getattr(self._trainer, "_eval_dataloaders", {})
        return {name: loader for name, loader in kept.items() if isinstance(loader, Loader)}

    def get_eval_dataloader(self, stock: Method, *args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        for name, loader in self._lasting_eval_loaders().items():
            if self._saved is not None and (state := self._saved["evaluation"].pop(name, None)):
                with suppress(CheckpointError):  # Evaluation data may change between runs.
                    loader._adopt(loader._read_state(state), continues=False)
        return result

    def save_checkpoint(self, stock: Method, model: Any, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        trainer, limit = self._trainer, self._trainer.args.save_total_limit
        folder = Path(trainer._get_output_dir(trial=trial), f"{_PREFIX}{trainer.state.global_step}")
        if self._loader is not None and not trainer.args.save_only_model:
            files.begin_save(folder, trainer.accelerator.process_index)
        # SIGTERM finds each rank at another point of the step. None can wait for the rest, so none may delete.
        preempted = getattr(trainer.args, "enable_jit_checkpoint", False) and trainer.control.should_training_stop
        self._holds_rotation = preempted and trainer.state.global_step < trainer.state.max_steps
        try:
            return stock(model, trial, *args, **kwargs)
        finally:
            trainer.args.save_total_limit, self._holds_rotation = limit, False

    def save_rng_state(self, stock: Method, output_dir: str) -> None:
        stock(output_dir)
        if self._loader is None:
            return
        accelerator, window = self._trainer.accelerator, self._open_window()
        position = window[1]() if window else self._loader._mark()()
        assert position.layout is not None
        run = {
            "serial": int(self._trainer.state.global_step),
            "global_step": int(self._trainer.state.global_step),
            "processes": accelerator.num_processes,
            "samples": position.samples or position.step * (samples_per_step(position.layout) or 0),
            "evaluation": (self._saved["evaluation"] if self._saved else {})
            | {name: loader.state_dict() for name, loader in self._lasting_eval_loaders().items()},
            "window_rng": window and window[2],
            "epoch_end_is_due": position.finished and not window and not self._epoch_closed,
        }
        contents = files.serialise([position.to_dict()], accelerator.num_processes, run)
        files.finish_save(Path(output_dir), accelerator.process_index, accelerator.num_processes, contents)
        if self._holds_rotation:
            self._trainer.args.save_total_limit = None  # until `save_checkpoint` returns
        elif self._trainer.args.save_total_limit is not None:
            accelerator.wait_for_everyone()  # Rank 0 is about to delete older checkpoints.
