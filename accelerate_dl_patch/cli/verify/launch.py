"""Starting the ranks of one run as local processes, and ending them.

torchrun takes seconds to start and cannot return a value, so the ranks are started here. A run ends with SIGKILL, as
after a real preemption: a script gets no chance to save again, and neither a rank that hangs nor its loader's workers
are left behind.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil  # Accelerate requires it.

from ...errors import RankError
from ..run import become
from .trace import RankTrace

RankTask = Callable[[Path], None]  # It is given the file for its trace.
IsDone = Callable[[list[RankTrace]], bool]

FORK_IF_POSSIBLE = "fork" if hasattr(os, "fork") else "spawn"
_TORCHRUN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_POLL_SECONDS = 0.005
_LINES_OF_OUTPUT = 25


def launch(task: RankTask, count: int, timeout: float, method: str, is_done: IsDone, sweep: bool) -> list[RankTrace]:
    """Run `task` on `count` ranks, and return their traces.

    Args:
        timeout: Seconds after which the ranks are killed, even if they are not done.
        method: How `multiprocessing` starts a rank.
        is_done: Whether the traces so far leave nothing to wait for.
        sweep: Also kill what a rank has started outside its process group. The search takes some milliseconds.
    """
    context: Any = multiprocessing.get_context(method)
    traces = [RankTrace() for _ in range(count)]
    processes = []
    with tempfile.TemporaryDirectory() as folder, socket.socket() as reservation:
        # While this is open the system gives its port to nobody else, and rank 0 may still listen there.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        paths = [Path(folder, f"rank{rank}") for rank in range(count)]
        try:
            for rank, path in enumerate(paths):
                arguments = (task, method, path, rank, count, reservation.getsockname())
                process = context.Process(target=_serve, args=arguments)
                process.start()
                processes.append(process)
            deadline = time.monotonic() + timeout
            while not is_done(traces) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                for process, trace, path in zip(processes, traces, paths, strict=True):
                    trace.exit_status = process.exitcode  # first, so that the trace of a rank that has ended is whole
                    trace.read_on(path)
        finally:
            _end(processes, sweep)
        for trace, path in zip(traces, paths, strict=True):
            trace.output = _tail(path.with_suffix(".log"))
    return traces


def _serve(task: RankTask, method: str, trace_path: Path, rank: int, count: int, address: tuple[str, int]) -> None:
    if method == "spawn":  # Loader workers would inherit that, and could not be given a lambda.
        multiprocessing.set_start_method(None, force=True)
    if hasattr(os, "setsid"):
        os.setsid()  # so that its loader workers end with it
    gc.freeze()  # Accelerate collects garbage often, and would go through all imported modules each time.
    for name, value in zip(_TORCHRUN_VARIABLES, (rank, rank, count, count, *address), strict=True):
        os.environ.pop(name, None)
        if count > 1:  # A single process is told nothing, as if it were started by hand.
            os.environ[name] = str(value)
    task(trace_path)


def _end(processes: list[Any], sweep: bool) -> None:
    # Trackers and launchers start helpers in groups of their own, which can only be found while their parent lives.
    helpers = []
    for process in processes:
        if sweep and process.is_alive():
            with suppress(psutil.Error):
                helpers += psutil.Process(process.pid).children(recursive=True)
    for process in processes:
        kill_group(process.pid)
        process.kill()  # It may not have made its group yet.
    for helper in helpers:
        with suppress(psutil.Error):
            helper.kill()
    for process in processes:
        process.join()


def kill_group(leader: int) -> None:
    with suppress(AttributeError, ProcessLookupError, PermissionError):  # Windows has no groups, and it may be empty.
        os.killpg(leader, signal.SIGKILL)


# Running a script


def in_new_interpreter(task: RankTask, trace_path: Path) -> None:
    """Hand this rank over to a new Python, which inherits no module or generator. Its output goes into the trace."""
    task_path = trace_path.with_suffix(".task")
    task_path.write_bytes(pickle.dumps(partial(task, trace_path)))
    with open(os.devnull) as nothing, trace_path.with_suffix(".log").open("wb") as log:
        for descriptor, file in enumerate((nothing, log, log)):
            os.dup2(file.fileno(), descriptor)
    os.environ["PYTHONUNBUFFERED"] = "1"  # A kill would lose the last lines.
    code = f"import pathlib, pickle; pickle.loads(pathlib.Path({str(task_path)!r}).read_bytes())()"
    become(sys.executable, [sys.executable, "-c", code])


def _tail(log: Path) -> str:
    lines = log.read_bytes().decode(errors="replace").split("\n") if log.exists() else []
    # A progress bar rewrites its line many times, and only its last state is of use.
    shown = [line.rstrip().rpartition("\r")[2] for line in lines if line.strip()]
    return "\n".join(shown[-_LINES_OF_OUTPUT:])


# Running a function


class _Raised(NamedTuple):
    error: str
    traceback: str


def run_on_ranks(function: Callable[[], Any], count: int, timeout: float, start_method: str) -> list[Any]:
    """Each rank's result of `function()`. Raises `RankError` as soon as one fails, or after `timeout` seconds."""
    traces = launch(partial(_answer, function), count, timeout, start_method, _have_answered, sweep=False)
    for rank, trace in enumerate(traces):
        if not trace.stopped:
            raise RankError(f"Rank {rank} gave no answer within {timeout:g} s.")
    return [trace.result for trace in traces]


def _answer(function: Callable[[], Any], trace_path: Path) -> None:
    try:
        RankTrace(stopped="it had returned", result=function()).append_to(trace_path)
    except BaseException as error:
        raised = _Raised(f"{type(error).__name__}: {error}", traceback.format_exc())
        RankTrace(stopped="it had raised", result=raised).append_to(trace_path)
    # The other ranks may still need this one's sockets.
    multiprocessing.parent_process().join()  # type: ignore[union-attr]


def _have_answered(traces: list[RankTrace]) -> bool:
    # Deaths come first, because they make the other ranks raise.
    for rank, trace in enumerate(traces):
        if trace.is_over and not trace.stopped:
            raise RankError(f"Rank {rank} died.")
    for rank, trace in enumerate(traces):
        if isinstance(trace.result, _Raised):
            raise RankError(f"Rank {rank} raised {trace.result.error}") from RankError(trace.result.traceback)
    return all(trace.stopped for trace in traces)
