"""Running a function on local CPU ranks, each in a process of its own."""

import multiprocessing
import os
import pickle
import signal
import socket
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from ..errors import RankError

_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def _reserved_port() -> socket.socket:
    """While this is open the system gives its port to nobody else, and rank 0 may still listen there."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


def _serve(task: Callable[[], Any], environment: dict[str, str], parent: Connection) -> None:
    if hasattr(os, "setsid"):
        os.setsid()  # so that its loader workers end with it
    for name in _LAUNCHER_VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(environment)
    try:
        answer = pickle.dumps((task(), None))
    except BaseException as error:
        answer = pickle.dumps((None, (f"{type(error).__name__}: {error}", traceback.format_exc())))
    parent.send_bytes(answer)
    # The other ranks may still need this one's sockets.
    wait([multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]


def run_on_ranks(task: Callable[[], Any], count: int, timeout: float, context: Any) -> list[Any]:
    """Each rank's result of `task()`. Raises `RankError` as soon as one fails, or after `timeout` seconds."""
    reservation, processes, pipes = _reserved_port(), [], {}
    results: dict[int, Any] = {}
    deadline = time.monotonic() + timeout
    try:
        for rank in range(count):
            values = map(str, (rank, rank, count, count, *reservation.getsockname()))
            environment = dict(zip(_LAUNCHER_VARIABLES, values, strict=True)) if count > 1 else {}
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(task, environment, theirs))
            process.start()
            processes.append(process)
            theirs.close()
            pipes[ours] = rank
        while waiting := [pipe for pipe, rank in pipes.items() if rank not in results]:
            if time.monotonic() > deadline:
                raise RankError(f"Rank {pipes[waiting[0]]} gave no answer within {timeout:g} s.")
            gone = [pipe for pipe in waiting if not processes[pipes[pipe]].is_alive()]
            for pipe in wait(waiting, 0.2) or gone:
                results[pipes[pipe]] = _answer(pipe, pipes[pipe])
        return [results[rank] for rank in range(count)]
    finally:
        for process in processes:
            with suppress(AttributeError, ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        for process in processes:
            process.join()
        for end in (*pipes, reservation):
            end.close()


def _answer(pipe: Any, rank: int) -> Any:
    with suppress(EOFError):
        if pipe.poll():
            result, failure = pickle.loads(pipe.recv_bytes())
            if failure is None:
                return result
            raise RankError(f"Rank {rank} raised {failure[0]}") from RankError(failure[1])
    raise RankError(f"Rank {rank} died.")
