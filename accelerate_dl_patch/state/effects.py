"""What reading a batch changes besides the dataset's own state.

That is the generators of the dataset, the attributes and generators of the collator and, in a worker, the global
generators. It may be captured after every batch, so the search for them is not repeated each time.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch.utils.data import IterableDataset, Sampler

from . import rng
from .attributes import ChangedAttributes
from .changes import Attributes
from .generators import Generators, GeneratorStates, Seeds
from .rng import RngState
from .values import FOR_EACH_BATCH
from .walk import Owners, Slot, attributes_of, parts_of

T = TypeVar("T")

_LONGEST_PAUSE = 256


def is_time_to_look(batches: int) -> bool:
    """For searches that cost too much to make after every batch. What is built lazily is mostly built early."""
    return batches.bit_count() == 1 or batches % _LONGEST_PAUSE == 0


@dataclass(frozen=True)
class Effects:
    generators: GeneratorStates | None = None  # None if nothing was captured
    rng: RngState | None = None
    seeds: Seeds = field(default_factory=dict)
    collator: Attributes | None = None  # None if nothing in it has changed
    lost: tuple[str, ...] = ()  # what a dataset had built along with a generator, which is therefore not saved


def _filled(owners: Owners) -> set[Slot]:
    attributes = {path: attributes_of(owner) for path, owner in owners.items()}
    return {(path, name) for path in owners for name, value in attributes[path].items() if value is not None}


class SideEffects:
    """Of a collator, and of the generators near `root`. Made at `prepare`."""

    def __init__(self, collate: Any, root: Any) -> None:
        self.collate = collate
        self._root = root
        self._generators = Generators(parts_of(root))
        # A stream or a sampler that the collator points to is followed on its own.
        self._collator = ChangedAttributes(collate, limit=FOR_EACH_BATCH, skip_types=(IterableDataset, Sampler))
        self._given_up: Attributes | None = None  # if nothing of the collator could be saved since the latest search
        self._filled_at_first: set[Slot] | None = None
        self._half_built: list[Any] = []
        self._lost: tuple[str, ...] = ()

    @property
    def exist(self) -> bool:
        return bool(self._generators or self._collator.owners)

    def look_again(self) -> None:
        """For generators that were made lazily, and changes that a glance at the collator has missed."""
        owners = parts_of(self._root)
        self._generators.look_again(owners)
        self._find_half_built(owners)
        self._given_up = None
        self._collator.capture_values()

    def _find_half_built(self, owners: Owners) -> None:
        """A dataset that finds its lazy generator there already may never build what it builds along with that."""
        filled = _filled(owners)
        if self._filled_at_first is None:
            self._filled_at_first = filled
        generators = self._generators.found()
        of_collator = set(map(id, self._collator.owners.values()))
        built = {slot for slot in filled - self._filled_at_first if id(owners[slot[0]]) not in of_collator}
        lazy = built & generators.keys()
        beside = {slot for slot in built - lazy if any(slot[0] == path for path, _ in lazy)}
        self._half_built = [generators[slot] for slot in lazy if any(slot[0] == path for path, _ in beside)]
        self._lost = tuple(f"{type(owners[path]).__name__}.{name}" for path, name in sorted(beside))

    def begin_reading(self) -> None:
        self._collator.forget_the_script()
        self._collator.begin_reading()
        self._collator.end_reading()

    def read(self, function: Callable[..., T], *args: Any) -> T:
        """For any call that runs the collator."""
        return self._collator.read(function, *args)

    def capture(self, own_rng: bool) -> Effects:
        """`own_rng` says that the global generators serve this reader alone, as in a worker."""
        collator = self._given_up
        if collator is None and self._collator.have_changed:
            collator = self._collator.capture_values(thorough=False)
            self._given_up = collator if collator.left_out and not collator.slots else None
        generators = self._generators.capture(without=[*self._half_built, *self._collator.withheld])
        return Effects(generators, rng.capture() if own_rng else None, self._generators.seeds, collator, self._lost)

    def restore(self, saved: Effects, own_rng: bool, at_load: bool = False) -> None:
        """`at_load`, the script has yet to bring what it sets itself up to date."""
        if saved.generators is None:
            return
        collator = saved.collator or Attributes()
        if collator.slots or self._collator.have_changed:
            self._collator.restore(collator, for_its_epoch=not at_load)
            self._given_up = None
        self._generators.look_again(parts_of(self._root))
        self._generators.restore(saved.generators, leave=self._generators.reseeded(saved.seeds))
        if own_rng and saved.rng:
            rng.restore(saved.rng)
