"""Seconds per batch on one rank."""

from functools import partial

import datasets
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.harness import alone

from .timing import interleave, per_batch, prepared_per_batch


def _compare(make, rounds):
    contenders = {
        "bare": lambda: per_batch(make(DataLoader)),
        "torchdata": lambda: per_batch(make(StatefulDataLoader)),
        "stock": partial(prepared_per_batch, partial(make, DataLoader), patched=False),
        "stock, stateful": partial(prepared_per_batch, partial(make, DataLoader), patched=False, stateful=True),
        "patched, stateful": partial(prepared_per_batch, partial(make, DataLoader), patched=True, stateful=True),
    }
    return interleave(contenders, rounds)


def _indexed(kind):
    return kind(range(400_000), 32, shuffle=True)


def _stream(kind):
    rows = datasets.Dataset.from_dict({"id": range(8000)}).to_iterable_dataset(8)
    return kind(rows.map(lambda row: {"twice": 2 * row["id"]}).shuffle(seed=0, buffer_size=1000), 8)


def run():
    return {
        "per batch, indexed": alone(_compare, _indexed, 11, patched=False, timeout=900),
        "per batch, datasets stream": alone(_compare, _stream, 11, patched=False, timeout=900),
    }
