"""This rank's batches of indices, worked out from a loader's samplers.

Accelerate's `BatchSamplerShard` does the same, but can only run from the top. Doing its arithmetic here lets a pass
start anywhere, under any world size. Property tests hold the two equal.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ...checkpoint.states import SamplerAnchor
from ...state import rng
from ...state.declared import declares_state
from ..share import Dealt, InterleavedShare, Share
from .order import AnchoredOrder, Order, iterates_like, order_from, order_of, order_of_all_replicas


class OneByOne(BatchSampler):
    """Stands in for `batch_size=None`, so that Accelerate has batches to shard."""

    def __init__(self, sampler: Any) -> None:
        super().__init__(sampler, 1, drop_last=False)


class Samplers:
    """A map-style loader's samplers, with Accelerate's shard wrapper taken apart."""

    def __init__(self, loader: DataLoader) -> None:
        outer: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.shard = outer if type(outer) is BatchSamplerShard else None
        self.own = outer.batch_sampler if self.shard is not None else outer  # the user's batch sampler
        self.unbatched = loader.batch_sampler is None and not isinstance(outer, BatchSampler)
        if self.unbatched:
            self.own = OneByOne(self.own)
        self.flat = iterates_like(self.own, BatchSampler)  # whether it only cuts a sampler's indices into batches
        self.distributed = self.flat and self.shard is None and iterates_like(self.own.sampler, DistributedSampler)
        self.splits_batches = self.shard is not None and self.shard.split_batches

    @property
    def innermost(self) -> Any:
        """The one whose order the patch follows."""
        return self.own.sampler if self.flat else self.own

    def share(self) -> Share:
        size = getattr(self.own, "batch_size", None) or 0
        drop_last = getattr(self.own, "drop_last", False)
        if self.distributed:
            sampler = self.own.sampler
            return InterleavedShare(size, sampler.rank, sampler.num_replicas, drop_last, pad=not sampler.drop_last)
        if self.shard is None:
            return Share(size, drop_last=drop_last and self.flat)
        share = Share(size, self.shard.process_index, self.shard.num_processes, drop_last, self.shard.even_batches)
        return replace(share, size=size // share.count) if self.splits_batches else share

    def begin(self) -> Iterator[Any] | None:
        """Call `iter` if torch would have reached the user's code by now; wrappers put it off to the first batch."""
        if self.unbatched or self.flat or self.shard is not None:
            return None
        return iter(self.own)

    def order(self, begun: Iterator[Any] | None, log: rng.RngLog) -> Order:
        if self.distributed:
            return order_of_all_replicas(self.own.sampler)
        if self.flat:
            return order_of(self.own.sampler, log)
        return order_from(iter(self.own) if begun is None else begun, self.own, log, batched=True)

    def order_at(
        self, anchor: SamplerAnchor, log: rng.RngLog, opener: Callable[[Callable[[], Order]], Order]
    ) -> Order | None:
        """None if the sampler's own state does not lead back there. Many hold only the epoch."""
        sampler = self.innermost
        if not declares_state(sampler):
            return None

        def begin() -> Order:
            sampler.load_state_dict(anchor.state.thaw())
            return AnchoredOrder(iter(sampler), log, not self.flat, sampler)

        try:
            order: Any = opener(begin)
            return order if order.go_on_from(anchor) else None
        except Exception:  # Running it from the top still works.
            return None


class Dealer:
    """One epoch of `Samplers`."""

    def __init__(self, samplers: Samplers, order: Order) -> None:
        self.order = order
        self._share = samplers.share()
        self._flat = samplers.flat
        self._split = samplers.splits_batches
        if self._flat:
            self._per_step = self._share.total  # indices
        else:
            self._per_step = 1 if self._split else self._share.count  # batches
        self.head = order.first(self._per_step)

    def deal(self) -> Dealt | None:
        share = self._share
        entries = self.order.take(self._per_step)
        if self._flat:
            dealt = share.of(entries, self.head)
        elif not entries:
            return None
        elif self._split:
            dealt = share.of(entries[0], self.head[0])
        else:
            last = share.pad and len(entries[-1]) < share.size and not self.order.peek(1)
            dealt = share.of_batches(entries, self.head, last)
        # Go on to the end, which may advance a generator.
        return self.deal() if dealt is None and entries else dealt

    def jump(self, steps: int) -> None:
        if self._flat:
            self.order.skip(steps * self._per_step)
            return
        for _ in range(steps):
            if not self.order.take(self._per_step):
                break
