"""Starting the ranks of one run, and ending them.

Each rank is a fresh interpreter, as after a real preemption, so nothing but the script's files passes from one run to
the next. The run ends with SIGKILL for the same reason: the script gets no chance to save again or to tidy up.
"""

import os
import pickle
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil  # Accelerate requires it.

from ..ranks import LAUNCHER_VARIABLES, kill_group, launcher_environment, reserved_port
from ..run import Program
from . import watch
from .trace import Trace

_POLL_SECONDS = 0.05
_LINES_OF_OUTPUT = 25


@dataclass(frozen=True)
class Run:
    traces: list[Trace]  # by rank
    failure: str | None = None  # completes "The run ..."
    output: str = ""  # the last lines of the rank that failed, or else of rank 0

    @property
    def warnings(self) -> list[str]:
        return [message for each in self.traces for message in each.warnings]


@dataclass(frozen=True)
class Launcher:
    ranks: int
    timeout: float

    def run(self, program: Program, steps: int, resumes: bool, folder: Path) -> Run:
        """Run `program` until `steps` steps past its checkpoint. `folder` is made for the ranks' own files."""
        folder.mkdir()
        traces = [Trace(folder / f"trace{rank}") for rank in range(self.ranks)]
        outputs = [folder / f"output{rank}" for rank in range(self.ranks)]
        processes: list[subprocess.Popen[bytes]] = []
        with reserved_port() as reservation:
            try:
                for rank in range(self.ranks):
                    job_path = folder / f"job{rank}"
                    job = watch.Job(program, resumes, steps, traces[rank].path, os.getpid())
                    job_path.write_bytes(pickle.dumps(job))
                    environment = self._environment() | launcher_environment(rank, self.ranks, reservation)
                    processes.append(start_rank(job_path, environment, outputs[rank]))
                is_in_time = self._follow(processes, traces)
            finally:
                _end(processes)

        for rank, each in enumerate(traces):
            if each.exit_status:
                return Run(traces, f"failed: rank {rank} exited with {each.exit_status}", _tail(outputs[rank]))
        if not is_in_time:
            return Run(traces, f"was not done after {self.timeout:g} s", _tail(outputs[0]))
        return Run(traces, output=_tail(outputs[0]))

    def _environment(self) -> dict[str, str]:
        environment = {name: value for name, value in os.environ.items() if name not in LAUNCHER_VARIABLES}
        environment["PYTHONUNBUFFERED"] = "1"  # A kill would lose the last lines.
        if self.ranks > 1:
            environment["ACCELERATE_USE_CPU"] = "true"
            environment["CUDA_VISIBLE_DEVICES"] = ""
            environment.setdefault("OMP_NUM_THREADS", "1")
        return environment

    def _follow(self, processes: "list[subprocess.Popen[bytes]]", traces: list[Trace]) -> bool:
        """Read the traces until there is no more to wait for. Returns False if the time runs out first."""
        deadline = time.monotonic() + self.timeout
        while time.monotonic() < deadline:
            for process, each in zip(processes, traces, strict=True):
                each.exit_status = process.poll()  # first, so that the trace of a rank that has ended is read whole
                each.read_on()
            if _is_done(traces):
                return True
            time.sleep(_POLL_SECONDS)
        return False


def start_rank(job_path: Path, environment: dict[str, str], output: Path) -> "subprocess.Popen[bytes]":
    code = f"import {watch.__name__} as watch; watch.main({str(job_path)!r})"
    with output.open("wb") as file:
        return subprocess.Popen(
            [sys.executable, "-c", code],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its loader workers can be killed with it
        )


def _is_done(traces: list[Trace]) -> bool:
    if any(each.exit_status for each in traces):
        return True
    held_after = [len(each.steps) for each in traces if each.held is not None]
    if not held_after:
        return all(each.is_over for each in traces)
    # Where only the main process saves, the others are never held. They only have to get as far as it did.
    return all(each.is_over or len(each.steps) >= min(held_after) for each in traces)


def _end(processes: "list[subprocess.Popen[bytes]]") -> None:
    # Trackers and launchers start helpers in groups of their own, which can only be found while their parent lives.
    helpers = []
    for process in processes:
        if process.poll() is None:
            with suppress(psutil.Error):
                helpers += psutil.Process(process.pid).children(recursive=True)
    for process in processes:
        kill_group(process.pid)
        process.kill()
    for helper in helpers:
        with suppress(psutil.Error):
            helper.kill()
    for process in processes:
        process.wait()


def _tail(output: Path) -> str:
    # A progress bar rewrites its line many times, and only its last state is of use.
    lines = output.read_bytes().decode(errors="replace").split("\n")
    shown = [line.rstrip().rpartition("\r")[2] for line in lines if line.strip()]
    return "\n".join(shown[-_LINES_OF_OUTPUT:])
