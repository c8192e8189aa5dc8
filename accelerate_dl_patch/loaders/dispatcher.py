"""The loader in which rank 0 reads for all."""

from collections.abc import Callable
from typing import Any

from accelerate import data_loader
from accelerate.state import PartialState
from accelerate.utils import slice_tensors
from torch.utils.data import DataLoader

from ..errors import RankError
from ..ranks.channel import Channel, process_count
from ..ranks.dispatch import Receiver, Sender
from ..ranks.feed import Feed
from ..ranks.lookahead import Lookahead
from ..ranks.regroup import Regrouper
from ..sources.libraries import LoaderAdapter
from ..sources.workers import pinner
from .base import Loader
from .epoch import Plan

StockDispatcher: Any = data_loader.DataLoaderDispatcher


def replicas_in(mesh: Any) -> int:
    """How many neighbouring ranks work on one batch."""
    names = getattr(mesh, "mesh_dim_names", None) or ()
    return (mesh["tp"].size() if "tp" in names else 1) * (mesh["cp"].size() if "cp" in names else 1)


class DataLoaderDispatcher(Loader, StockDispatcher):
    """Replaces `accelerate.data_loader.DataLoaderDispatcher`, and takes the same arguments."""

    _stock = StockDispatcher

    def __init__(
        self,
        dataset: Any,
        split_batches: bool = False,
        skip_batches: int = 0,
        use_stateful_dataloader: bool = False,
        _drop_last: bool = False,
        _non_blocking: bool = False,
        slice_fn: Callable[..., Any] | None = None,
        torch_device_mesh: Any = None,
        iteration: int = 0,
        **kwargs: Any,
    ) -> None:
        self.state = PartialState()
        self.split_batches, self.slice_fn = split_batches, slice_fn or slice_tensors
        self.torch_device_mesh, self._replicas = torch_device_mesh, replicas_in(torch_device_mesh)
        names = getattr(torch_device_mesh, "mesh_dim_names", None) or ()
        for name in ("tp", "dp", "fsdp"):
            setattr(self, f"submesh_{name}", torch_device_mesh[name] if name in names and "tp" in names else None)
        base = dataset if isinstance(dataset, LoaderAdapter) else DataLoader(dataset, **kwargs)
        self._set_up(base, use_stateful_dataloader, skip_batches, _drop_last, _non_blocking, iteration)

    @property
    def _ranks(self) -> int:
        return self.state.num_processes // self._replicas

    def _target_device(self) -> Any:
        return self.state.device

    def _feed(self, lookahead: Lookahead, plan: Plan) -> Feed:
        if self.state.num_processes != process_count():
            raise RankError(
                "Dispatching batches needs torch.distributed, which this backend has not set up. "
                "Pass dispatch_batches=False, or split the stream with accelerate_dl_patch.shard()."
            )
        channel = Channel.meet("enter the loop over the data") if process_count() > 1 else None
        if channel is not None and channel.rank > 0:
            return Receiver(lookahead, channel, pinner(self.base_dataloader))
        regrouper = Regrouper(
            self._ranks, self.split_batches, None if self.slice_fn is slice_tensors else self.slice_fn
        )
        per_step = 1 if self.split_batches else self._ranks
        return Sender(lookahead, channel, self._replicas, per_step, self._drop_last, regrouper)

    def _spread(self) -> dict[str, Any]:
        rank = self.state.process_index
        return {"mode": "dispatched", "world": self._ranks, "rank": rank, "split_batches": self.split_batches}

    def _whole_length(self) -> int:
        batches, per_step = len(self.base_dataloader), 1 if self.split_batches else self._ranks
        return batches // per_step if self._drop_last else -(-batches // per_step)

    @property
    def total_batch_size(self) -> int:
        size = self._layout["batch_size"]
        if size is None:
            return super().total_batch_size
        return size if self.split_batches else size * self._ranks
