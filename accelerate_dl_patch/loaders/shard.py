"""The loader in which every rank reads for itself.

The loop is in `base.py`. This class adds stock's arguments and attributes, and its ways of counting batches.
"""

from contextlib import suppress
from typing import Any

import torch
from accelerate import data_loader
from accelerate.utils import synchronize_rng_states
from torch.utils.data import DataLoader

from ..sources.adapted.adapter import LoaderAdapter
from ..sources.contract import Sharding
from . import new_options
from .base import Loader, read_from
from .spread import EachReads, Spread

StockShard: Any = data_loader.DataLoaderShard


class DataLoaderShard(Loader, StockShard):
    """Replaces `accelerate.data_loader.DataLoaderShard`, and takes the same arguments."""

    _stock = StockShard

    def __init__(
        self,
        dataset: Any,
        device: Any = None,
        rng_types: list[Any] | None = None,
        synchronized_generator: torch.Generator | None = None,
        skip_batches: int = 0,
        use_stateful_dataloader: bool = False,
        _drop_last: bool = False,
        _non_blocking: bool = False,
        torch_device_mesh: Any = None,
        iteration: int = 0,
        **kwargs: Any,
    ) -> None:
        self.device = device
        self.rng_types = rng_types
        self.synchronized_generator = synchronized_generator
        self.torch_device_mesh = torch_device_mesh
        self._set_up(EachReads(), use_stateful_dataloader, skip_batches, _drop_last, _non_blocking, iteration)
        # `shard()` promises never to ask a stream for its length, so it has to say so this early.
        sharding = kwargs.pop("_sharding", Sharding())
        kwargs = new_options.for_dataloader(StockShard, kwargs)
        read_from(self, dataset if isinstance(dataset, LoaderAdapter) else DataLoader(dataset, **kwargs), sharding)

    def _target_device(self) -> Any:
        return self.device

    def _synchronize(self) -> None:
        if self.rng_types is not None:
            synchronize_rng_states(self.rng_types, self.synchronized_generator)

    def _epoch_samples(self) -> int | None:
        with suppress(TypeError, AttributeError, NotImplementedError):
            return self.patch_core.source.epoch_samples()
        return None

    def _expected_remainder(self) -> int:
        samples = None if self._drop_last else self._epoch_samples()
        with suppress(TypeError, AttributeError):
            return -1 if samples is None else samples % self.total_batch_size
        return -1

    def _whole_length(self) -> int:
        batches = len(self.base_dataloader)
        spread: Any = self.patch_core.spread
        if spread.talks and spread.lengths is not None and spread.lengths.own == batches:
            return spread.lengths.evened_out
        shard: Any = getattr(self.base_dataloader, "batch_sampler", None)
        if getattr(shard, "split_batches", False) and not (shard.even_batches or shard.drop_last):
            # Stock counts the last batch also on a rank whose part of it is empty.
            layout = self.patch_core.layout
            in_last = self._expected_remainder()
            if 0 < in_last <= layout.rank * (layout.batch_size or 0):
                return batches - 1
        return batches

    @property
    def total_batch_size(self) -> int:
        core = self.patch_core
        per_step = core.layout.samples_per_step if core.source.traits.knows_padding else None
        return per_step or super().total_batch_size


class StatefulDataLoaderShard(DataLoaderShard):
    """A `DataLoaderShard` that continues at its position after `load_state`.

    Its `state_dict()` describes exactly the batches handed out, however far it has read ahead.
    """

    def _set_up(self, spread: Spread, stateful: bool, *args: Any) -> None:
        super()._set_up(spread, True, *args)
