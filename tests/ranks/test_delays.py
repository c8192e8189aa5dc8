"""However late a rank is, and wherever, the run is the one without delays."""

import dataclasses
import random
import time
from collections import deque
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import accelerate_dl_patch
from accelerate_dl_patch import already_sharded, latest_checkpoint
from tests.support.data import Numbers, StatefulIteratorStream
from tests.support.harness import (
    count_no_collectives,
    loads_without_a_random_state,
    make_accelerator,
    on_own_node,
    on_ranks,
    prefetched,
    rank,
    thorough_except,
)

pytestmark = pytest.mark.matrix

PLACES = ("prepare", "find", "load", "first batch", "step", "save")
# A delay takes a quarter of a second, in which the ranks' clocks move on by four minutes.
DELAY, CLOCK_SPEED = 0.25, 1000
SHARDS = {
    "equal": (6, 6, 6),
    "unequal": (9, 3, 4),
    "one is empty": (7, 0, 5),
    "rank 0 is empty": (0, 8, 0),
    "one batch": (1, 5, 1),
    "one batch each": (1, 1, 1),
}


@dataclasses.dataclass(frozen=True)
class Job:
    data: str
    world: int
    collectives: str  # "blocking", "early" for those that return before they have run, or "uncounted"
    prefetches: bool  # in a thread; such a run does not save, because its position is ahead of the training
    own_disks: bool
    peeks: bool  # on rank 0 alone
    cut: int
    workers: int  # of a dispatched stream

    @classmethod
    def drawn(cls, seed):
        chance = random.Random(seed)
        data = [*SHARDS, "map-style", "dispatched"][seed % 8]
        collectives = ["blocking", "early", "uncounted"][seed % 3]
        may_peek = data in SHARDS and SHARDS[data][0] > 1
        prefetches = chance.random() < 0.3
        peeks = may_peek and not prefetches and chance.random() < 0.5
        world = chance.choice([2, 2, 3])
        own_disks = chance.random() < 0.5
        return cls(data, world, collectives, prefetches, own_disks, peeks, chance.randrange(1, 6), seed // 8 % 2)

    def loader(self):
        if self.data == "map-style":
            return DataLoader(Numbers(12), shuffle=True)
        if self.data == "dispatched":
            return DataLoader(StatefulIteratorStream(12), num_workers=self.workers)
        first, last = list(pairwise(torch.tensor([0, *SHARDS[self.data]]).cumsum(0).tolist()))[rank()]
        return already_sharded(DataLoader(StatefulIteratorStream(last, first)))

    @property
    def samples(self):
        return sum(SHARDS[self.data][: self.world]) if self.data in SHARDS else 12


def delays(seed):
    """Returns what to call at each place. Every place has a late rank in about half of the seeds."""
    chance = random.Random(seed)
    late = {place: (chance.randrange(4), chance.randrange(4) if place == "step" else 0) for place in PLACES}
    visits = dict.fromkeys(PLACES, 0)

    def reach(place):
        if seed is not None and late[place] == (rank(), visits[place]):
            time.sleep(DELAY)
        visits[place] += 1

    return reach


def train(job, root, delay_seed):
    """Two epochs, from the checkpoint if there is one. Returns each step's sample, its real rows and the end flag."""
    real_clock = time.monotonic
    time.monotonic = lambda: real_clock() * CLOCK_SPEED
    accelerate_dl_patch.apply(timeout=30 * CLOCK_SPEED)
    if job.collectives == "uncounted":
        count_no_collectives()
    folder = on_own_node(root) if job.own_disks else root
    reach = delays(delay_seed)
    accelerator = make_accelerator(stateful=True)
    torch.manual_seed(0)
    reach("prepare")
    loader = accelerator.prepare(job.loader())
    reach("find")
    if checkpoint := latest_checkpoint(folder):
        reach("load")
        accelerator.load_state(checkpoint)
    if job.peeks and rank() == 0:
        next(iter(loader), None)

    def steps():
        for batch in loader:
            yield batch.item(), loader.patch_core.progress.latest.valid_fraction != 0, loader.end_of_dataloader

    log, pending = [], deque()
    for _ in range(loader.iteration, 2):
        reach("first batch")
        for step in prefetched(steps()) if job.prefetches else steps():
            reach("step")
            log.append(step)
            if job.collectives == "uncounted":
                accelerator.reduce(torch.ones(1))
            else:
                pending.append(dist.all_reduce(torch.ones(1), async_op=True))
                while len(pending) > (3 if job.collectives == "early" else 0):
                    pending.popleft().wait()
            if len(log) == job.cut and not checkpoint and not job.prefetches:
                reach("save")
                accelerator.save_state(folder / f"step-{job.cut}")
    accelerator.wait_for_everyone()
    return log


@pytest.mark.parametrize("seed", thorough_except(list(range(96)), *range(16)))
@loads_without_a_random_state
def test_delays_change_nothing(seed, tmp_path):
    job = Job.drawn(seed)
    wanted = on_ranks(job.world, train, job, tmp_path / "on time", None)
    assert len({len(log) for log in wanted}) == 1, job
    assert len({tuple(is_last for _, _, is_last in log) for log in wanted}) == 1, job
    real = sorted(sample for log in wanted for sample, is_real, _ in log if is_real)
    assert real == sorted([*range(job.samples)] * 2), job

    assert on_ranks(job.world, train, job, tmp_path / "late", seed) == wanted, job
    if not job.prefetches and job.cut <= len(wanted[0]):
        resumed = on_ranks(job.world, train, job, tmp_path / "late", seed + 1000)
        assert resumed == [log[job.cut :] for log in wanted], job


@pytest.mark.parametrize("seed", thorough_except(list(range(60)), *range(8)))
def test_delays_change_nothing_where_collectives_are_rare(seed):
    """Two passes without any, which end as on stock, and then one that has a barrier after every third step."""
    chance = random.Random(seed)
    sizes = [chance.randrange(4, 9), chance.randrange(7), chance.randrange(7)]
    edges = [sum(sizes[:end]) for end in range(4)]

    def run(delay_seed):
        reach = delays(delay_seed)
        accelerator = make_accelerator()
        loader = accelerator.prepare(already_sharded(DataLoader(StatefulIteratorStream(*edges[rank() :][1::-1]))))
        passes = [[], [], []]
        for seen in passes:
            reach("first batch")
            for batch in loader:
                reach("step")
                seen.append((batch.item(), loader.patch_core.progress.latest.valid_fraction != 0))
                if seen is passes[-1] and len(seen) % 3 == 0:
                    accelerator.wait_for_everyone()
        return passes

    wanted = on_ranks(3, run, None, timeout=30)
    for (first, second, _), (start, stop) in zip(wanted, pairwise(edges), strict=True):
        assert first == second == [(sample, True) for sample in range(start, stop)], sizes
    assert len({len(passes[-1]) for passes in wanted}) == 1, sizes
    assert sorted(sample for passes in wanted for sample, is_real in passes[-1] if is_real) == list(range(edges[-1]))
    assert on_ranks(3, run, seed, timeout=30) == wanted, sizes
