"""Giving all ranks the order of rank 0, where each takes its share of an order that it works out for itself.

Seeds that are fixed when the data is built are handed over once, here. Draws from the global generators are followed in
every pass, by `sources/common_rng.py`. A rank waits for rank 0 only if its own data shows that it has to.
"""

import math
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from accelerate import data_loader
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from ..loaders.shard import DataLoaderShard
from ..ranks import relay
from ..sources import epochs
from ..sources.contract import Relay
from ..sources.indexed.order import Samplers
from ..state import generators, rng
from .evidence import Evidence
from .library import LIBRARIES
from .probe import Reading, probe

T = TypeVar("T")

_SAMPLES = 64


def _of_rank_zero(subject: str, own: T) -> T:
    found = relay.for_prepare(subject)
    return own if found is None else found.share(0, own)


def share_shuffles(loader: DataLoader, is_split: bool) -> None:
    """For a library's shuffles without a seed. It has to come before a stream is split by file."""
    for library in LIBRARIES:
        library.share_shuffles(loader, is_split, _of_rank_zero)


def has_own_generator(loader: DataLoader) -> bool:
    owners = (loader.dataset, *epochs.samplers_of(loader))
    return any(getattr(owner, "__dict__", {}).get("generator") is not None for owner in owners)


def share_sampler_seed(prepared: DataLoaderShard, data_seed: int | None, had_generator: bool) -> None:
    """For the seeds that Accelerate takes from each rank's global generator, and does not synchronise."""
    seedable: Any = getattr(data_loader, "SeedableRandomSampler", None)
    for sampler in epochs.samplers_of(prepared.base_dataloader):
        if type(sampler) is seedable and data_seed is None:
            own = sampler.initial_seed
            sampler.initial_seed, is_drawn = _of_rank_zero("seed", (own, generators.is_drawn(own)))
            if is_drawn:
                generators.note_drawn(sampler.initial_seed)
    generator = prepared.synchronized_generator
    if generator is not None and not had_generator and "generator" not in (prepared.rng_types or ()):
        rng.set_generator(generator, _of_rank_zero("generator", rng.generator_bytes(generator)))


def relays_for(loader: DataLoader, is_split: bool) -> Callable[[], Relay | None] | None:
    """`Sharding.relays`, for a loader that Accelerate has rebuilt."""
    dataset = loader.dataset
    if not isinstance(dataset, IterableDataset):
        # Samplers that each take their part of a shuffle have that in common, but not their later reads.
        return _Relays(type(Samplers(loader).innermost).__name__, last_number=1 if is_split else math.inf)
    if isinstance(dataset, data_loader.IterableDatasetShard) and _shuffles_with_globals(loader, dataset.dataset):
        return _Relays(type(dataset.dataset).__name__, last_number=math.inf)
    return None


class _Relays:
    def __init__(self, subject: str, last_number: float) -> None:
        self._subject = subject
        self._last_number = last_number
        self._script_thread = threading.get_ident()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Relays, (self._subject, self._last_number)

    def __call__(self) -> Relay | None:
        if threading.get_ident() != self._script_thread:  # It would swap the generators under the model.
            return None
        return relay.for_pass(self._subject, self._last_number)


def _shuffles_with_globals(loader: DataLoader, stream: Any) -> bool:
    """A stream that only augments its samples has the same order on all ranks, and keeps each rank's own draws."""
    if isinstance(stream, IterDataPipe):  # All ranks seed it alike.
        return False
    evidence = Evidence(stream)
    if not evidence.draws or not evidence.can_probe:
        return False
    first, second = (probe(loader, Reading(stream, _SAMPLES, seed)) for seed in (1, 2))
    if first is None or second is None or first.samples == second.samples:
        return False
    if any(second.names.get(field) == values for field, values in first.names.items()):
        return False
    has_moved_samples = not set(first.samples).isdisjoint(second.samples) or first.shares_names_with(second)
    return has_moved_samples or evidence.shuffles
