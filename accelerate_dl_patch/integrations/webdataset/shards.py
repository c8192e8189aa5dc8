"""The order of the shards in one sweep.

Ordering shards reads no data, so a resume does it again from the top, with the library's own stages. For that, every
seed has to be known, also the ones that the library would take from the clock. So seeds are chosen first, and kept.
"""

import copy
import secrets
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ...checkpoint.remainder import ShardRanges
from .plan import PipelinePlan, arguments_of, is_shuffle, name_of


def next_seed(stage: Any) -> Any:
    """The seed of a stage for a new sweep. A stage that counts its sweeps is moved on, as running it would."""
    name = name_of(stage)
    if name == "SimpleShardList":
        return stage.seed
    if name == "ResampledShards":
        stage.epoch += 1
        return stage.seed if stage.deterministic else _fresh_seed()
    if name == "detshuffle":
        stage.epoch += 1
        return stage.seed + stage.epoch
    if name == "_shuffle":
        seed = arguments_of(stage)["seed"]
        return _fresh_seed() if seed is None else seed
    return None


def _fresh_seed() -> int:
    return secrets.randbits(60)  # not from the global generators, whose draws are the script's


def buffer_sizes(shuffle: Any) -> tuple[int, int]:
    """How many items a shuffle holds at most, and how many before it yields the first."""
    settings = vars(shuffle) if name_of(shuffle) == "detshuffle" else arguments_of(shuffle)
    return settings["bufsize"], min(settings["initial"], settings["bufsize"])


def own_shards(plan: PipelinePlan, seeds: list[Any]) -> Iterator[ShardRanges]:
    """Those of the worker that calls this."""
    return _ordered(plan, plan.shard_stages, seeds)


def shards_of_worker(plan: PipelinePlan, seeds: list[Any], worker: int, workers: int) -> list[ShardRanges]:
    """For the training process, where the library's `split_by_worker` would keep all shards."""

    def split(shards: Iterator[Any]) -> Iterator[Any]:
        return islice(shards, worker, None, workers)

    stages = [split if name_of(stage) == "split_by_worker" else stage for stage in plan.shard_stages]
    return list(_ordered(plan, stages, seeds))


def _ordered(plan: PipelinePlan, stages: list[Any], seeds: list[Any]) -> Iterator[ShardRanges]:
    from webdataset import shuffle

    shards = iter(_seeded_list(stages[0], seeds[0]))
    for stage, seed in zip(stages[1:], seeds[1:], strict=True):
        if is_shuffle(stage):
            stage = shuffle(*buffer_sizes(stage), seed=seed)
        shards = stage(shards)
    return (ShardRanges(plan.shard_indices[shard["url"]]) for shard in shards)


def _seeded_list(shard_list: Any, seed: Any) -> Any:
    seeded = copy.copy(shard_list)
    seeded.seed = seed
    if name_of(shard_list) == "ResampledShards":
        seeded.deterministic = True
        seeded.epoch -= 1  # It counts this sweep when it is iterated, and `next_seed` has done so already.
    return seeded
