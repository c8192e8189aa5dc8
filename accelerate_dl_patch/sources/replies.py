"""Waiting for the replies of torch's workers, and noticing those that die. `replies` is torch's iterator."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling

from ..notices import workers_outliving_notices

_TIME_TO_DIE = 0.5  # seconds from when a process closes its files until it is seen to have ended
_POLL = 0.02  # seconds, between two looks at whether a wait has been called off


class CalledOff(Exception):
    """A wait for a reply has been given up, and none is lost."""


def _check_alive(processes: list[Any]) -> None:
    for process in processes:
        if code := process.exitcode:
            raise RuntimeError(f"DataLoader worker (pid {process.pid}) exited unexpectedly, with {code}.")


@contextmanager
def raising_deaths(replies: Any) -> Iterator[None]:
    """While we wait for workers. One that dies as it sends leaves half a reply, and only a signal ends that wait."""
    signal_handling._set_worker_pids(id(replies), tuple(process.pid for process in replies._workers))
    try:
        _check_alive(replies._workers)
        yield
    except (EOFError, FileNotFoundError) as error:  # The tensors of a reply are fetched from the worker itself.
        if not str(error).startswith("Caught "):  # which is how torch passes on an error of the dataset
            time.sleep(_TIME_TO_DIE)
            _check_alive(replies._workers)
        raise
    finally:
        signal_handling._remove_worker_pids(id(replies))


def launch(pool: DataLoader) -> Any:
    """torch's iterator over `pool`, which leaves it to `raising_deaths` to notice a dead worker."""
    watching = nullcontext() if pool._iterator is None else raising_deaths(pool._iterator)
    with watching, workers_outliving_notices(pool):
        replies: Any = iter(pool)
    if getattr(replies, "_worker_pids_set", False):
        # torch's signal handler would raise a worker's death anywhere, also where no other rank hears of it.
        signal_handling._remove_worker_pids(id(replies))
        replies._worker_pids_set = False
    return replies


def awaited(replies: Any) -> Generator[Any, None, None]:
    while True:
        try:
            with raising_deaths(replies):
                reply = next(replies)
        except StopIteration:
            return
        yield reply


def shut_down(replies: Any) -> None:
    replies._shutdown_workers()
    if not replies._pin_memory:  # With pinning, torch closes the pipe itself.
        replies._worker_result_queue._writer.close()  # That frees a thread of ours which waits for half a reply.


def next_unless(is_called_off: Callable[[], bool], replies: Any) -> Any:
    """`next(replies)`, for a thread of ours. The loader's timeout is left to the script's thread."""

    def try_briefly() -> Any:
        if is_called_off():
            raise CalledOff
        return type(replies)._try_get_data(replies, _POLL)

    timeout = replies._timeout
    replies._timeout = 0  # torch then tries until it succeeds.
    replies._try_get_data = try_briefly
    try:
        return next(replies)
    finally:
        del replies._try_get_data
        replies._timeout = timeout
