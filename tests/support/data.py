"""Datasets and samplers whose samples carry their ids."""

import itertools
import random
import sys

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Sampler, default_collate, get_worker_info

from tests.support.harness import FORK


class ReadCounter:
    """Counts over all ranks and workers that are forked after `reset`."""

    def __init__(self):
        self.reset()

    def reset(self):
        self._shared = FORK.Value("q", 0)

    def note(self, sample):
        with self._shared.get_lock():
            self._shared.value += 1
        return sample

    @property
    def count(self):
        return self._shared.get_obj().value


reads = ReadCounter()


def noise():
    return torch.rand(()).item() + random.random() + np.random.randn()


def noisy_collate(samples):
    return {"id": default_collate(samples), "mask": torch.tensor([noise() for _ in samples])}


class OwnGeneratorCollate:
    def __init__(self):
        self.random = np.random.default_rng(1)

    def __call__(self, samples):
        return default_collate(samples), torch.tensor(self.random.random(len(samples)))


class Numbers(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return reads.note(torch.as_tensor(index))


class Augmented(Numbers):
    def __getitem__(self, index):
        return {"id": reads.note(index), "noise": noise()}


class RarelyAugmented(Numbers):
    def __getitem__(self, index):
        return {"id": index, "noise": noise() if index == 13 else 0.0}


class Stream(IterableDataset):
    """No state. Workers take turns."""

    def __init__(self, stop, start=0):
        self.ids = range(start, stop)

    def mine(self):
        worker = get_worker_info()
        return self.ids[worker.id :: worker.num_workers] if worker else self.ids

    def __iter__(self):
        return map(reads.note, self.mine())


class SelfShufflingStream(Stream):
    """No state, and counts its own epochs."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        order = list(self.mine())
        random.Random(self.passes).shuffle(order)
        for sample in order:
            yield {"id": sample, "noise": noise()}


class StatefulStream(Stream):
    """Moves on to its next order when it runs out."""

    done = passes = 0

    def __iter__(self):
        ids = self.mine()[:: -1 if self.passes % 2 else 1]
        while self.done < len(ids):
            self.done += 1
            yield reads.note(ids[self.done - 1])
        self.done, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"done": self.done, "passes": self.passes}

    def load_state_dict(self, state):
        self.done, self.passes = state["done"], state["passes"]


class _Walker:
    def __init__(self, ids):
        self.ids, self.done = ids, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.done == len(self.ids):
            raise StopIteration
        self.done += 1
        return reads.note(self.ids[self.done - 1])

    def state_dict(self):
        return {"done": np.int64(self.done)}

    def load_state_dict(self, state):
        self.done = int(state["done"])


class StatefulIteratorStream(Stream):
    def __iter__(self):
        return _Walker(self.mine())


class InPlaceSampler(Sampler):
    """Each epoch's order builds on the one before."""

    def __init__(self, size):
        self.order, self.random = list(range(size)), random.Random(2)

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        self.random.shuffle(self.order)
        return iter(self.order)


class LazySampler(Sampler):
    """Draws from the model's generator all through the epoch."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        for start in range(0, self.size, 5):
            yield from (start + torch.randperm(min(5, self.size - start))).tolist()


class Buckets(Sampler):
    """Batches of varying sizes, shuffled as soon as `iter` is called."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        order = np.random.permutation(self.size).tolist()
        edges = [edge for edge in range(self.size) if edge % 5 in (0, 2)] + [self.size]
        return iter([order[start:stop] for start, stop in itertools.pairwise(edges)])


class SaysWhatIsImported(IterableDataset):
    def __iter__(self):
        yield "accelerate_dl_patch.integrations" in sys.modules
