"""This rank's batches of indices in one epoch, and the quickest way to a place among them.

For torch's own samplers the order is worked out as an array, with the same random draws, so any place in it is one
slice away. A sampler with `state_dict` is asked for its state now and then, and is restored to the latest one. Any
other sampler is run up to the place, which loads no sample.

The `Dealer` takes this rank's share of that order. Accelerate's `BatchSamplerShard` does the same, but can only run
from the top. Doing its arithmetic here lets a pass start anywhere, under any world size. Property tests hold the two
equal.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from accelerate import data_loader
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from ...batches import fingerprint
from ...checkpoint.states import SamplerSnapshot
from ...sampler import FeistelSampler, Permutation
from ...state import rng
from ...state.declared import Declared, declares_state
from ...state.snapshot import Snapshot
from ..iterators import only_next
from ..replay import SnapshotSchedule
from ..share import Dealt, InterleavedShare, Share

_BLOCK = 1024  # the most indices turned into Python ints at a time; the first batch waits for fewer
_SNAPSHOT_EVERY = 16  # steps
_KEPT_SNAPSHOTS = 16  # The sampler runs ahead of the position by the workers' prefetch.


class Order:
    """Entries read from a sampler's iterator: indices, or with `batched` whole batches of them."""

    def __init__(self, entries: Iterator[Any], log: rng.RngLog, batched: bool = False) -> None:
        self.entries = only_next(entries)
        self.reader: Callable[[Order, int, int], list[Any]] | None = None  # takes a place and a count, and pulls
        self._log = log
        self._batched = batched
        self._ahead: deque[Any] = deque()
        self._read = 0
        self.samples = 0
        self.checksum = 0  # of the set of indices taken, to notice an order that another layout has changed

    def peek(self, count: int) -> list[Any]:
        if (missing := count - len(self._ahead)) > 0:
            entries = self._log.run(self._read, self._next, missing)
            self._read += len(entries)
            self._ahead.extend(entries)
        return list(islice(self._ahead, count))

    def first(self, count: int) -> Sequence[Any]:
        """Before anything is taken: the entries that pad the epoch's last step."""
        return self.peek(count)

    def snapshot_before(self, samples: int) -> SamplerSnapshot | None:
        return None

    def _next(self, count: int) -> list[Any]:
        return self.pull(count) if self.reader is None else self.reader(self, self._read, count)

    def pull(self, count: int) -> list[Any]:
        # Some batch samplers refill one list.
        return [entry[:] if type(entry) is list else entry for entry in islice(self.entries, count)]

    def take(self, count: int) -> list[Any]:
        entries = self.peek(count)
        for _ in entries:
            self._ahead.popleft()
        for indices in entries if self._batched else [entries]:
            self._count(indices)
        return entries

    def _count(self, indices: Any) -> None:
        self.samples += len(indices)
        if len(indices) and isinstance(indices[0], Integral):
            self.checksum += sum(map(hash, zip(indices)))

    def skip(self, samples: int) -> None:
        target = self.samples + samples
        while self.samples < target and self.peek(1):
            if not self._batched:
                # Stop wherever the earlier run drew, so that this one gets the same draw.
                to_draws = (place - self.samples for place in self._log.earlier if place > self.samples)
                self.take(min(target - self.samples, 64 * _BLOCK, *to_draws))
            elif len(self._ahead[0]) <= target - self.samples:
                self.take(1)
            else:  # Another batch size ended inside this batch.
                batch = self._ahead[0]
                cut = target - self.samples
                self._ahead[0] = batch[cut:]
                self._count(batch[:cut])


class StatefulOrder(Order):
    """The order of a sampler that has `state_dict`."""

    def __init__(self, entries: Iterator[Any], log: rng.RngLog, batched: bool, sampler: Any) -> None:
        super().__init__(entries, log, batched)
        self._sampler = Declared(sampler)
        self._snapshots: deque[SamplerSnapshot] = deque(maxlen=_KEPT_SNAPSHOTS)
        self._head: list[Any] | None = None
        self._schedule = SnapshotSchedule(_SNAPSHOT_EVERY)
        self._has_read = False

    def first(self, count: int) -> Sequence[Any]:
        if self._head is None:
            self._head = self.peek(count)
        return self._head

    def _next(self, count: int) -> list[Any]:
        # Before its first entry, a sampler's state may still be that of the epoch before.
        is_due = self._has_read and self._schedule.count_read() and not self._ahead
        self._has_read = True
        if is_due:
            self._schedule.note_snapshot()
        state = self._sampler.state() if is_due else None
        snapshot = None if state is None else Snapshot(state)
        entries = super()._next(count)
        if snapshot is not None and len(entries) == count:
            following = (count, fingerprint(entries))
            head = self._head or []
            self._snapshots.append(SamplerSnapshot(snapshot, self._read, self.samples, self.checksum, following, head))
        return entries

    def snapshot_before(self, samples: int) -> SamplerSnapshot | None:
        return next((snapshot for snapshot in reversed(self._snapshots) if snapshot.samples <= samples), None)

    def go_on_from(self, snapshot: SamplerSnapshot) -> bool:
        """The sampler has loaded the snapshot's state. Returns whether that has really brought it there."""
        self._read = snapshot.entries
        self.samples = snapshot.samples
        self.checksum = snapshot.checksum
        self._head = snapshot.head
        self._snapshots.append(snapshot)
        count, checksum = snapshot.following
        return fingerprint(self.peek(count)) == checksum


