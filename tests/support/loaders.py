"""The loaders that resume and parity are tried on. Each takes DataLoader's keyword arguments."""

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler
from torch.utils.data.datapipes.iter import IterableWrapper

from accelerate_dl_patch import FeistelSampler
from tests.support import data
from tests.support.data import Numbers

SIZE = 23


def seeded():
    return torch.Generator().manual_seed(9)


def sampled(sampler):
    return lambda **kw: DataLoader(Numbers(SIZE), 3, sampler=sampler(), **kw)


INDEXED = {
    "sequential": lambda **kw: DataLoader(Numbers(SIZE), 3, **kw),
    "augmented": lambda **kw: DataLoader(data.Augmented(SIZE), 3, shuffle=True, **kw),
    "rarely augmented": lambda **kw: DataLoader(data.RarelyAugmented(SIZE), 3, **kw),
    "generator": lambda **kw: DataLoader(data.Augmented(SIZE), 3, shuffle=True, generator=seeded(), **kw),
    "drop last": lambda **kw: DataLoader(Numbers(SIZE), 3, shuffle=True, drop_last=True, **kw),
    "random collator": lambda **kw: DataLoader(Numbers(SIZE), 3, collate_fn=data.noisy_collate, **kw),
    "collator's generator": lambda **kw: DataLoader(Numbers(SIZE), 3, collate_fn=data.OwnGeneratorCollate(), **kw),
    "replacement": sampled(lambda: RandomSampler(range(SIZE), replacement=True, num_samples=20)),
    "weighted": sampled(lambda: WeightedRandomSampler(torch.arange(1.0, SIZE + 1), SIZE)),
    "subset": sampled(lambda: SubsetRandomSampler(range(2, 21), seeded())),
    "in place": sampled(lambda: data.InPlaceSampler(SIZE)),
    "lazy": sampled(lambda: data.LazySampler(SIZE)),
    "feistel": sampled(lambda: FeistelSampler(SIZE)),
    "buckets": lambda **kw: DataLoader(Numbers(SIZE), batch_sampler=data.Buckets(SIZE), **kw),
    "unbatched": lambda **kw: DataLoader(Numbers(7), None, shuffle=True, **kw),
    "batches as sampler": lambda **kw: DataLoader(
        Numbers(SIZE), None, sampler=BatchSampler(RandomSampler(range(SIZE)), 3, False), **kw
    ),
}
STREAMS = {
    "stateless": lambda **kw: DataLoader(data.Stream(SIZE), 3, **kw),
    "self-shuffling": lambda **kw: DataLoader(data.SelfShufflingStream(SIZE), 3, **kw),
    "stateful": lambda **kw: DataLoader(data.StatefulStream(SIZE), 3, collate_fn=data.noisy_collate, **kw),
    "stateful iterator": lambda **kw: DataLoader(data.StatefulIteratorStream(SIZE), 3, drop_last=True, **kw),
    "unbatched stream": lambda **kw: DataLoader(data.StatefulStream(7), None, **kw),
    "datapipe": lambda **kw: DataLoader(IterableWrapper(range(SIZE)).shuffle(buffer_size=8), 3, shuffle=True, **kw),
}
ALL = INDEXED | STREAMS
