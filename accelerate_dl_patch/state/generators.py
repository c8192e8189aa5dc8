"""The random generators that samplers, datasets and collators keep as attributes, or in a list or dict there.

They follow the checkpoint, as the global ones do on stock. The exception is a seed that the script has chosen anew:
whoever resumes with another seed wants other draws.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from . import seeds
from .generator_kinds import KINDS, is_generator, kind_of
from .walk import Owners, Slot, attributes_of, entries_of, set_attribute

GeneratorStates = dict[Slot, tuple[str, Any]]  # the name of each one's kind, and its state
Seeds = dict[Slot, int]

EMPTY = ("none", None)
EPOCH = "epoch"  # Where torch's and Accelerate's `set_epoch` put it. The loader keeps that attribute up to date.


class _Place(NamedTuple):
    """Where a generator is kept: in an attribute, or under a key in the collection there."""

    owner: Any
    name: str
    keys: tuple[Any, ...] = ()  # none, or one

    @property
    def generator(self) -> Any:
        """None if it is not there now."""
        value = attributes_of(self.owner).get(self.name)
        if self.keys:
            value = dict(entries_of(value)).get(*self.keys)
        return value if is_generator(value) else None


def _places(owners: Owners) -> dict[Slot, _Place]:
    places = {}
    for path, owner in owners.items():
        for name, value in attributes_of(owner).items():
            # An empty `generator` is filled in later by Accelerate, or by transformers' collators.
            if is_generator(value) or (value is None and name == "generator"):
                places[path, name] = _Place(owner, name)
            for key, entry in entries_of(value):
                if is_generator(entry):
                    places[path, f"{name}[{key}]"] = _Place(owner, name, (key,))
    return places


def _integers(owners: Owners) -> Seeds:
    return {
        (path, name): value
        for path, owner in owners.items()
        for name, value in attributes_of(owner).items()
        if type(value) is int and name != EPOCH
    }


class Generators:
    """Those of some objects. Made at `prepare`, which is when their seeds are noted."""

    def __init__(self, owners: Owners) -> None:
        self._owners = owners
        self._places = _places(owners)
        self._made: set[Slot] = set()  # by `restore`, for an owner that would have made them lazily
        told = {slot: kind_of(generator).seed(generator) for slot, generator in self.found().items()}
        self._told_seeds = {slot: seed for slot, seed in told.items() if seed is not None}
        self._integers = {slot: value for slot, value in _integers(owners).items() if not seeds.is_drawn(value)}
        self.look_again(owners)

    def __bool__(self) -> bool:
        return bool(self._places)

    def found(self) -> dict[Slot, Any]:
        return {slot: each for slot, place in self._places.items() if (each := place.generator) is not None}

    def look_again(self, owners: Owners) -> None:
        """Find those that were made since. `capture` does not search, so that it is cheap after every batch."""
        self._owners = owners
        self._places = _places(owners)
        # Where a generator does not tell its seed, or was made later, any integer that its owner began with may be it.
        unsure = {path for path, _ in self.found().keys() - self._told_seeds.keys()}
        self.seeds = self._told_seeds | {slot: value for slot, value in self._integers.items() if slot[0] in unsure}

    def capture(self, without: Collection[Any] = ()) -> GeneratorStates:
        states: GeneratorStates = {}
        for slot, place in self._places.items():
            generator = place.generator
            if generator is None:
                states[slot] = EMPTY
            elif not any(generator is other for other in without):
                kind = kind_of(generator)
                states[slot] = kind.name, kind.get(generator)
        return states

    def reseeded(self, saved: Mapping[Slot, int]) -> set[str]:
        """The paths of the owners that this run has given another seed."""
        own = self._integers | self._told_seeds
        return {slot[0] for slot, seed in saved.items() if own.get(slot, seed) != seed}

    def restore(self, states: GeneratorStates, leave: Collection[str]) -> None:
        """Set all but those whose owner's path is in `leave`."""
        for path, name in self._made:
            if states.get((path, name), EMPTY) == EMPTY and path in self._owners:  # They are from before it was made.
                set_attribute(self._owners[path], name, None)
        self._made = {slot for slot in self._made if states.get(slot, EMPTY) != EMPTY}
        self._places = _places(self._owners)
        found = self.found()
        for slot, (kind, state) in states.items():
            if slot[0] in leave or slot[0] not in self._owners or kind not in KINDS:
                continue
            if slot not in found:
                self._make(slot, kind, state)
            elif kind_of(found[slot]).name == kind:
                KINDS[kind].set(found[slot], state)
        self.look_again(self._owners)

    def _make(self, slot: Slot, kind: str, state: Any) -> None:
        path, name = slot
        owner = self._owners[path]
        if not name.isidentifier() or getattr(owner, name, None) is not None:
            return
        if hasattr(owner, name):
            self._made.add(slot)
        set_attribute(owner, name, KINDS[kind].at(state))

    @contextmanager
    def only(self, states: GeneratorStates) -> Iterator[None]:
        """Hide those that did not exist in `states`. Accelerate gives a sampler one only on several ranks."""
        newer = [
            (place, place.generator)
            for slot, place in self._places.items()
            if states.get(slot) == EMPTY and not place.keys
        ]
        for place, _ in newer:
            set_attribute(place.owner, place.name, None)
        try:
            yield
        finally:
            for place, hidden in newer:
                set_attribute(place.owner, place.name, place.generator or hidden)
