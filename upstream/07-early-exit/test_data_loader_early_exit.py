import pytest
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, SkipDataLoader
from accelerate.test_utils.testing import AccelerateTestCase
from parameterized import parameterized
from torch.utils.data import DataLoader

LOADERS = [(DataLoaderShard,), (DataLoaderDispatcher,), (SkipDataLoader,)]


def failing_collate(samples):
    raise ValueError("bad sample")


class EarlyExitTester(AccelerateTestCase):
    @parameterized.expand(LOADERS)
    def test_break_in_evaluation_keeps_the_last_update(self, loader_class):
        accelerator = Accelerator(gradient_accumulation_steps=2)
        training = accelerator.prepare(DataLoader(range(5)))
        evaluation = loader_class(range(5))
        updates = []
        for _ in training:
            with accelerator.accumulate():
                updates.append(accelerator.sync_gradients)
            for _ in evaluation:
                break
        assert updates == [False, True, False, True, True]

    @parameterized.expand(LOADERS)
    def test_error_unregisters_the_dataloader(self, loader_class):
        accelerator = Accelerator()
        dataloader = loader_class(range(5), collate_fn=failing_collate)
        with pytest.raises(ValueError, match="bad sample"):
            list(dataloader)
        assert not accelerator.gradient_state.in_dataloader

    @parameterized.expand(LOADERS)
    def test_peek_keeps_the_running_loop_registered(self, loader_class):
        accelerator = Accelerator()
        dataloader = loader_class(range(5))
        for _ in dataloader:
            next(iter(dataloader))
            assert accelerator.gradient_state.active_dataloader is dataloader
        assert not accelerator.gradient_state.in_dataloader

    def test_iterator_can_be_closed_after_a_state_reset(self):
        accelerator = Accelerator()
        batches = iter(DataLoaderShard(range(5)))
        next(batches)
        accelerator.gradient_state._reset_state()
        batches.close()
        assert not accelerator.gradient_state.initialized
