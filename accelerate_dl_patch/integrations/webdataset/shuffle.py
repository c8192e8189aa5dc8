"""A shuffle buffer that gives the order of WebDataset's, and knows where each sample in it came from.

The library keeps its buffer inside a generator, where it can neither be read nor filled. The tests compare the two
orders, and `plan.py` admits only versions of the library for which they were compared.
"""

import random
from collections.abc import Iterator
from typing import Any, Protocol

from .state import ShuffleState, pack_generator, restore_generator


class Upstream(Protocol):
    """The tar reader or an earlier shuffle. The stages in between hold nothing back, so its latest sample is ours."""

    latest: bytes | None


class ShuffleBuffer:
    def __init__(self, upstream: Upstream, capacity: int, initial: int, generator: random.Random) -> None:
        self._upstream = upstream
        self._capacity = capacity
        self._initial = initial
        self._generator = generator
        self._samples: list[Any] = []
        self._spans: list[Any] = []  # packed, one for each sample; None for a sample that could not be read again
        self._draining = False
        self.latest: bytes | None = None

    def state(self) -> ShuffleState | None:
        if not all(self._spans):
            return None
        return ShuffleState(b"".join(self._spans), pack_generator(self._generator), self._draining)

    def restore(self, saved: ShuffleState, samples: list[Any], spans: list[bytes]) -> None:
        self._samples = samples
        self._spans = spans
        self._draining = saved.draining
        restore_generator(self._generator, saved.generator)

    def shuffled(self, source: Iterator[Any]) -> Iterator[Any]:
        while not self._draining:
            self._take(source)
            # Two in for one out, which lets the buffer grow while it already yields.
            if not self._draining and len(self._samples) < self._capacity:
                self._take(source)
            if not self._draining and len(self._samples) >= self._initial:
                yield self._pick()
        while self._samples:
            yield self._pick()

    def _take(self, source: Iterator[Any]) -> None:
        try:
            self._samples.append(next(source))
        except StopIteration:
            self._draining = True
        else:
            self._spans.append(self._upstream.latest)

    def _pick(self) -> Any:
        slot = self._generator.randrange(len(self._samples))
        self.latest = _swap_out(self._spans, slot)
        return _swap_out(self._samples, slot)


def _swap_out(items: list[Any], slot: int) -> Any:
    """Remove an item, and let the last one take its place."""
    items[slot], items[-1] = items[-1], items[slot]
    return items.pop()
