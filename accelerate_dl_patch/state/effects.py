"""What reading a batch changes besides the dataset's own state.

That is the generators of the dataset and the collator, the collator's counters and, in a worker, the global
generators. It may be captured after every batch, so the search for generators is not repeated each time.
"""

from dataclasses import dataclass, field
from typing import Any

from . import rng
from .attributes import Attributes, ChangedAttributes
from .generators import Generators, GeneratorStates, Seeds
from .walk import Slot, parts_of

_LONGEST_PAUSE = 256


def is_time_to_look(batches: int) -> bool:
    """For searches that cost too much to make after every batch. What is built lazily is mostly built early."""
    return batches.bit_count() == 1 or batches % _LONGEST_PAUSE == 0


@dataclass(frozen=True)
class Effects:
    generators: GeneratorStates | None = None  # None if nothing was captured
    counters: dict[Slot, Any] = field(default_factory=dict)
    rng: tuple[Any, ...] | None = None
    seeds: Seeds = field(default_factory=dict)
    starts: dict[Slot, int] = field(default_factory=dict)


class SideEffects:
    """Of a collator, and of the generators near `root`. Made at `prepare`."""

    def __init__(self, collate: Any, root: Any) -> None:
        self.collate = collate
        self._root = root
        self._generators = Generators(parts_of(root))
        # A collator's lists and parts, such as its tokenizer, are settings.
        self._counters = ChangedAttributes(collate, numbers_only=True, depth=0)

    @property
    def exist(self) -> bool:
        return bool(self._generators) or self._counters.has_numbers

    def look_again(self) -> None:
        """For generators that were made lazily."""
        self._generators.look_again(parts_of(self._root))

    def begin_reading(self) -> None:
        self._counters.begin_reading()

    def capture(self, own_rng: bool) -> Effects:
        """`own_rng` says that the global generators serve this reader alone, as in a worker."""
        counters = self._counters.capture_values() if self._counters.has_numbers else Attributes()
        drawn = rng.capture() if own_rng else None
        return Effects(self._generators.capture(), counters.values, drawn, self._generators.seeds, counters.starts)

    def restore(self, saved: Effects, own_rng: bool) -> None:
        if saved.generators is None:
            return
        self._generators.restore(saved.generators, leave=self._generators.reseeded(saved.seeds))
        if saved.counters or self._counters.has_numbers:
            self._counters.restore(Attributes(saved.counters, starts=saved.starts))
        if own_rng and saved.rng:
            rng.restore(saved.rng)
