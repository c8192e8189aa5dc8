"""SIGTERM to the real `torchrun` and `accelerate launch`, which pass it on to the ranks and their workers."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest

from tests.programs import preempted
from tests.support.harness import needs_accelerate, thorough_except
from tests.support.paths import ROOT

TORCHRUN = "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
ACCELERATE = "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}"
ALONE = "accelerate.commands.launch --cpu --num_processes 1"
RANKS = {TORCHRUN: 2, ACCELERATE: 2, ALONE: 1}

pytestmark = needs_accelerate("1.16")  # Earlier versions do not pass SIGTERM on to a single process.


@contextlib.contextmanager
def launched(launcher, folder, mode):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", *launcher.format(port=port).split(), preempted.__file__, str(folder), mode]
    process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)})
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.Error):
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()


def terminated(launcher, folder, mode):
    """Returns the seconds for which the launcher has waited."""
    with launched(launcher, folder, mode) as process:
        deadline = time.monotonic() + 120
        while len(list(folder.glob("ready *"))) < RANKS[launcher]:
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.05)
        job = psutil.Process(process.pid).children(recursive=True)
        assert len(job) >= 2 * RANKS[launcher]
        began = time.monotonic()
        process.terminate()
        process.wait(90)
        waited = time.monotonic() - began
    _, left = psutil.wait_procs(job, timeout=3)
    assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []
    return waited


@pytest.mark.parametrize("launcher", thorough_except(list(RANKS), TORCHRUN, ALONE), ids=["torchrun", "several", "one"])
def test_the_job_saves_and_then_resumes_without_losing_a_sample(launcher, tmp_path):
    terminated(launcher, tmp_path, "train")
    with launched(launcher, tmp_path, "resume") as process:
        assert process.wait(200) == 0
    before, after = (
        [json.loads(path.read_text()) for path in tmp_path.glob(f"{mode} *")] for mode in ("train", "resume")
    )
    assert len(before) == RANKS[launcher]
    assert len(set(map(len, before))) == 1
    assert all(after)
    assert sorted(each for seen in before + after for each in seen) == list(range(preempted.SIZE))


@pytest.mark.thorough
@pytest.mark.parametrize(("launcher", "seconds"), [(TORCHRUN, 30), (ACCELERATE, 30), (ALONE, 5)], ids=str)
def test_a_launcher_allows_at_least_the_time_that_the_docs_give(launcher, seconds, tmp_path):
    waited = terminated(launcher, tmp_path, "outstay")
    print(f"waited {waited:.1f} s")
    assert waited >= seconds
    assert not list(tmp_path.glob("outstay *"))
