"""What is replaced during `Trainer.train`.

The hooks are set on the instance, for the length of `train()`, so that they wrap whatever a subclass overrides. Each
is a method of `Resuming`, `Saving`, `Preemption` or `Metrics` with the name of the method that it wraps, and gets that
as its first argument.
"""

import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..errors import PatchError
from ..patches import Function
from ..ranks.board import current_board
from ..ranks.group import Group
from ..saving.latest import FIND_THE_LATEST, newest_complete
from .cutter import BatchCutter
from .metrics import Metrics
from .preemption import Preemption
from .resuming import Resuming
from .saving import PREFIX, Saving

# Each hooked method of Trainer, and the parameters that the hook reads.
HOOKS = {
    "_inner_training_loop": ("resume_from_checkpoint",),
    "set_initial_training_values": ("args", "dataloader"),
    "_load_callback_state": (),
    "_load_rng_state": ("checkpoint",),
    "_save_checkpoint": ("model", "trial"),
    "save_model": ("output_dir",),
    "_save_rng_state": ("output_dir",),
    "get_eval_dataloader": (),
    "log": (),
    "get_batch_samples": ("epoch_iterator", "num_batches"),
}
_NEWER_HOOKS = ("get_resumed_dataloader",)  # which older versions lack
_CALLED = {"_evaluate": ("trial", "ignore_keys_for_eval")}
# Of its callback handler:
_EVENTS = ("on_train_begin", "on_epoch_begin", "on_step_begin", "on_step_end", "on_epoch_end", "on_save")


def check(trainer_class: type) -> None:
    """Raises `PatchError` if the hooks do not fit it."""
    for name, parameters in (HOOKS | _CALLED).items():
        method = getattr(trainer_class, name, None)
        if method is None or not set(parameters) <= set(inspect.signature(method).parameters):
            raise PatchError(f"it has no {name}({', '.join(parameters)})")


def patched_train(stock: Function, cutter: BatchCutter) -> Function:
    @functools.wraps(stock)
    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        current_board(all_are_here=True)
        if resume_from_checkpoint is True:
            group = Group.of_all(FIND_THE_LATEST)
            newest = newest_complete(Path(self.args.output_dir), PREFIX, group, of_trainer=True)
            resume_from_checkpoint = True if newest is None else str(newest)
        resuming = Resuming(self, cutter)
        preemption = Preemption(self)
        # The later hooks are the outer ones: the draws are restored before a window notes them.
        with (
            _hooked(self, Saving(self, resuming, preemption)),
            _hooked(self, resuming),
            _hooked(self, preemption),
            _hooked(self, Metrics(resuming)),
            preemption.listening(),
        ):
            return stock(self, resume_from_checkpoint, *args, **kwargs)

    return train


@contextmanager
def _hooked(trainer: Any, hooks: Any) -> Iterator[None]:
    names = [*HOOKS, *(name for name in _NEWER_HOOKS if hasattr(trainer, name))]
    targets = [(trainer, name) for name in names] + [(trainer.callback_handler, name) for name in _EVENTS]
    with ExitStack() as undo:
        for owner, name in targets:
            if hook := getattr(hooks, name.lstrip("_"), None):
                if name in vars(owner):
                    undo.callback(setattr, owner, name, vars(owner)[name])
                else:
                    undo.callback(delattr, owner, name)
                original = getattr(owner, name)
                setattr(owner, name, functools.update_wrapper(functools.partial(hook, original), original))
        yield
