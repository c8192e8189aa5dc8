"""This rank's batches of indices, worked out from a loader's samplers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ..state import rng
from .order import Order, iterates_like, order_of, order_of_all_replicas
from .share import Dealt, InterleavedShare, Share


class OneByOne(BatchSampler):
    """Stands in for `batch_size=None`, so that Accelerate has batches to shard."""

    def __init__(self, sampler: Any) -> None:
        super().__init__(sampler, 1, drop_last=False)


class Samplers:
    """A map-style loader's samplers, with Accelerate's shard wrapper taken apart."""

    def __init__(self, loader: DataLoader) -> None:
        outer: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.shard = outer if type(outer) is BatchSamplerShard else None
        self.own = outer.batch_sampler if self.shard is not None else outer
        self.unbatched = loader.batch_sampler is None and not isinstance(outer, BatchSampler)
        if self.unbatched:
            self.own = OneByOne(self.own)
        self.flat = iterates_like(self.own, BatchSampler)
        self.distributed = self.flat and self.shard is None and iterates_like(self.own.sampler, DistributedSampler)

    def share(self) -> Share:
        size, drop_last = getattr(self.own, "batch_size", None) or 0, getattr(self.own, "drop_last", False)
        if self.distributed:
            sampler = self.own.sampler
            return InterleavedShare(size, sampler.rank, sampler.num_replicas, drop_last, pad=not sampler.drop_last)
        if self.shard is None:
            return Share(size, drop_last=drop_last and self.flat)
        share = Share(size, self.shard.process_index, self.shard.num_processes, drop_last, self.shard.even_batches)
        return replace(share, size=size // share.count) if self.shard.split_batches else share

    def begin(self) -> Iterator[Any] | None:
        """Call `iter` if torch would have reached the user's code by now; wrappers put it off to the first batch."""
        if self.unbatched or self.flat or self.shard is not None:
            return None
        return iter(self.own)


class Dealer:
    """One epoch of `Samplers`."""

    def __init__(self, samplers: Samplers, begun: Iterator[Any] | None, tape: rng.Tape) -> None:
        self._share, self._flat = samplers.share(), samplers.flat
        self._split = samplers.shard is not None and samplers.shard.split_batches
        if samplers.distributed:
            self.order = order_of_all_replicas(samplers.own.sampler)
        elif samplers.flat:
            self.order = order_of(samplers.own.sampler, tape)
        else:
            self.order = Order(iter(samplers.own) if begun is None else begun, tape, batched=True)
        self._per_step = self._share.total if self._flat else 1 if self._split else self._share.count
        self._head = self.order.first(self._per_step)

    def deal(self) -> Dealt | None:
        share, entries = self._share, self.order.take(self._per_step)
        if self._flat:
            dealt = share.of(entries, self._head)
        elif not entries:
            return None
        elif self._split:
            dealt = share.of(entries[0], self._head[0])
        else:
            last = share.pad and len(entries[-1]) < share.size and not self.order.peek(1)
            dealt = share.of_batches(entries, self._head, last)
        # Go on to the end, which may advance a generator.
        return self.deal() if dealt is None and entries else dealt

    def jump(self, steps: int) -> None:
        if self._flat:
            self.order.skip(steps * self._per_step)
            return
        for _ in range(steps):
            if not self.order.take(self._per_step):
                break
