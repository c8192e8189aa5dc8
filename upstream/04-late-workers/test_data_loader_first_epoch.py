import signal

from accelerate import Accelerator, DataLoaderConfiguration, debug_launcher
from accelerate.test_utils.testing import AccelerateTestCase, require_cpu, require_torchdata_stateful_dataloader
from accelerate.utils import gather_object, set_seed
from parameterized import parameterized
from torch.utils.data import DataLoader


def prepare(**options):
    signal.alarm(60)  # Ends a process that waits forever for its peer.
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(**options))
    set_seed(0, device_specific=True)
    return accelerator.prepare(DataLoader(range(32), batch_size=4, shuffle=True, num_workers=1))


def samples(dataloader):
    return [sample for batch in dataloader for sample in batch.tolist()]


def check_every_sample_once(save_first):
    dataloader = prepare(use_stateful_dataloader=True)
    if save_first:
        dataloader.state_dict()
    assert sorted(gather_object(samples(dataloader))) == list(range(32))


def check_seedable_order():
    options = {"use_seedable_sampler": True, "data_seed": 7}
    assert samples(prepare(use_stateful_dataloader=True, **options)) == samples(prepare(**options))


def check_first_state_loads():
    dataloader = prepare(use_stateful_dataloader=True)
    state = dataloader.state_dict()
    next(iter(dataloader))
    dataloader.load_state_dict(state)
    assert sorted(gather_object(samples(dataloader))) == list(range(32))


@require_cpu
@require_torchdata_stateful_dataloader
class FirstEpochTester(AccelerateTestCase):
    @parameterized.expand([False, True])
    def test_every_sample_once(self, save_first):
        debug_launcher(check_every_sample_once, args=(save_first,))

    def test_seedable_sampler_decides_the_order(self):
        debug_launcher(check_seedable_order)

    def test_state_from_before_the_first_batch_gives_a_whole_epoch(self):
        debug_launcher(check_first_state_loads)
