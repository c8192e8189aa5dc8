"""Seconds per batch on one rank."""

import datasets
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support.harness import alone

from .timing import accelerator_for, epochs_side_by_side, summaries

ROUNDS = 21


def _compare(make, turn):
    def prepared(patched, stateful):
        with accelerator_for(patched, stateful) as accelerator:
            return accelerator.prepare(make(DataLoader))

    def contenders():
        return {
            "bare": make(DataLoader),
            "torchdata": make(StatefulDataLoader),
            "stock": prepared(patched=False, stateful=False),
            "stock, stateful": prepared(patched=False, stateful=True),
            "patched, stateful": prepared(patched=True, stateful=True),
        }

    return summaries([epochs_side_by_side(contenders(), turn) for _ in range(ROUNDS + 1)][1:])


def _indexed(kind):
    return kind(range(400_000), 32, shuffle=True)


def _stream(kind):
    rows = datasets.Dataset.from_dict({"id": range(8000)}).to_iterable_dataset(8)
    return kind(rows.map(lambda row: {"twice": 2 * row["id"]}).shuffle(seed=0, buffer_size=1000), 8)


def run():
    return {
        "per batch, indexed": alone(_compare, _indexed, 500, patched=False, timeout=900),
        "per batch, datasets stream": alone(_compare, _stream, 25, patched=False, timeout=900),
    }