class _Head(Sequence[int]):
    """Worked out only if the epoch gets to its last step."""

    def __init__(self, indices: Any, count: int) -> None:
        self._indices = indices
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, place: Any) -> Any:
        return list(self)[place]

    def __iter__(self) -> Iterator[int]:
        return map(int, self._indices[0 : self._count])


class ArrayOrder(Order):
    """An order with random access. `at_end` does what the sampler does once it is exhausted."""

    def __init__(self, indices: Any, at_end: Callable[[], object] | None = None) -> None:
        self._indices = indices
        self._at_end = at_end
        self._block: list[int] = []
        self._block_start = self.samples = self.checksum = 0

    def peek(self, count: int) -> list[Any]:
        first = self.samples - self._block_start
        if first + count > len(self._block):
            size = max(count, min(2 * max(count, len(self._block)), _BLOCK))
            block = self._indices[self.samples : self.samples + size]
            self._block = list(block) if isinstance(block, range) else block.tolist()
            self._block_start = self.samples
            first = 0
        return self._block[first : first + count]

    def first(self, count: int) -> Sequence[Any]:
        return _Head(self._indices, min(count, len(self._indices)))

    def take(self, count: int) -> list[Any]:
        indices = self.peek(count)
        self.samples += len(indices)
        if len(indices) < count and self._at_end:
            self._at_end()
            self._at_end = None
        return indices

    def skip(self, samples: int) -> None:
        self.samples = min(self.samples + samples, len(self._indices))


def _shuffled(size: int, generator: torch.Generator) -> np.ndarray:
    # The permutation does not depend on the dtype, and the narrow one is faster.
    return torch.randperm(size, generator=generator, dtype=torch.int32 if size < 2**31 else torch.int64).numpy()


def _random_order(sampler: Any, seedable: bool) -> ArrayOrder:
    size = len(sampler.data_source)
    generator = sampler.generator
    if seedable:
        generator = sampler.generator = generator or torch.Generator()
        generator.manual_seed(sampler.epoch + sampler.initial_seed)
    elif generator is None:
        return ArrayOrder(_shuffled(size, torch.Generator().manual_seed(rng.draw_seed(None))))

    def at_end() -> None:
        _shuffled(size, generator)  # RandomSampler draws one more, which the next epoch's order depends on.
        if seedable:
            sampler.set_epoch(sampler.epoch + 1)

    return ArrayOrder(_shuffled(size, generator), at_end)


def iterates_like(sampler: Any, kind: type) -> bool:
    return getattr(type(sampler), "__iter__", None) is kind.__iter__  # type: ignore[attr-defined]


def order_of(sampler: Any, log: rng.RngLog) -> Order:
    """What `iter(sampler)` yields, with the same random draws."""
    if iterates_like(sampler, SequentialSampler):
        return ArrayOrder(range(len(sampler.data_source)))
    if iterates_like(sampler, FeistelSampler):
        return ArrayOrder(Permutation(sampler.size, sampler.seed, sampler.epoch))
    seedable = type(sampler) is getattr(data_loader, "SeedableRandomSampler", None)
    if seedable or iterates_like(sampler, RandomSampler):
        on_cpu = torch.get_default_device().type == "cpu"
        if on_cpu and not sampler.replacement and sampler.num_samples == len(sampler.data_source):
            return _random_order(sampler, seedable)
    return order_from(iter(sampler), sampler, log, batched=False)


def order_from(entries: Iterator[Any], sampler: Any, log: rng.RngLog, batched: bool) -> Order:
    if declares_state(sampler):
        return StatefulOrder(entries, log, batched, sampler)
    return Order(entries, log, batched)


def order_of_all_replicas(sampler: DistributedSampler) -> Order:
    size = len(sampler.dataset)  # type: ignore[arg-type]
    if not sampler.shuffle:
        return ArrayOrder(range(size))
    return ArrayOrder(_shuffled(size, torch.Generator().manual_seed(sampler.seed + sampler.epoch)))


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
        self, snapshot: SamplerSnapshot, log: rng.RngLog, opener: Callable[[Callable[[], Order]], Order]
    ) -> Order | None:
        """None if the sampler's own state does not lead back there. Many hold only the epoch."""
        sampler = self.innermost
        if not declares_state(sampler):
            return None

        def begin() -> Order:
            sampler.load_state_dict(snapshot.state.thaw())
            return StatefulOrder(iter(sampler), log, not self.flat, sampler)

        try:
            order: Any = opener(begin)
            return order if order.go_on_from(snapshot) else None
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

    def first_indices(self) -> list[Any]:
        return list(self.head) if self._flat else [index for batch in self.head for index in batch]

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
