"""The signals by which a scheduler says that a job is about to be stopped, and what a worker does about them.

Launchers and schedulers signal every process of a job, and torch's workers die of that. Their rank may still want a few
batches before it saves. So a worker ignores the notice, and from then on only waits for its rank to end.
"""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from torch.utils.data import DataLoader

NOTICES = (signal.SIGTERM, signal.SIGUSR1) if os.name == "posix" else ()

_PR_SET_PDEATHSIG = 1
_LOOK_EVERY = 0.05  # seconds
_TIME_TO_LEAVE = 1  # second


# In the rank


@contextmanager
def workers_outliving_notices(loader: Any) -> Iterator[None]:
    """For the workers that a torch loader starts meanwhile. Any other object is left as it is."""
    if not (NOTICES and isinstance(loader, DataLoader) and loader.num_workers) or "_get_iterator" in vars(loader):
        yield
        return
    vars(loader)["_get_iterator"] = partial(_start_workers, loader)
    try:
        yield
    finally:
        vars(loader).pop("_get_iterator", None)


def _start_workers(loader: DataLoader) -> Any:
    del vars(loader)["_get_iterator"]
    init = loader.worker_init_fn
    loader.worker_init_fn = partial(_begin_in_worker, init, threading.current_thread() is threading.main_thread())
    others = multiprocessing.active_children()
    try:
        return loader._get_iterator()  # noqa: SLF001  torch's, and the one place where workers are started.
    finally:
        loader.worker_init_fn = init
        # torch and multiprocessing both end a worker by SIGTERM, which it cannot tell from a notice.
        for process in set(multiprocessing.active_children()).difference(others):
            popen = process._popen  # type: ignore[attr-defined]  # noqa: SLF001
            popen.terminate = partial(_dismiss, popen.pid, popen.sentinel)


def _dismiss(pid: int, sentinel: int) -> None:
    """A worker that is killed makes torch raise an error, so it is first asked to leave."""
    for seconds, number in ((0, signal.SIGURG), (_TIME_TO_LEAVE, signal.SIGKILL)):
        if not wait([sentinel], seconds):
            with suppress(ProcessLookupError):
                os.kill(pid, number)


# In the worker


def _begin_in_worker(init: Callable[[int], None] | None, is_of_main_thread: bool, worker_id: int) -> None:
    if is_of_main_thread and sys.platform == "linux":  # Linux takes the end of the parent's thread for the parent's.
        _set_alarm_at_end_of_parent()
    # Python writes each signal's number to this pipe at once, also while the worker is stuck in a read.
    heard, to_tell = os.pipe()
    os.set_blocking(to_tell, False)
    signal.set_wakeup_fd(to_tell, warn_on_full_buffer=False)
    for number in (*NOTICES, signal.SIGURG):
        signal.signal(number, _do_nothing)  # The programs that a dataset runs would inherit SIG_IGN.
        signal.siginterrupt(number, False)
    threading.Thread(target=_end_with_rank, args=(heard, os.getppid()), daemon=True).start()
    if init is not None:
        init(worker_id)


def _set_alarm_at_end_of_parent() -> None:
    """For a read that holds the interpreter's lock, and so keeps `_end_with_rank` from running.

    The kernel sends SIGTRAP, whose number is 5, and its handler is C's `alarm`. So the worker dies five seconds later.
    To kill it at once could catch it with a file in shared memory, which would then stay there.
    """
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGTRAP, libc.alarm)
    libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTRAP))


def _do_nothing(number: int, frame: object) -> None:
    pass


def _end_with_rank(heard: int, parent: int) -> None:
    rank: Any = multiprocessing.parent_process()
    wait([heard])
    # The rank's other children keep its sentinel open, and under a fork server the parent is not the rank.
    while os.getppid() == parent and rank.is_alive():
        if wait([heard], _LOOK_EVERY) and signal.SIGURG in os.read(heard, 64):
            break
    os._exit(0)
