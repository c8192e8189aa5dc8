"""A loader on an XLA device, read without a thread. `xla.py` says why.

This is the one file that knows the private attributes of `MpDeviceLoader` and of Accelerate's subclass of it.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import data_loader
from torch_xla.distributed.parallel_loader import MpDeviceLoader, ParallelLoader

from ..loaders.base import starting_at
from ..loaders.shard import DataLoaderShard

StockWrapper: Any = getattr(data_loader, "MpDeviceLoaderWrapper", MpDeviceLoader)


class _OnDemand(ParallelLoader):
    """Reads and sends a batch only when XLA's iterator asks for it."""

    def __init__(self, loader: Any, batches: Iterator[Any], device: Any, options: dict[str, Any]) -> None:
        super().__init__((), [device], **options)  # With nothing to read, its threads end at once.
        self.close()
        self._counted = loader
        self._batches = batches

    def per_device_samples(self) -> int:
        return len(self._counted)

    def next_item(self, device: Any) -> Any:
        """None at the end."""
        for batch in self._batches:
            with torch.no_grad():
                return self.send_cpu_data_to_device([batch], device)[0]
        return None


class XlaLoader(DataLoaderShard, StockWrapper):
    """What `prepare` returns on XLA. It is a prepared loader to the patch, and an `MpDeviceLoader` to all others."""

    _device: Any
    _parallel_loader_kwargs: dict[str, Any]  # Trainer puts its `input_sharding` here.

    def __iter__(self) -> Iterator[Any]:
        return iterate(self)

    @property
    def _loader(self) -> DataLoaderShard:
        """The same loader, with its batches left on the CPU."""
        on_cpu: Any = object.__new__(DataLoaderShard)
        vars(on_cpu).update(vars(self), device=None)
        return on_cpu

    def _target_device(self) -> None:
        """`_OnDemand` moves the batches."""


def inside(wrapper: Any) -> Any:
    return wrapper._loader


def placed(prepared: Any, device: Any) -> Any:
    """An `XlaLoader` in place of stock's wrapper, or for a loader that has gone around stock and so has none."""
    if isinstance(prepared, XlaLoader):
        return prepared
    is_wrapped = isinstance(prepared, MpDeviceLoader)
    loader = inside(prepared) if is_wrapped else prepared
    if not isinstance(loader, DataLoaderShard):
        return prepared
    result: Any = object.__new__(XlaLoader)
    vars(result).update(vars(loader), _device=device, _parallel_loader_kwargs={})
    if is_wrapped:
        vars(result).update({name: value for name, value in vars(prepared).items() if name != "_loader"})
        # Stock's wrapper took over the synchronisation of generators, to keep it out of the thread.
        result.rng_types = vars(result).pop("_rng_types", loader.rng_types)
    result.device = result._device
    return result


def iterate(wrapper: Any) -> Iterator[Any]:
    loader = wrapper if isinstance(wrapper, XlaLoader) else inside(wrapper)
    batches = DataLoaderShard.__iter__(loader) if isinstance(loader, XlaLoader) else iter(loader)
    reader = _OnDemand(loader, batches, wrapper._device, wrapper._parallel_loader_kwargs)
    return reader.per_device_loader(wrapper._device)


def skipped(wrapper: Any, steps: int) -> Any:
    result = copy.copy(wrapper)
    result._loader = starting_at(inside(wrapper), steps)
    return result
