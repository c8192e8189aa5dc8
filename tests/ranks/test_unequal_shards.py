"""Ranks with unequal shards that read alone, come late, or get nothing of the last batch."""

import time
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.harness import (
    make_accelerator,
    on_ranks,
    rank,
)
from tests.support.unequal_shards import train, unequal_shards

pytestmark = pytest.mark.matrix


@pytest.mark.parametrize(("batches", "barrier", "lag"), [(1, True, 0), (1, False, 0), (1, False, 0.3), (None, True, 0)])
def test_one_rank_may_read_alone_and_the_loop_that_follows_ends_together(batches, barrier, lag):
    def run():
        accelerator = make_accelerator()
        time.sleep(lag * rank())
        loader = accelerator.prepare(unequal_shards())
        alone = [batch.item() for batch in islice(loader, batches)] if rank() == 0 else None
        if barrier:
            accelerator.wait_for_everyone()
        return alone, train(accelerator, loader)

    assert on_ranks(2, run, timeout=40) == [(list(range(9))[:batches], list(range(12))), (None, list(range(12)))]


def test_a_rank_that_is_late_joins_the_others():
    def run():
        accelerator = make_accelerator()
        loader = accelerator.prepare(unequal_shards())
        accelerator.wait_for_everyone()
        time.sleep(1.3 * rank())
        return train(accelerator, loader)

    assert on_ranks(2, run, timeout=40) == [list(range(12))] * 2


def test_one_rank_may_keep_an_iterator_of_its_own_while_all_train():
    def run():
        accelerator = make_accelerator()
        loader, prompts = accelerator.prepare(DataLoader(range(8)), unequal_shards())
        batches, taken = iter(prompts), []
        seen = train(accelerator, loader, lambda: rank() == 0 and taken.append(next(batches).item()))
        return seen, taken

    assert on_ranks(2, run, timeout=40) == [(list(range(8)), [0, 1, 2, 3]), (list(range(8)), [])]


def test_len_leaves_out_a_last_batch_of_which_this_rank_gets_nothing():
    def run():
        loader = make_accelerator(split_batches=True, even_batches=False).prepare(DataLoader(torch.arange(9), 4))
        return len(loader), len([batch for batch in loader])  # noqa: C416

    assert on_ranks(2, run) == [(3, 3), (2, 2)]
