import signal

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, debug_launcher
from accelerate.test_utils.testing import AccelerateTestCase, require_cpu
from parameterized import parameterized
from torch.utils.data import DataLoader, IterableDataset


class Rows(IterableDataset):
    """Yields a row of each given width, and fails at `None`."""

    def __init__(self, widths):
        self.widths = widths

    def __iter__(self):
        for width in self.widths:
            if width is None:
                raise OSError("shard 7 is unreadable", lambda: "cannot be pickled")
            yield torch.zeros(width)


def check_error_reaches_everyone(widths, split_batches, error_type, message):
    signal.alarm(60)  # Ends a process that waits forever for its peer.
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(split_batches=split_batches))
    dataloader = accelerator.prepare(DataLoader(Rows(widths), batch_size=2))
    with pytest.raises(error_type if accelerator.is_main_process else RuntimeError, match=message) as caught:
        list(dataloader)
    assert ("Process 0 failed" in str(caught.value)) != accelerator.is_main_process


@require_cpu
class DispatcherErrorTester(AccelerateTestCase):
    @parameterized.expand(
        [
            ("first_batch", 2, [None], False, OSError, "shard 7"),
            ("later_batch", 2, [1] * 9 + [None], False, OSError, "shard 7"),
            ("split_batches", 2, [1] * 9 + [None], True, OSError, "shard 7"),
            ("ragged_step", 2, [1, 1, 2, 2], False, RuntimeError, "different size"),
            ("ragged_last_step", 3, [1] * 8 + [2, 2], False, RuntimeError, "must match"),
        ]
    )
    def test_error_reaches_every_process(self, _, num_processes, *args):
        debug_launcher(check_error_reaches_everyone, args=args, num_processes=num_processes)
