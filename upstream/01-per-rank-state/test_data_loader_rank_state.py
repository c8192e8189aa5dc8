import os
import signal
import tempfile
from pathlib import Path
from unittest import TestCase

from accelerate import Accelerator, DataLoaderConfiguration, debug_launcher
from accelerate.test_utils.testing import AccelerateTestCase, require_cpu, require_torchdata_stateful_dataloader
from torch.utils.data import DataLoader, Dataset


class Tickets(Dataset):
    """Counts its reads from a start that differs by process, as a per-process random generator would."""

    def __init__(self, start):
        self.ticket = start

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.ticket += 1
        return self.ticket

    def state_dict(self):
        return {"ticket": self.ticket}

    def load_state_dict(self, state_dict):
        self.ticket = state_dict["ticket"]


def start(per_process_state, dispatch_batches=False):
    signal.alarm(60)  # Ends a process that waits forever for its peer.
    config = DataLoaderConfiguration(use_stateful_dataloader=True, dispatch_batches=dispatch_batches)
    accelerator = Accelerator(dataloader_config=config)
    dataset = Tickets(100 * accelerator.process_index) if per_process_state else range(16)
    return accelerator, accelerator.prepare(DataLoader(dataset, batch_size=2))


def save_after_two_steps(accelerator, dataloader, folder):
    """Returns the batches that follow the checkpoint."""
    batches = iter(dataloader)
    next(batches), next(batches)
    with accelerator.main_process_first():  # Settles who writes last.
        accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    return [batch.tolist() for batch in batches]


def check_resume(folder, per_process_state, dispatch_batches):
    expected = save_after_two_steps(*start(per_process_state, dispatch_batches), folder)
    accelerator, dataloader = start(per_process_state, dispatch_batches)
    accelerator.load_state(folder)
    assert [batch.tolist() for batch in dataloader] == expected


def check_old_checkpoint(folder):
    accelerator, dataloader = start(per_process_state=False)
    expected = save_after_two_steps(accelerator, dataloader, folder)
    accelerator, dataloader = start(per_process_state=False)
    if accelerator.is_main_process:
        accelerator.load_state(folder)
    else:
        Path(folder, "dl_state_dict_rank1.bin").unlink(missing_ok=True)
        with TestCase().assertLogs("accelerate.checkpointing", "WARNING") as logs:
            accelerator.load_state(folder)
        assert "no state of dataloader 0 for process 1" in logs.output[0]
    assert [batch.tolist() for batch in dataloader] == expected


@require_cpu
@require_torchdata_stateful_dataloader
class RankStateTester(AccelerateTestCase):
    def test_each_process_resumes_its_own_dataset_state(self):
        with tempfile.TemporaryDirectory() as folder:
            debug_launcher(check_resume, args=(folder, True, False))
            assert {"dl_state_dict.bin", "dl_state_dict_rank1.bin"} <= set(os.listdir(folder))

    def test_idle_process_does_not_overwrite_the_dispatcher_position(self):
        with tempfile.TemporaryDirectory() as folder:
            debug_launcher(check_resume, args=(folder, False, True))

    def test_checkpoint_with_one_file_loads_with_a_warning(self):
        with tempfile.TemporaryDirectory() as folder:
            debug_launcher(check_old_checkpoint, args=(folder,))
