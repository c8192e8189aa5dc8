"""What torch's iterator does for an `IterDataPipe`, without its process group per epoch."""

from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe, get_worker_info, graph_settings
from torch.utils.data.graph import traverse_dps


def is_datapipe(dataset: Any) -> bool:
    return isinstance(dataset, IterDataPipe)


def shards_itself(dataset: Any) -> bool:
    """Whether a `sharding_filter` gives each rank its own part."""
    pipes = graph_settings.get_all_graph_pipes(traverse_dps(dataset)) if is_datapipe(dataset) else []
    return any(hasattr(pipe, "apply_sharding") for pipe in pipes)


def rank_and_world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def configure(pipe: Any, seed: int, rank: int, world: int) -> None:
    graph_settings.apply_random_seed(pipe, torch.Generator().manual_seed(seed))
    worker = get_worker_info()
    index, count = (worker.id, worker.num_workers) if worker else (0, 1)
    graph_settings.apply_sharding(pipe, count * world, index * world + rank)
