"""Loaders over a stateful object of the script, and a run that saves after one epoch."""

import random

from torch.utils.data import DataLoader, IterableDataset

from tests.support.harness import make_accelerator, plain


def after_an_epoch(folder, make, resumed, between=lambda: None):
    accelerator = make_accelerator()
    loader = accelerator.prepare(make())
    if resumed:
        accelerator.load_state(folder)
    else:
        list(loader)
        between()
        accelerator.save_state(folder)
    return [plain(batch) for batch in loader]


WORKER = {"num_workers": 1, "persistent_workers": True}


def shuffled(seed):
    return random.Random(seed).sample(range(6), 6)


class Over(IterableDataset):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return iter(self.order)


PLACES = {
    "sampler": lambda order: DataLoader(range(6), 2, sampler=order),
    "stream": lambda order: DataLoader(Over(order), 2),
    "stream in a worker": lambda order: DataLoader(Over(order), 2, **WORKER),
}
