"""Which samples of a step are this rank's, and how the epoch's last step is padded.

This is the arithmetic of Accelerate's shard wrappers and of `DistributedSampler`, for one step at a time. Unlike them
it also says how much of a batch is padding, which `gather_for_metrics` needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

Dealt = tuple[Any, float | None]  # a rank's samples, and the fraction that is real if some are padding


def real_part(real: int, size: int) -> float | None:
    return None if real >= size else max(real, 0) / size


@dataclass(frozen=True)
class Share:
    """Rank `index` of `count` takes `size` neighbouring samples, as from Accelerate's shard wrappers."""

    size: int
    index: int = 0
    count: int = 1
    drop_last: bool = False
    pad: bool = False

    @property
    def total(self) -> int:
        return self.size * self.count

    def of(self, samples: Sequence[Any], head: Sequence[Any]) -> Dealt | None:
        """This rank's part of a global batch, padded from `head`, the epoch's first samples."""
        first = self.index * self.size
        if len(samples) >= self.size * self.count:
            return samples[first : first + self.size], None
        real = samples[first : first + self.size]
        if self.drop_last or not len(samples if self.pad else real):
            return None
        if not self.pad:
            return real, None
        padded = [*samples, *islice(cycle(head), self.total - len(samples))]
        return padded[first : first + self.size], real_part(len(real), self.size)

    def of_batches(self, group: list[Any], head: Sequence[Any], last: bool) -> Dealt | None:
        """The same for `count` ready-made batches. A `size` of 0 means that their sizes vary."""
        short = len(group) < self.count or (last and len(group[-1]) < self.size)
        if short and self.drop_last:
            return None
        if not (short and self.pad) or self.index < len(group) - 1:
            return (group[self.index], None) if self.index < len(group) else None
        beyond = self.index - len(group) + 1
        if not self.size:
            return (head[(beyond - 1) % len(head)], 0) if beyond else (group[-1], None)
        rest = Share(self.size, beyond, self.count - len(group) + 1, pad=True)
        return rest.of(group[-1], [sample for batch in head for sample in batch])


@dataclass(frozen=True)
class InterleavedShare(Share):
    """Every `count`th sample, as from a `DistributedSampler`. `pad` is the opposite of the sampler's `drop_last`."""

    def of(self, samples: Sequence[Any], head: Sequence[Any]) -> Dealt | None:
        if len(samples) == self.total:
            return samples[self.index :: self.count], None
        if self.pad:
            even = [*samples, *islice(cycle(head), -len(samples) % self.count)]
        else:
            even = list(samples[: len(samples) - len(samples) % self.count])
        mine = even[self.index :: self.count]
        if not mine or (self.drop_last and len(mine) < self.size):
            return None
        return mine, real_part(len(samples[self.index :: self.count]), len(mine))
