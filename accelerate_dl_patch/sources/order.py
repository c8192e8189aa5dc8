"""One epoch's order of indices, and the quickest way to a place in it."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from accelerate import data_loader
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from ..sampler import FeistelSampler, Permutation
from ..state import rng
from .base import only_next

_BLOCK = 1024  # the most indices turned into Python ints at a time; the first batch waits for fewer


class Order:
    """Entries read from a sampler's iterator: indices, or with `batched` whole batches of them."""

    def __init__(self, entries: Iterator[Any], tape: rng.Tape, batched: bool = False) -> None:
        self._entries, self._tape, self._batched = only_next(entries), tape, batched
        self._ahead: deque[Any] = deque()
        self._read = 0
        self.samples = 0
        self.checksum = 0  # of the set of indices taken, to notice an order that another layout has changed

    def peek(self, count: int) -> list[Any]:
        if (missing := count - len(self._ahead)) > 0:
            entries = self._tape.run(self._read, self._next, missing)
            self._read += len(entries)
            self._ahead.extend(entries)
        return list(islice(self._ahead, count))

    def first(self, count: int) -> Sequence[Any]:
        """Before anything is taken: the entries that pad the epoch's last step."""
        return self.peek(count)

    def _next(self, count: int) -> list[Any]:
        # Some batch samplers refill one list.
        return [entry[:] if type(entry) is list else entry for entry in islice(self._entries, count)]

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
        goal = self.samples + samples
        while self.samples < goal and self.peek(1):
            if not self._batched:
                # Stop wherever the earlier run drew, so that the tape can cue the same draw.
                cued = (place - self.samples for place in self._tape.cues if place > self.samples)
                self.take(min(goal - self.samples, 64 * _BLOCK, *cued))
            elif len(self._ahead[0]) <= goal - self.samples:
                self.take(1)
            else:  # Another batch size ended inside this batch.
                batch, cut = self._ahead[0], goal - self.samples
                self._ahead[0] = batch[cut:]
                self._count(batch[:cut])


class _Head(Sequence[int]):
    """Worked out only if the epoch gets to its last step."""

    def __init__(self, indices: Any, count: int) -> None:
        self._indices, self._count = indices, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, place: Any) -> Any:
        return list(self)[place]

    def __iter__(self) -> Iterator[int]:
        return map(int, self._indices[0 : self._count])


class ArrayOrder(Order):
    """An order with random access. `at_end` does what the sampler does once it is exhausted."""

    def __init__(self, indices: Any, at_end: Callable[[], object] | None = None) -> None:
        self._indices, self._at_end = indices, at_end
        self._block: list[int] = []
        self._block_start = self.samples = self.checksum = 0

    def peek(self, count: int) -> list[Any]:
        first = self.samples - self._block_start
        if first + count > len(self._block):
            size = max(count, min(2 * max(count, len(self._block)), _BLOCK))
            block = self._indices[self.samples : self.samples + size]
            self._block = list(block) if isinstance(block, range) else block.tolist()
            self._block_start, first = self.samples, 0
        return self._block[first : first + count]

    def first(self, count: int) -> Sequence[Any]:
        return _Head(self._indices, min(count, len(self._indices)))

    def take(self, count: int) -> list[Any]:
        indices = self.peek(count)
        self.samples += len(indices)
        if len(indices) < count and self._at_end:
            at_end, self._at_end = self._at_end, None
            at_end()
        return indices

    def skip(self, samples: int) -> None:
        self.samples = min(self.samples + samples, len(self._indices))


def _shuffled(size: int, generator: torch.Generator) -> np.ndarray:
    # The permutation does not depend on the dtype, and the narrow one is faster.
    return torch.randperm(size, generator=generator, dtype=torch.int32 if size < 2**31 else torch.int64).numpy()


def _random_order(sampler: Any, seedable: bool) -> ArrayOrder:
    size, generator = len(sampler.data_source), sampler.generator
    if seedable:
        generator = sampler.generator = (generator or torch.Generator()).manual_seed(
            sampler.epoch + sampler.initial_seed
        )
    elif generator is None:
        return ArrayOrder(_shuffled(size, torch.Generator().manual_seed(rng.draw_seed(None))))

    def at_end() -> None:
        _shuffled(size, generator)  # RandomSampler draws one more, which the next epoch's order depends on.
        if seedable:
            sampler.set_epoch(sampler.epoch + 1)

    return ArrayOrder(_shuffled(size, generator), at_end)


def iterates_like(sampler: Any, kind: type) -> bool:
    return getattr(type(sampler), "__iter__", None) is kind.__iter__  # type: ignore[attr-defined]


def order_of(sampler: Any, tape: rng.Tape) -> Order:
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
    return Order(iter(sampler), tape)


def order_of_all_replicas(sampler: DistributedSampler) -> Order:
    size = len(sampler.dataset)  # type: ignore[arg-type]
    if not sampler.shuffle:
        return ArrayOrder(range(size))
    return ArrayOrder(_shuffled(size, torch.Generator().manual_seed(sampler.seed + sampler.epoch)))
