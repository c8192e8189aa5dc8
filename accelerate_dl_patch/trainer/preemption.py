"""The hooks that turn a signal to any rank into one checkpoint of all ranks, under `enable_jit_checkpoint`.

Trainer's own callback keeps a flag on each rank, which a timer sets, so the ranks save at different points or not at
all. It is silenced here. The ranks ask each other between two optimizer steps, and then call its manager together.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from ..notices import NOTICES
from ..patches import Function
from ..ranks.preemption import Notice

_EVENTS_OF_CALLBACK = ("on_step_begin", "on_pre_optimizer_step", "on_step_end", "on_epoch_end")
_SENTINEL = "checkpoint-is-incomplete.txt"
_have_stopped: "WeakSet[Any]" = WeakSet()  # managers whose timers may yet fire, and must not stop a later `train`


class Preemption:
    def __init__(self, trainer: Any) -> None:
        callbacks = trainer.callback_handler.callbacks
        self._callback: Any = next((each for each in callbacks if getattr(each, "jit_manager", None)), None)
        self._manager: Any = self._callback and self._callback.jit_manager
        self._notice = Notice("notice to Trainer")
        self._args = trainer.args
        self._saved_step: int | None = None  # of the latest checkpoint
        self.has_saved = False  # on a notice

    @contextmanager
    def listening(self) -> Iterator[None]:
        if self._callback is None:
            yield
            return
        # A script that handles SIGUSR1 may mean something else by it.
        self._notice.listen(each for each in NOTICES if each == signal.SIGTERM or not signal.getsignal(each))
        for event in _EVENTS_OF_CALLBACK:
            setattr(self._callback, event, _no_change)
        limit = self._args.save_total_limit
        try:
            yield
        finally:
            self._args.save_total_limit = limit
            for event in _EVENTS_OF_CALLBACK:
                delattr(self._callback, event)
            self._notice.stop_listening()

    def on_train_begin(self, stock: Function, args: Any, state: Any, control: Any) -> Any:
        self._saved_step = int(state.global_step) or None
        return stock(args, state, control)

    def on_save(self, stock: Function, args: Any, state: Any, control: Any) -> Any:
        self._saved_step = state.global_step
        return stock(args, state, control)

    def _after_event(self, stock: Function, args: Any, state: Any, control: Any) -> Any:
        """The other callbacks come first, as they do before any other checkpoint."""
        control = stock(args, state, control)
        if self._callback is None:
            return control
        if self._manager.is_checkpoint_requested and self._manager not in _have_stopped:
            self._notice.is_heard = True
        if not self._notice.has_come(waits=True):
            return control
        _have_stopped.add(self._manager)
        control.should_training_stop = True
        # A second save of one step would overwrite its folder as the kill comes.
        control.should_save = False
        if not self.has_saved and self._saved_step != state.global_step:
            self._save()
        self._args.save_total_limit = None  # At its end, Trainer would delete all but the best checkpoint.
        return control

    on_step_begin = on_step_end = on_epoch_end = _after_event

    def _save(self) -> None:
        self.has_saved = True
        try:
            self._manager.execute_jit_checkpoint()
        except FileNotFoundError as error:  # On a shared disk, all ranks try to delete one marker.
            if not str(error.filename).endswith(_SENTINEL):
                raise


def _no_change(*args: Any, **kwargs: Any) -> None:
    pass
