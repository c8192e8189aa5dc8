"""The replaced methods of `Accelerator` that are too small for a home of their own."""

import functools
import inspect
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from .. import batches
from ..loaders import new_options
from ..loaders.base import Loader
from ..patches import Function
from ..preparing.prepare import is_foreign_loader
from ..process import process_count
from ..ranks.metrics import RealRows, gather_real

_GATHER_OPTIONS = ("self", "input_data", "tensor", "use_gather_object")  # `input_data` was once called `tensor`.


def patched_prepare_one(stock: Function) -> Function:
    """Stock's `prepare` passes over a loader that is no `DataLoader`."""
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def _prepare_one(self: Accelerator, obj: Any, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(self, obj, *args, **kwargs).arguments
        if given.get("first_pass") and is_foreign_loader(obj):
            new_options.warn_if_used(stock, given, known=("self", "obj", "first_pass", "device_placement"))
            return self.prepare_data_loader(obj, device_placement=given.get("device_placement"))
        return stock(self, obj, *args, **kwargs)

    return _prepare_one


def patched_gather_for_metrics(stock: Function) -> Function:
    """Stock guesses the padding from the length of the data. The patch's loaders know which rows are padding."""
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def gather_for_metrics(self: Accelerator, *args: Any, **kwargs: Any) -> Any:
        real_rows = _real_rows_of(self.gradient_state.active_dataloader)
        if real_rows is None or self.num_processes != process_count():
            return stock(self, *args, **kwargs)
        given = signature.bind(self, *args, **kwargs).arguments
        if given.keys() - _GATHER_OPTIONS:
            new_options.warn_if_used(stock, given, _GATHER_OPTIONS)
        data = given.get("input_data", given.get("tensor"))
        if given.get("use_gather_object") or not _is_all_tensors(data):
            return gather_object(_real_objects(data, real_rows))
        if self.num_processes == 1:
            return batches.map_leaves(functools.partial(_real_part, real_rows), data)
        return gather_real(data, real_rows, self.gather)

    return gather_for_metrics


def _real_rows_of(loader: Any) -> RealRows | None:
    """None if only stock can tell."""
    if loader is None:
        return RealRows()
    if isinstance(loader, Loader):
        return loader.patch_core.real_rows()
    return None


def _is_all_tensors(data: Any) -> bool:
    return all(isinstance(leaf, torch.Tensor) for _, leaf in batches.leaves(data))


def _real_objects(data: Any, real_rows: RealRows) -> Any:
    is_padded = real_rows != RealRows()
    has_rows = isinstance(data, (list, tuple, np.ndarray, torch.Tensor))
    if is_padded and has_rows:
        return data[: real_rows(len(data))]
    return data


def _real_part(real_rows: RealRows, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.ndim == 0:
        return tensor
    return tensor[: real_rows(len(tensor))]
