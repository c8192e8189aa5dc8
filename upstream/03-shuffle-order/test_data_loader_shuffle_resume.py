import signal
import tempfile

from accelerate import Accelerator, DataLoaderConfiguration, debug_launcher
from accelerate.test_utils.testing import AccelerateTestCase, require_cpu, require_torchdata_stateful_dataloader
from accelerate.utils import set_seed
from parameterized import parameterized
from torch.utils.data import DataLoader

EPOCHS = 3
STEPS = 3


def train(config, num_workers, load_from, first_step, save_to):
    """Runs from `first_step` to the end with a checkpoint after every step, and returns the batches."""
    set_seed(0)
    accelerator = Accelerator(dataloader_config=config)
    dataloader = accelerator.prepare(DataLoader(range(4 * STEPS), batch_size=2, shuffle=True, num_workers=num_workers))
    if load_from is not None:
        accelerator.load_state(f"{load_from}/{first_step}")
    first_epoch, skip = divmod(first_step, STEPS)
    batches = []
    for epoch in range(first_epoch, EPOCHS):
        active = dataloader
        if epoch == first_epoch and skip and not config.use_stateful_dataloader:
            active = accelerator.skip_first_batches(dataloader, skip)
        for batch in active:
            batches.append(batch.tolist())
            with accelerator.main_process_first():  # The processes share the file for a stateful dataloader.
                accelerator.save_state(f"{save_to}/{first_step + len(batches)}")
    accelerator.wait_for_everyone()
    return batches


def check_resume(folder, num_workers, steps, options):
    signal.alarm(120)  # Ends a process that waits forever for its peer.
    config = DataLoaderConfiguration(**options)
    expected = train(config, num_workers, None, 0, f"{folder}/0")
    # Each run resumes from the run before it, so checkpoints that a resumed run takes are covered too.
    resumed = [
        train(config, num_workers, f"{folder}/{previous}", step, f"{folder}/{step}")
        for previous, step in zip([0, *steps], steps, strict=False)
    ]
    assert expected[:STEPS] != expected[STEPS : 2 * STEPS]
    assert resumed == [expected[step:] for step in steps]


@require_cpu
class ShuffleResumeTester(AccelerateTestCase):
    def launch(self, num_workers, steps, **options):
        with tempfile.TemporaryDirectory() as folder:
            debug_launcher(check_resume, args=(folder, num_workers, steps, options))

    @parameterized.expand([False, True])
    def test_skip_first_batches(self, seedable):
        self.launch(0, range(1, EPOCHS * STEPS), use_seedable_sampler=seedable)

    @parameterized.expand([False, True])
    @require_torchdata_stateful_dataloader
    def test_stateful(self, seedable):
        self.launch(0, range(1, EPOCHS * STEPS), use_seedable_sampler=seedable, use_stateful_dataloader=True)

    @parameterized.expand([False, True])
    @require_torchdata_stateful_dataloader
    def test_stateful_with_workers(self, seedable):
        self.launch(1, [STEPS + 1, 2 * STEPS], use_seedable_sampler=seedable, use_stateful_dataloader=True)

    def test_dispatcher(self):
        self.launch(0, [STEPS, 2 * STEPS], use_seedable_sampler=True, dispatch_batches=True)
