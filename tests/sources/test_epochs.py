"""Which objects hear `set_epoch`, and which epoch they hear."""

from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    SequentialSampler,
    Subset,
)

from tests.support.data import Numbers, Stream
from tests.support.harness import (
    alone,
    make_accelerator,
    needs_accelerate,
    on_ranks,
)


def test_a_sampler_decides_which_epoch_its_own_sampler_hears():
    class Offset:
        def __init__(self):
            self.sampler = DistributedSampler(range(12), num_replicas=1, rank=0)

        def set_epoch(self, epoch):
            self.sampler.set_epoch(epoch + 100)

        def __iter__(self):
            return iter(self.sampler)

        def __len__(self):
            return len(self.sampler)

    def run():
        loader = make_accelerator().prepare(DataLoader(range(12), 4, sampler=Offset()))
        return [[batch.tolist() for batch in loader] for _ in range(2)]

    assert alone(run) == alone(run, patched=False)


class ByEpoch(Stream):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(self.epoch, 99))


def test_the_scripts_own_set_epoch_on_a_wrapped_dataset_stands():
    def run():
        inner = ByEpoch(0)
        loader = make_accelerator().prepare(DataLoader(ChainDataset([inner])))
        return [(inner.set_epoch(epoch), next(iter(loader)).item())[1] for epoch in range(3)]

    assert alone(run) == [0, 1, 2]


class HearsEpochs:
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch


def epochs_heard(names_epochs):
    dataset = type("D", (Numbers, HearsEpochs), {})(8)
    sampler = type("S", (SequentialSampler, HearsEpochs), {})(dataset)
    batches = type("B", (BatchSampler, HearsEpochs), {})(sampler, 2, False)
    wrapped = Subset(ConcatDataset([dataset]), range(8))
    loader = make_accelerator().prepare(DataLoader(wrapped, batch_sampler=batches))
    for epoch in range(2):
        if names_epochs:
            loader.set_epoch(epoch)
        list(loader)
    return [getattr(each, "epoch", None) for each in (dataset, sampler, batches)]


def test_set_epoch_reaches_every_depth():
    assert on_ranks(2, epochs_heard, True) == [[1, 1, 1]] * 2


@needs_accelerate("1.16.0")
def test_an_epoch_that_is_only_counted_goes_as_deep_as_on_stock():
    """A script with a checkpoint of its own restarts the count, and skips through the order that it gets."""
    assert on_ranks(2, epochs_heard, False) == on_ranks(2, epochs_heard, False, patched=False)
