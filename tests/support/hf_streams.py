"""Small `datasets` streams."""

import datasets
from torch.utils.data import IterableDataset


def table(size=40, shards=4, first=0):
    return datasets.Dataset.from_dict({"id": range(first, first + size)}).to_iterable_dataset(num_shards=shards)


def _rows(shards):
    for shard in shards:
        yield from ({"id": shard * 10 + row} for row in range(10))


def generated():
    return datasets.IterableDataset.from_generator(_rows, gen_kwargs={"shards": [0, 1, 2, 3]})


class Wrapper(IterableDataset):
    def __init__(self, inner):
        self.inner = inner
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict

    def __iter__(self):
        for row in self.inner:
            yield row.pop("id")
