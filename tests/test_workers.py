"""A worker that dies while it sends leaves half a reply, for whose rest torch's queue would wait for ever."""

import multiprocessing
import os
import signal
import threading
import time

import pytest
from torch.utils.data import DataLoader

from .harness import alone, make_accelerator, outcome

pytestmark = pytest.mark.matrix


@pytest.mark.parametrize("while_waiting", [False, True])
def test_a_death_in_the_middle_of_a_reply_is_raised(while_waiting):
    def run():
        more_than_a_pipe_holds = DataLoader(range(20), 1, num_workers=1, collate_fn=lambda _: bytes(1_000_000))
        batches = iter(make_accelerator().prepare(more_than_a_pipe_holds))
        next(batches)
        time.sleep(0.3)  # The worker fills the pipe.
        (worker,) = multiprocessing.active_children()
        os.kill(worker.pid, signal.SIGSTOP)
        killer = threading.Timer(0.3 * while_waiting, worker.kill)
        killer.start()
        if not while_waiting:
            killer.join()
            worker.join()
        return outcome(list, batches)

    assert alone(run, timeout=30).startswith("RuntimeError: DataLoader worker")
