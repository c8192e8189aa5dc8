"""Workers outlive a notice for as long as their rank does, and never longer."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from torch.utils.data import DataLoader, Dataset

from tests.support.commands import command
from tests.support.harness import FORK, alone, apply_quickly, make_accelerator, messages, thorough_except

pytestmark = pytest.mark.matrix


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("start", thorough_except(["fork", "spawn", "forkserver"], "fork"))
def test_the_same_workers_go_on_after_a_notice(start, number):
    def run():
        loader = DataLoader(range(40), 2, num_workers=2, multiprocessing_context=start)
        seen = []
        with messages() as heard:
            for step, batch in enumerate(make_accelerator().prepare(loader)):
                seen += batch.tolist()
                if step == 3:
                    workers = [str(each.pid) for each in multiprocessing.active_children()]
                    subprocess.run(["sh", "-c", f"kill -{number:d} {' '.join(workers)}"], check=True)
                    time.sleep(0.2)
        return seen, heard

    assert alone(run) == (list(range(40)), [])


class Stuck(Dataset):
    def __init__(self):
        self.may_stick = FORK.Event()  # A stuck worker cannot hand over the batches that it has read before.

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index > 5:
            self.may_stick.wait()
            sum(range(10**12))  # It holds the interpreter's lock all the while.
        return index


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_script_without_a_handler_dies_of_the_notice_and_so_do_its_stuck_workers():
    def job(pipe):
        os.setsid()
        signal.signal(
            signal.SIGALRM, signal.SIG_DFL
        )  # pytest-timeout has set a handler, which a script would not have.
        apply_quickly()
        data = Stuck()
        for step, _ in enumerate(make_accelerator().prepare(DataLoader(data, num_workers=2))):
            if step == 2:
                data.may_stick.set()
                pipe.send([each.pid for each in multiprocessing.active_children()])

    def run():
        ours, theirs = FORK.Pipe()
        rank = FORK.Process(target=job, args=(theirs,))
        rank.start()
        workers = list(map(psutil.Process, ours.recv()))
        time.sleep(0.3)
        os.killpg(rank.pid, signal.SIGTERM)
        deadline = time.monotonic() + 20
        while (left := list(filter(is_running, workers))) and time.monotonic() < deadline:
            time.sleep(0.1)
        for each in left:
            each.kill()
        rank.join()
        return rank.exitcode, len(workers), len(left)

    assert alone(run, patched=False) == (-signal.SIGTERM, 2, 0)


EXITS_IN_MID_EPOCH = """
import accelerate, accelerate_dl_patch, time, torch
accelerate_dl_patch.apply()
stuck = lambda ids: time.sleep(600 * (ids[0] > 3)) or 1
loader = torch.utils.data.DataLoader(range(40), num_workers=2, collate_fn=stuck)
batches = iter(accelerate.Accelerator(cpu=True).prepare(loader))
next(batches)
"""


def test_a_script_that_exits_in_mid_epoch_ends_its_stuck_workers_quietly(tmp_path):
    result = command("-c", EXITS_IN_MID_EPOCH, cwd=tmp_path)
    assert result.returncode == 0
    assert "Traceback" not in result.stderr


def test_a_program_that_a_dataset_runs_can_still_be_terminated():
    def collate(_):
        program = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
        program.terminate()
        return program.wait(20)

    def run():
        return list(make_accelerator().prepare(DataLoader(range(1), num_workers=1, collate_fn=collate)))

    assert alone(run) == [-signal.SIGTERM]
