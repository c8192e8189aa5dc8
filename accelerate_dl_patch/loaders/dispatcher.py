"""The loader in which rank 0 reads for all.

The loop is in `base.py` and the sending in `ranks/dispatch.py`. This class only has stock's arguments and attributes.
"""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import data_loader
from accelerate.state import PartialState
from accelerate.utils import slice_tensors
from torch.utils.data import DataLoader

from ..patches import Function
from ..sources.adapted.adapter import LoaderAdapter
from ..sources.contract import Sharding
from . import new_options
from .base import Loader, read_from
from .spread import RankZeroReads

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
        self.torch_device_mesh = torch_device_mesh
        names = getattr(torch_device_mesh, "mesh_dim_names", None) or ()
        for name in ("tp", "dp", "fsdp"):
            setattr(self, f"submesh_{name}", torch_device_mesh[name] if name in names and "tp" in names else None)
        replicas = replicas_in(torch_device_mesh)
        self._spread = RankZeroReads(self.state.num_processes, self.state.process_index, replicas, split_batches, None)
        self.slice_fn = slice_fn or slice_tensors
        self._set_up(self._spread, use_stateful_dataloader, skip_batches, _drop_last, _non_blocking, iteration)
        kwargs = new_options.for_dataloader(StockDispatcher, kwargs)
        read_from(self, dataset if isinstance(dataset, LoaderAdapter) else DataLoader(dataset, **kwargs), Sharding())

    @property
    def split_batches(self) -> bool:
        return self._spread.split_batches

    @split_batches.setter
    def split_batches(self, value: bool) -> None:
        self._spread.split_batches = value

    @property
    def slice_fn(self) -> Function:
        return self._spread.slice_fn or slice_tensors

    @slice_fn.setter
    def slice_fn(self, function: Callable[..., Any]) -> None:
        self._spread.slice_fn = None if function is slice_tensors else function

    def _target_device(self) -> Any:
        # Several ranks on the CPU have "cpu:0", to which torch would copy each batch once more.
        return torch.device("cpu") if self.state.device.type == "cpu" else self.state.device

    def _whole_length(self) -> int:
        steps, rest = divmod(len(self.base_dataloader), self._spread.per_step)
        return steps + 1 if rest and not self._drop_last else steps

    @property
    def total_batch_size(self) -> int:
        return self.patch_core.layout.samples_per_step or super().total_batch_size
