"""One run through a dataset's stages, which can say where it is and begin there again.

Two kinds of stage hold samples between one item and the next, and neither is saved with its samples:

- A shuffle is saved as the spans of its samples. A resume reads them again and puts them through the stages before
  the shuffle. That gives the same samples only if those stages draw no random numbers, which is checked as they run.
- `batched` yields a batch only once it has taken the first sample of the next. That sample may have been augmented,
  so the state is taken just before it, together with the global generators, and a resume takes it again.
"""

import random
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any, Protocol

import torch

from ...checkpoint.remainder import unpack_ranges
from ...messages import warn_once
from ...state import rng
from .plan import PipelinePlan, arguments_of, given_generator, is_shuffle, name_of
from .shards import buffer_sizes, next_seed, own_shards
from .state import BEFORE_ALL_SHARDS, ShuffleState, SweepState, pack_generator, restore_generator, unpack_spans
from .tar import TarReader, read_again
from .user_code import UserCode

_END = object()
_NEVER_DRAW = ("check_empty", "_to_tuple", "_rename", "_rename_keys", "_extract_keys")
_CLOSELY_WATCHED = 4  # samples at the start of a sweep


def through(stages: list[Any], items: Iterator[Any], resumed: bool) -> Iterator[Any]:
    """Apply stages that treat one item at a time."""
    for stage in stages:
        # A resumed sweep has had samples, even if none is left now.
        if not (resumed and name_of(stage) == "check_empty"):
            items = stage(items)
    return items


def _global_generators() -> Any:
    """A value that changes with every draw. It is needed twice a sample, and copying memory beats `rng.capture`."""
    memory = rng.both_memories()
    if not memory or torch.cuda.is_initialized():
        return rng.capture()
    return b"".join(memory), rng.generator_bytes(torch.default_generator)


class Upstream(Protocol):
    """The tar reader or an earlier shuffle. The stages in between hold nothing back, so its latest sample is ours."""

    latest: bytes | None


class ShuffleBuffer:
    """Gives the order of WebDataset's shuffle, and knows where each sample in it came from.

    The library keeps its buffer inside a generator, where it can neither be read nor filled. The tests compare the two
    orders, and `plan.py` admits only versions of the library for which they were compared.
    """

    def __init__(self, upstream: Upstream, capacity: int, initial: int, generator: random.Random) -> None:
        self._upstream = upstream
        self._capacity = capacity
        self._initial = initial
        self._generator = generator
        self._samples: list[Any] = []
        self._spans: list[Any] = []  # packed, one for each sample; None for a sample that could not be read again
        self._draining = False
        self.latest: bytes | None = None

    @property
    def can_be_refilled(self) -> bool:
        return all(self._spans)

    def state(self) -> ShuffleState:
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


