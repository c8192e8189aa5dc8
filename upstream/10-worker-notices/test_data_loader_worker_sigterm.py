import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
from accelerate.data_loader import prepare_data_loader
from accelerate.state import PartialState
from torch.utils.data import DataLoader

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and sigwaitinfo")


@pytest.fixture
def batches():
    """An iterator with one worker, in a process that handles SIGTERM."""
    PartialState(cpu=True)
    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    iterator = iter(prepare_data_loader(DataLoader(range(20), num_workers=1, multiprocessing_context="fork")))
    next(iterator)
    yield iterator
    iterator.close()
    signal.signal(signal.SIGTERM, previous)


def test_worker_outlives_sigterm_from_a_scheduler(batches):
    (worker,) = multiprocessing.active_children()
    subprocess.run([sys.executable, "-c", f"import os; os.kill({worker.pid}, {int(signal.SIGTERM)})"], check=True)
    time.sleep(0.5)
    assert [batch.item() for batch in batches] == list(range(1, 20))


def test_training_process_can_still_terminate_its_worker(batches):
    (worker,) = multiprocessing.active_children()
    os.kill(worker.pid, signal.SIGTERM)
    worker.join(10)
    assert worker.exitcode == 0
