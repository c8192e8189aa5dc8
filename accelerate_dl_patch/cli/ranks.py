"""Running a function on local CPU ranks, each in a process of its own.

torchrun takes seconds to start and cannot return a value, so the ranks are started here. Each leads a process group,
which is killed at the end: neither a rank that hangs nor its loader's workers are left behind.
"""

import gc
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
from typing import Any, NamedTuple

from ..errors import RankError

LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class _Answer(NamedTuple):
    result: Any = None
    error: str | None = None
    traceback: str = ""


def reserved_port() -> socket.socket:
    """While this is open the system gives its port to nobody else, and rank 0 may still listen there."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


def launcher_environment(rank: int, count: int, reservation: socket.socket) -> dict[str, str]:
    """What torchrun would tell this rank. A single process is told nothing, as if it were started by hand."""
    if count == 1:
        return {}
    address, port = reservation.getsockname()
    values = (rank, rank, count, count, address, port)
    return {name: str(value) for name, value in zip(LAUNCHER_VARIABLES, values, strict=True)}


def kill_group(leader: int) -> None:
    with suppress(AttributeError, ProcessLookupError, PermissionError):  # Windows has no groups, and it may be empty.
        os.killpg(leader, signal.SIGKILL)


def run_on_ranks(task: Callable[[], Any], count: int, timeout: float, context: Any) -> list[Any]:
    """Each rank's result of `task()`. Raises `RankError` as soon as one fails, or after `timeout` seconds."""
    reservation = reserved_port()
    processes = []
    pipes = []
    try:
        for rank in range(count):
            ours, theirs = context.Pipe(duplex=False)
            pipes.append(ours)
            environment = launcher_environment(rank, count, reservation)
            process = context.Process(target=_serve, args=(task, environment, theirs))
            process.start()
            processes.append(process)
            theirs.close()
        return _collect(processes, pipes, timeout)
    finally:
        for process in processes:
            kill_group(process.pid)
            process.kill()  # It may not have made its group yet.
        for process in processes:
            process.join()
        for end in (*pipes, reservation):
            end.close()


def _serve(task: Callable[[], Any], environment: dict[str, str], parent: Connection) -> None:
    if hasattr(os, "setsid"):
        os.setsid()  # so that its loader workers end with it
    gc.freeze()  # Accelerate collects garbage often, and would go through all imported modules each time.
    for name in LAUNCHER_VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(environment)
    try:
        answer = pickle.dumps(_Answer(task()))
    except BaseException as error:
        answer = pickle.dumps(_Answer(error=f"{type(error).__name__}: {error}", traceback=traceback.format_exc()))
    parent.send_bytes(answer)
    # The other ranks may still need this one's sockets.
    wait([multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]


def _collect(processes: list[Any], pipes: list[Any], timeout: float) -> list[Any]:
    deadline = time.monotonic() + timeout
    results: list[Any] = [None] * len(pipes)
    waiting = {pipe: rank for rank, pipe in enumerate(pipes)}
    while waiting:
        if time.monotonic() > deadline:
            raise RankError(f"Rank {min(waiting.values())} gave no answer within {timeout:g} s.")
        # A dead rank's workers may keep its pipe open, so that the pipe alone does not tell.
        dead = [pipe for pipe, rank in waiting.items() if not processes[rank].is_alive()]
        ready = wait(list(waiting), 0.2)
        for pipe in ready or dead:
            rank = waiting.pop(pipe)
            results[rank] = _result(pipe, rank)
    return results


def _result(pipe: Any, rank: int) -> Any:
    with suppress(EOFError):
        if pipe.poll():
            answer: _Answer = pickle.loads(pipe.recv_bytes())
            if answer.error is None:
                return answer.result
            raise RankError(f"Rank {rank} raised {answer.error}") from RankError(answer.traceback)
    raise RankError(f"Rank {rank} died.")