class Sweep:
    def __init__(self, plan: PipelinePlan, user_code: UserCode, saved: SweepState | None) -> None:
        self._plan = plan
        self._user_code = user_code
        self._saved = saved
        self.seeds = saved.shard_seeds if saved else [next_seed(stage) for stage in plan.shard_stages]
        self._share = saved.ranges if saved else None
        ranges = own_shards(plan, self.seeds) if self._share is None else unpack_ranges(self._share)
        self._tar = TarReader(plan, ranges, saved.tar if saved else BEFORE_ALL_SHARDS)
        self._given: list[Any] = []  # the packed span of each sample since `take_given`, or None if it has none
        self._shuffles: list[ShuffleBuffer] = []
        self._buffers_can_be_refilled = True
        self._before_held: SweepState | None = None
        #: Set while reading the items after which `state` will be called.
        self.state_is_due = False
        #: Whether `batched` has met the end of its samples, so that the latest item was the last.
        self.is_spent = False

    def state(self) -> SweepState | None:
        """The place after the latest item. None if there is no way back to it."""
        if self._plan.batcher is not None:
            return self._before_held
        return self._state_of_samples(rng_before_held=None)

    def _state_of_samples(self, rng_before_held: rng.RngState | None) -> SweepState | None:
        tar = self._tar.state()
        if tar is None or not self._buffers_can_be_refilled:
            return None
        if not all(shuffle.can_be_refilled for shuffle in self._shuffles):
            return None
        shuffles = tuple(shuffle.state() for shuffle in self._shuffles)
        return SweepState(self.seeds, tar, shuffles, rng_before_held, self._share)

    def take_given(self) -> bytes | None:
        """The packed spans of the samples in the items since the last call. None if they are not all known."""
        holds_one = self._plan.batcher is not None and not self.is_spent
        given = self._given
        self._given = []
        if holds_one:  # That sample belongs to the next batch.
            self._given.append(given.pop())
        if not all(given) or not self._buffers_can_be_refilled:
            return None
        return b"".join(given)

    def items(self) -> Iterator[Any]:
        samples = self._samples()
        if self._plan.batcher is None:
            return samples
        if self._saved is not None:
            assert self._saved.rng_before_held is not None
            with rng.Timeline(self._saved.rng_before_held).active():
                held = list(islice(samples, 1))
            samples = chain(held, samples)
        batches = self._plan.batcher(self._noting_held_samples(samples))
        return through(self._plan.batch_stages, batches, resumed=self._saved is not None)

    def _samples(self) -> Iterator[Any]:
        samples: Iterator[Any] = self._tar.samples()
        upstream: Upstream = self._tar
        earlier: list[Any] = []  # the stages so far, without the shuffles
        for stage in self._plan.sample_stages:
            if not is_shuffle(stage):
                samples = through([stage], samples, resumed=self._saved is not None)
                earlier.append(stage)
                continue
            if any(name_of(each) not in _NEVER_DRAW for each in earlier):
                samples = self._checking_for_draws(samples)
            shuffle = ShuffleBuffer(upstream, *buffer_sizes(stage), self._generator_for(stage))
            if self._saved is not None:
                self._refill(shuffle, self._saved.shuffles[len(self._shuffles)], earlier)
            self._shuffles.append(shuffle)
            samples = shuffle.shuffled(samples)
            upstream = shuffle
        return self._noting_spans(samples, upstream)

    def _noting_spans(self, samples: Iterator[Any], upstream: Upstream) -> Iterator[Any]:
        for sample in samples:
            self._given.append(upstream.latest)
            yield sample

    def _generator_for(self, shuffle: Any) -> random.Random:
        given = given_generator(shuffle)
        if given is not None and self._share is None:  # The virtual workers in one process could not all use it.
            return given
        if self._saved is not None:
            return random.Random()  # `_refill` sets its state.
        return random.Random(next_seed(shuffle))

    def _refill(self, shuffle: ShuffleBuffer, saved: ShuffleState, earlier: list[Any]) -> None:
        spans = unpack_spans(saved.spans)
        kept_samples = []
        kept_spans = []
        for span, raw in zip(spans, read_again(self._plan, spans), strict=True):
            for sample in through(earlier, iter([raw]), resumed=True):  # once, or never if a stage drops it
                kept_samples.append(sample)
                kept_spans.append(span.packed())
        if len(kept_spans) < len(spans):
            warn_once(
                "The stages before a WebDataset's shuffle now drop samples that were in its buffer at the checkpoint, "
                "so the rest of this epoch comes in another order. Make their filters depend on the sample alone.",
                any_rank=True,
            )
        shuffle.restore(saved, kept_samples, kept_spans)

    def _checking_for_draws(self, samples: Iterator[Any]) -> Iterator[Any]:
        for taken in count():
            before = _global_generators()
            sample = next(samples, _END)
            if sample is _END:
                return
            # State that goes round in a circle may be back at its start whenever a state is due.
            has_own_state = taken < _CLOSELY_WATCHED and self._user_code.has_changed()
            if has_own_state or _global_generators() != before:
                self._buffers_can_be_refilled = False
                break
            yield sample
        yield sample
        yield from samples

    def _noting_held_samples(self, samples: Iterator[Any]) -> Iterator[Any]:
        """Feed `batched`, and note the state before each sample that it will hold while it yields a batch."""
        size = arguments_of(self._plan.batcher)["batchsize"]
        taken = 0
        for sample in samples:
            yield sample
            taken += 1
            if taken >= size:
                taken = 0
                self._before_held = self._state_of_samples(rng.capture()) if self.state_is_due else None
        self.is_spent = True
