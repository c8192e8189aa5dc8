"""Hearing a preemption notice on any rank, and knowing of it on all ranks at the same step."""

import os
import signal
import threading
from collections.abc import Iterable
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather

from ..messages import inform, warn_once
from ..notices import NOTICES
from .rendezvous import script_rendezvous
from .transport import Poll, connected_if_possible


class _Handler:
    """Notes a signal, and passes it on to the handler that was there before."""

    def __init__(self, notice: "Notice", previous: Any) -> None:
        self.notice = notice
        self.previous = previous

    def __call__(self, number: int, frame: Any) -> None:
        self.notice.is_heard = True
        if callable(self.previous):
            self.previous(number, frame)


class Notice:
    def __init__(self, name: str) -> None:
        """`name` is the same on all ranks."""
        self._name = name
        self.is_heard = False  # by this rank
        self._is_known = False  # to all ranks
        self._poll: Poll | None = None
        self._board: Any = None  # of the process group that the poll is for

    def listen(self, signals: Iterable[int]) -> None:
        """It may be called again, in case the script has set another handler since."""
        for number in signals:
            present = signal.getsignal(number)
            if isinstance(present, _Handler) and present.notice is self:
                continue
            if threading.current_thread() is not threading.main_thread():
                warn_once("Only the main thread can listen for a preemption notice, so this rank will not hear one.")
                return
            signal.signal(number, _Handler(self, present))

    def stop_listening(self) -> None:
        for number in NOTICES:
            present = signal.getsignal(number)
            if isinstance(present, _Handler) and present.notice is self:
                signal.signal(number, present.previous or signal.SIG_DFL)

    def has_come(self, waits: bool) -> bool:
        """All ranks call this, and get the same answer.

        Unless it `waits`, that is what the ranks had heard by the call before, and has travelled in the meantime.
        """
        if not self._is_known and self._has_any_rank_heard(waits):
            self._is_known = True
            inform("A preemption notice has come, and all ranks know of it.")
        return self._is_known

    def _has_any_rank_heard(self, waits: bool) -> bool:
        poll = self._connected_poll()
        if poll is None:
            return _through_the_back_end(self.is_heard)
        if waits:
            poll.offer([self.is_heard])
        if poll.is_pending and [True] in poll.collect(bounded=True):
            return True
        if not waits:
            poll.offer([self.is_heard])
        return False

    def _connected_poll(self) -> Poll | None:
        """It has a gloo group of its own, because a loader may have reports under way on the script's."""
        rendezvous = script_rendezvous(all_are_here=True, thread=self._name)
        if rendezvous is None:
            return None
        if rendezvous.board is not self._board:
            transport = connected_if_possible(rendezvous)
            self._board = rendezvous.board
            self._poll = None if transport is None else Poll(transport, 1)
        return self._poll


def _through_the_back_end(is_heard: bool) -> bool:
    """For a single process, and for ranks that gloo cannot connect."""
    if not PartialState._shared_state or PartialState().num_processes == 1:  # noqa: SLF001  Accelerate's.
        return is_heard
    return bool(gather(torch.tensor([int(is_heard)], device=PartialState().device)).any())


_of_script = Notice("notice to the script")


def preempted() -> bool:
    """Whether any rank has had SIGTERM or SIGUSR1. Call it once a step on every rank, and save when it is true.

    It turns true on all ranks at the same call, and stays so. From its first call on, those signals no longer end the
    process. A handler of the script's own still runs.
    """
    _of_script.listen(NOTICES)
    return _of_script.has_come(waits=False)


def _stop_listening_in_child() -> None:
    """A pool ends its processes by SIGTERM, and would wait for them for ever."""
    for number in NOTICES:
        while isinstance(present := signal.getsignal(number), _Handler):
            present.notice.stop_listening()


if NOTICES:
    os.register_at_fork(after_in_child=_stop_listening_in_child)
