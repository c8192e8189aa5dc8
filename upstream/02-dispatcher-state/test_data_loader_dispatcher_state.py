import signal

from accelerate import Accelerator, DataLoaderConfiguration, debug_launcher
from accelerate.test_utils.testing import AccelerateTestCase, require_cpu, require_torchdata_stateful_dataloader
from parameterized import parameterized
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length
        self.position = 0

    def __iter__(self):
        while self.position < self.length:
            self.position += 1
            yield self.position - 1

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state_dict):
        self.position = state_dict["position"]


def check_resume_at_every_step(make_dataset, length, num_workers, split_batches):
    signal.alarm(60)  # Ends a process that waits forever for its peer.
    config = DataLoaderConfiguration(use_stateful_dataloader=True, dispatch_batches=True, split_batches=split_batches)
    accelerator = Accelerator(dataloader_config=config)

    def prepare():
        return accelerator.prepare(DataLoader(make_dataset(length), batch_size=2, num_workers=num_workers))

    dataloader = prepare()
    batches, states = zip(*[(batch.tolist(), dataloader.state_dict()) for batch in dataloader], strict=True)
    resumed = []
    for state in states[:-1]:
        dataloader = prepare()
        dataloader.load_state_dict(state)
        resumed.append([batch.tolist() for batch in dataloader])
    assert len(batches) >= 4
    assert resumed == [list(batches[step:]) for step in range(1, len(batches))]


@require_cpu
@require_torchdata_stateful_dataloader
class DispatcherStateTester(AccelerateTestCase):
    @parameterized.expand(
        [
            ("stream_with_state", Stream, 16, 0, False),
            ("workers", range, 16, 1, False),
            ("split_batches", range, 16, 0, True),
            ("short_last_step", Stream, 14, 0, False),
            ("counters_only", range, 16, 0, False),
        ]
    )
    def test_resumes_at_every_step(self, _, *args):
        debug_launcher(check_resume_at_every_step, args=args)
