import signal

from accelerate import Accelerator, DataLoaderConfiguration, debug_launcher
from accelerate.test_utils.testing import AccelerateTestCase, require_cpu
from parameterized import parameterized
from torch.utils.data import DataLoader


def check_skip(length, drop_last, split_batches, whole_epoch):
    signal.alarm(60)  # Ends a process that waits forever for its peer.
    config = DataLoaderConfiguration(dispatch_batches=True, split_batches=split_batches)
    accelerator = Accelerator(dataloader_config=config)
    dataloader = accelerator.prepare(DataLoader(range(length), batch_size=2, drop_last=drop_last))
    batches = [batch.tolist() for batch in dataloader]
    counts = [len(batches)] if whole_epoch else range(len(batches))
    skipped = [accelerator.skip_first_batches(dataloader, count) for count in counts]
    assert [[batch.tolist() for batch in rest] for rest in skipped] == [batches[count:] for count in counts]
    assert [len(rest) for rest in skipped] == [len(batches) - count for count in counts]
    assert not accelerator.gradient_state.in_dataloader


@require_cpu
class DispatcherSkipTester(AccelerateTestCase):
    @parameterized.expand(
        [
            ("even", 16, False, False, False),
            ("short_last_step", 14, False, False, False),
            ("drop_last", 14, True, False, False),
            ("split_batches", 16, False, True, False),
            ("whole_epoch", 14, False, False, True),
        ]
    )
    def test_skips_whole_steps(self, _, *args):
        debug_launcher(check_skip, args=args)
