"""torch's `IterDataPipe`: what its own iterator does for one, without making a process group for every epoch."""

from typing import Any

import torch
from torch.utils.data import IterDataPipe, get_worker_info, graph_settings
from torch.utils.data.graph import traverse_dps

from ..sources.stream.kind import OwnSplit, PipeSetup, StreamKind, StreamTraits


class DataPipeKind(StreamKind):
    def matches(self, dataset: Any) -> bool:
        return isinstance(dataset, IterDataPipe)

    def own_split(self, dataset: Any) -> OwnSplit | None:
        pipes = graph_settings.get_all_graph_pipes(traverse_dps(dataset))
        return OwnSplit("sharding_filter", None) if any(hasattr(pipe, "apply_sharding") for pipe in pipes) else None

    def traits(self, dataset: Any) -> StreamTraits:
        return StreamTraits(keeps_own_state=True, draws_seed=True)  # The seed decides each pass.

    def begin_pass(self, dataset: Any, setup: PipeSetup | None) -> bool:
        if setup is not None:
            graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(setup.seed))
            worker = get_worker_info()
            index, count = (worker.id, worker.num_workers) if worker else (0, 1)
            graph_settings.apply_sharding(dataset, count * setup.world, index * setup.world + setup.rank)
        return True
