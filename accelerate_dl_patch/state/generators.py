"""The random generators that samplers, datasets and collators keep as attributes."""

import random
from typing import Any

import numpy as np
import torch

from . import rng
from .nearby import GENERATORS, Owners

Slot = tuple[str, str]  # an owner's path, and the name of its attribute

_GLOBAL = (torch.default_generator, random.getstate.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
_EMPTY = ("none", None)


def _is_slot(name: str, value: Any) -> bool:
    if value is None:
        return name == "generator"  # filled in later by Accelerate, or by transformers' collators
    own = issubclass(type(value), GENERATORS) and not isinstance(value, random.SystemRandom)
    return own and not any(value is shared for shared in _GLOBAL)


def _state_of(generator: Any) -> tuple[str, Any]:
    if generator is None:
        return _EMPTY
    if isinstance(generator, torch.Generator):
        return "torch", rng.generator_bytes(generator)
    if isinstance(generator, random.Random):
        return "python", generator.getstate()
    if isinstance(generator, np.random.Generator):
        return "numpy", generator.bit_generator.state
    return "legacy", generator.get_state(legacy=False)


def _with_state(generator: Any, kind: str, state: Any) -> Any:
    """`generator` at `state`; a new one where the attribute is still empty."""
    if kind == "torch":
        return rng.set_generator(generator or torch.Generator(), state)
    if kind == "python":
        generator = generator or random.Random()
        generator.setstate(state)
    elif kind == "numpy":
        generator = generator or np.random.default_rng()
        generator.bit_generator.state = state
    elif kind == "legacy":
        generator = generator or np.random.RandomState()
        generator.set_state(state)
    return generator


class Generators:
    """Those of `owners`, found once, so that capturing them after every batch is cheap."""

    def __init__(self, owners: Owners) -> None:
        self._owners = owners
        self.slots = [
            (path, name)
            for path, owner in owners.items()
            for name, value in vars(owner).items()
            if _is_slot(name, value)
        ]

    def capture(self) -> dict[Slot, Any]:
        found = ((slot, vars(self._owners[slot[0]]).get(slot[1])) for slot in self.slots)
        return {slot: _state_of(value) for slot, value in found if _is_slot(slot[1], value)}


def restore_generators(owners: Owners, states: dict[Slot, Any]) -> None:
    for (path, name), (kind, state) in states.items():
        if path in owners and (generator := _with_state(vars(owners[path]).get(name), kind, state)):
            owners[path].__dict__[name] = generator


def set_aside_newer_generators(owners: Owners, states: dict[Slot, Any]) -> list[tuple[Any, str, Any]]:
    """Empty the slots that were empty in `states`, and return what they held."""
    empty = [(owners[path], name) for (path, name), state in states.items() if state == _EMPTY and path in owners]
    found = [(owner, name, vars(owner).get(name)) for owner, name in empty]
    held = [(owner, name, value) for owner, name, value in found if value is not None and _is_slot(name, value)]
    for owner, name, _ in held:
        owner.__dict__[name] = None
    return held
