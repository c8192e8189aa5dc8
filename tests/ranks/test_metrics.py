"""`gather_for_metrics` on values that are not one row for each sample."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.data import Stream
from tests.support.harness import make_accelerator, on_ranks


@pytest.mark.parametrize("world", [1, 2])
def test_gather_for_metrics_keeps_several_rows_per_sample_and_trims_a_repeated_loss(world):
    def run():
        accelerator, rows, losses = make_accelerator(), [], []
        loaders = DataLoader(Stream(15), 4, collate_fn=lambda ids: torch.tensor(ids * 2)), DataLoader(range(15), 4)
        doubled, table = accelerator.prepare(*loaders)
        for batch in doubled:
            rows += accelerator.gather_for_metrics(batch).tolist()
        for _ in table:
            losses += accelerator.gather_for_metrics(torch.ones(()).repeat(4)).tolist()
        return sorted(rows), len(losses)

    assert on_ranks(world, run)[0] == (sorted([*range(15)] * 2), 15)
