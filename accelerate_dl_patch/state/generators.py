"""The random generators that samplers, datasets and collators keep as attributes, or in a list or dict there.

They follow the checkpoint, as the global ones do on stock. The exception is a seed that the script has chosen anew:
whoever resumes with another seed wants other draws.
"""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from . import rng
from .walk import GENERATORS, Owners, Slot, entries_of

GeneratorStates = dict[Slot, tuple[str, Any]]  # each one's library, and its state
Seeds = dict[Slot, int]

GLOBAL_GENERATORS = (torch.default_generator, random.getstate.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
_EMPTY = ("none", None)
_SMALLEST_DRAWN_SEED = 10**8  # People choose 42 or a date. A longer seed comes from the clock or another generator.


class _Place(NamedTuple):
    """Where a generator is kept: in an object's attributes, or in a collection."""

    holder: Any
    key: Any

    @property
    def generator(self) -> Any:
        return self.holder.get(self.key) if isinstance(self.holder, dict) else self.holder[self.key]


def is_generator(value: Any) -> bool:
    own = issubclass(type(value), GENERATORS) and not isinstance(value, random.SystemRandom)
    return own and not any(value is shared for shared in GLOBAL_GENERATORS)


def holds_generators(value: Any) -> bool:
    return is_generator(value) or any(is_generator(entry) for _, entry in entries_of(value))


def is_drawn_seed(name: str, value: Any) -> bool:
    return "seed" in name and type(value) is int and value >= _SMALLEST_DRAWN_SEED


def _places(owners: Owners) -> dict[Slot, _Place]:
    places = {}
    for path, owner in owners.items():
        for name, value in vars(owner).items():
            # An empty `generator` is filled in later by Accelerate, or by transformers' collators.
            if is_generator(value) or (value is None and name == "generator"):
                places[path, name] = _Place(vars(owner), name)
            for key, entry in entries_of(value):
                if is_generator(entry):
                    places[path, f"{name}[{key}]"] = _Place(value, key)
    return places


def _seed_of(generator: Any) -> Any:
    """None where the library does not keep it."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    if isinstance(generator, np.random.Generator):
        return getattr(getattr(generator.bit_generator, "seed_seq", None), "entropy", None)
    return None


def _chosen_seeds(owners: Owners, places: dict[Slot, _Place]) -> Seeds:
    seeds = {slot: _seed_of(place.generator) for slot, place in places.items()}
    for path, owner in owners.items():
        seeds |= {(path, name): value for name, value in vars(owner).items() if "seed" in name}
    return {slot: seed for slot, seed in seeds.items() if type(seed) is int and seed < _SMALLEST_DRAWN_SEED}


def _state_of(generator: Any) -> tuple[str, Any]:
    if isinstance(generator, torch.Generator):
        return "torch", rng.generator_bytes(generator)
    if isinstance(generator, random.Random):
        return "python", generator.getstate()
    if isinstance(generator, np.random.Generator):
        return "numpy", generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return "legacy", generator.get_state(legacy=False)
    return _EMPTY


def _set_state(generator: Any, library: str, state: Any) -> Any:
    """`generator` at `state`. A new one if that is None."""
    if library == "torch":
        return rng.generator_at(state) if generator is None else rng.set_generator(generator, state)
    if library == "python":
        generator = generator or random.Random()
        generator.setstate(state)
    elif library == "numpy":
        generator = generator or rng.numpy_generator(state)
        generator.bit_generator.state = state
    else:
        generator = generator or np.random.RandomState()
        generator.set_state(state)
    return generator


class Generators:
    """Those of some objects. Made at `prepare`, which is when their seeds are noted."""

    def __init__(self, owners: Owners) -> None:
        self._owners = owners
        self._places = _places(owners)
        self._made: set[Slot] = set()  # by `restore`, for an owner that would have made them lazily
        self.seeds = _chosen_seeds(owners, self._places)

    def __bool__(self) -> bool:
        return bool(self._places)

    def look_again(self, owners: Owners) -> None:
        """Find those that were made since. `capture` does not search, so that it is cheap after every batch."""
        self._owners = owners
        self._places = _places(owners)

    def capture(self) -> GeneratorStates:
        return {slot: _state_of(place.generator) for slot, place in self._places.items()}

    def reseeded(self, saved: Mapping[Slot, int]) -> set[str]:
        """The paths of the owners that this run has given another seed."""
        return {slot[0] for slot, seed in saved.items() if self.seeds.get(slot, seed) != seed}

    def restore(self, states: GeneratorStates, leave: set[str]) -> None:
        """Set all but those whose owner's path is in `leave`."""
        for path, name in self._made - set(states):  # The states are from before it was made.
            self._owners[path].__dict__[name] = None
        for slot, (library, state) in states.items():
            path, name = slot
            if path in leave or path not in self._owners or (library, state) == _EMPTY:
                continue
            generator = self._places[slot].generator if slot in self._places else None
            if generator is not None and _state_of(generator)[0] == library:
                _set_state(generator, library, state)
            elif generator is None and getattr(self._owners[path], name, False) is None:
                self._owners[path].__dict__[name] = _set_state(None, library, state)
                self._made.add(slot)
            elif generator is None and name.isidentifier() and not hasattr(self._owners[path], name):
                self._owners[path].__dict__[name] = _set_state(None, library, state)
        self._places = _places(self._owners)

    @contextmanager
    def only(self, states: GeneratorStates) -> Iterator[None]:
        """Hide those that did not exist in `states`. Accelerate gives a sampler one only on several ranks."""
        newer = [place for slot, place in self._places.items() if states.get(slot) == _EMPTY]
        hidden = [(place, place.generator) for place in newer]
        for place in newer:
            place.holder[place.key] = None
        try:
            yield
        finally:
            for place, generator in hidden:
                place.holder[place.key] = place.generator or generator
