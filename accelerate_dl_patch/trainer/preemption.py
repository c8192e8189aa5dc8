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
_have_saved: "WeakSet[Any]" = WeakSet()  # managers whose timers may yet fire, and must not stop a later `train`


class Preemption:
    def __init__(self, trainer: Any) -> None:
        callbacks = trainer.callback_handler.callbacks
        self._callback: Any = next((each for each in callbacks if getattr(each, "jit_manager", None)), None)
        self._manager: Any = self._callback and self._callback.jit_manager
        self._notice = Notice("notice to Trainer")
        self.has_saved = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        if self._callback is None:
            yield
            return
        # A script that handles SIGUSR1 may mean something else by it.
        self._notice.listen(each for each in NOTICES if each == signal.SIGTERM or not signal.getsignal(each))
        for event in _EVENTS_OF_CALLBACK:
            setattr(self._callback, event, _no_change)
        try:
            yield
        finally:
            for event in _EVENTS_OF_CALLBACK:
                delattr(self._callback, event)
            self._notice.stop_listening()

    def _after_event(self, stock: Function, *args: Any) -> Any:
        """The other callbacks come first, as they do before any other checkpoint."""
        control = stock(*args)
        if self._callback is None:
            return control
        self._notice.is_heard |= self._manager.is_checkpoint_requested and self._manager not in _have_saved
        if self._notice.has_come(waits=True):
            control.should_training_stop = True
            control.should_save = False  # A second save would overwrite the folder as the kill comes.
            self._save_once()
        return control

    on_step_begin = on_step_end = on_epoch_end = _after_event

    def _save_once(self) -> None:
        if self.has_saved:
            return
        self.has_saved = True
        _have_saved.add(self._manager)
        try:
            self._manager.execute_jit_checkpoint()
        except FileNotFoundError as error:  # On a shared disk, all ranks try to delete one marker.
            if not str(error.filename).endswith(_SENTINEL):
                raise


def _no_change(*args: Any, **kwargs: Any) -> None:
    pass
