"""Ranks that do not all come, and networks on which gloo does not work."""

import os
import time
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import accelerate_dl_patch
from accelerate_dl_patch import already_sharded

from .data import Stream
from .harness import Script, make_accelerator, on_ranks, outcome, rank
from .loaders import ALL

pytestmark = pytest.mark.matrix


def break_gloo():
    """The default group is up, as NCCL would be, but no further gloo group can be made."""
    os.environ["GLOO_SOCKET_IFNAME"] = "nosuchif0"


@pytest.mark.parametrize("name", ["augmented", "stateless"])
def test_a_resume_needs_only_the_default_group(name, tmp_path):
    script = Script(ALL[name], 2, options={"dispatch_batches": False}, epochs=1)

    def resume():
        make_accelerator()
        break_gloo()
        return script.run(tmp_path, (0, 2))

    whole = on_ranks(2, lambda: script.run(save=lambda saver, cut: cut == (0, 2) and saver.save_state(tmp_path)))
    assert on_ranks(2, resume) == [log[2:] for log in whole]


def test_a_node_without_gloo_is_an_error_on_every_rank_that_names_the_remedy():
    def run():
        loader = make_accelerator().prepare(DataLoader(Stream(8)))
        if rank() == 1:
            break_gloo()
        return outcome(list, loader)

    assert all("GLOO_SOCKET_IFNAME" in error and "rank 1" in error for error in on_ranks(2, run, timeout=30))


def test_a_restart_finds_nothing_of_the_attempt_before_in_the_store(tmp_path):
    def attempt(number, stuck):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        dist.init_process_group(
            "gloo", store=dist.PrefixStore(f"{number}", store), rank=int(os.environ["RANK"]), world_size=2
        )
        # torch's own keys are apart for each attempt here, and the patch's are not, as under torchrun.
        dist.distributed_c10d._get_default_store = lambda: store
        loader = make_accelerator().prepare(DataLoader(Stream(8)))
        accelerate_dl_patch.apply(timeout=0.3 if stuck else 30)
        return None if stuck and rank() == 1 else outcome(list, loader)

    assert "did not enter" in on_ranks(2, attempt, 0, True)[0]
    assert on_ranks(2, attempt, 1, False) == on_ranks(2, attempt, 2, False) == ["no error"] * 2


def unequal_shards():
    return already_sharded(DataLoader(Stream(*[(9, 0), (12, 9)][rank()])))


def train(accelerator, loader, each_step=lambda: None):
    seen = []
    for batch in loader:
        seen += accelerator.gather_for_metrics(batch).tolist()
        each_step()
    return sorted(seen)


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
        accelerate_dl_patch.apply(timeout=1.5)
        time.sleep(1.3 * rank())
        accelerate_dl_patch.apply(timeout=30 if rank() else 1.5)
        return train(accelerator, loader, lambda: accelerate_dl_patch.apply(timeout=30))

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
