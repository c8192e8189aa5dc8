"""Which loaders can finish an epoch that began with other ranks, workers or batch sizes, and how they start on it.

The pieces that a rank is dealt go to its workers in turn. Each worker gets the state of a sweep that has read nothing
yet, and that has those pieces in place of its own shards. From there on, it is saved and resumed like any other.
"""

import random
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from ...checkpoint.remainder import Piece, Remainder
from ...state import rng
from .plan import Plan, is_shuffle, name_of
from .shards import shards_of_worker
from .state import (
    CarryOver,
    LoaderState,
    RepeatState,
    ShuffleState,
    SweepState,
    TarState,
    WorkerState,
    pack_generator,
    pack_pieces,
)

UNKNOWN = "the WebDataset has shards, stages or a loader with which it does not resume by offset"
_AT_THE_TOP = RepeatState(sweeps_done=0, items=0)


def obstacle_in(loader: Any, torch_loader: DataLoader, plan: Plan) -> str | None:
    """Why this loader's epoch is not simply every shard once."""
    from webdataset.utils import pytorch_worker_info

    stages = [name_of(stage) for stage in plan.shard_stages]
    _, world, _, _ = pytorch_worker_info()
    if "ResampledShards" in stages:
        return "the WebDataset draws its shards at random"
    if any(getattr(pipeline, "repetitions", 1) != 1 for pipeline in (loader, torch_loader.dataset)):
        return "the WebDataset's epoch is set by with_epoch or repeat"
    if len(plan.shard_indices) < len(plan.urls):
        return "the WebDataset lists a shard more than once"
    if world > 1 and "split_by_node" not in stages:
        return "the WebDataset is not split by split_by_node"
    return None


def state_for(remainder: Remainder, plan: Plan, workers: int, epochs: list[int], seed: str) -> LoaderState:
    """`epochs` is what the stages that count them have to hold. All seeds are fixed here, so that a resume has them."""
    seeds = random.Random(seed)
    carry_over = CarryOver(epochs, generators=[], rng=None)
    states = []
    for worker in range(workers):
        sweep = _sweep_over(list(remainder.pieces[worker::workers]), plan, seeds)
        states.append(WorkerState(plan.outline, carry_over, _AT_THE_TOP, sweep))
    seeding = rng.generator_bytes(torch.Generator().manual_seed(seeds.getrandbits(60)))
    return LoaderState(states, seeding, _AT_THE_TOP)


def refitted(saved: LoaderState, plan: Plan, epochs: list[int]) -> LoaderState:
    """The same place, with each worker's shards spelled out, so that a process with another number can read them."""
    states = []
    for worker, state in enumerate(saved.workers):
        sweep = state.sweep
        if sweep is not None and sweep.share is None:
            shards = shards_of_worker(plan, sweep.shard_seeds, worker, len(saved.workers))
            sweep = replace(sweep, share=pack_pieces(shards))
        carry_over = CarryOver(epochs, generators=[], rng=state.carry_over.rng)
        states.append(replace(state, carry_over=carry_over, sweep=sweep))
    return replace(saved, workers=states)


def _sweep_over(share: list[Piece], plan: Plan, seeds: random.Random) -> SweepState:
    generators = [random.Random(seeds.getrandbits(60)) for stage in plan.sample_stages if is_shuffle(stage)]
    return SweepState(
        shard_seeds=[],
        tar=TarState(shards_done=0, rest=None, ended=False),
        shuffles=[ShuffleState(b"", pack_generator(generator), draining=False) for generator in generators],
        rng_before_held=rng.seeded(seeds.getrandbits(60)) if plan.batcher is not None else None,
        share=pack_pieces(share),
    )
