"""The table of the types of random generator, with how to get each one's state, set it, and learn its seed.

NumPy's generators have a `SeedSequence`, which counts the children that `spawn` has made. That is part of their state.
"""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from . import rng, seeds

GLOBAL_GENERATORS = (torch.default_generator, random.getstate.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}


class Kind(NamedTuple):
    name: str  # in a checkpoint
    type: type
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    blank: Callable[[Any], Any]  # a new one that can take a given state
    seed: Callable[[Any], int | None]

    def at(self, state: Any) -> Any:
        generator = self.blank(state)
        self.set(generator, state)
        return generator


def _set_sequence(sequence: Any, state: dict[str, Any]) -> None:
    """Its fields are read-only, and others may hold it, so it is built again where it is."""
    if state["pool_size"] > 2**16:  # A file could ask for any memory.
        raise ValueError("a seed sequence's pool is too large")
    np.random.SeedSequence.__init__(sequence, **state)


def _get_bits(bits: Any) -> dict[str, Any]:
    sequence = seeds.sequence_in(bits)
    return bits.state if sequence is None else bits.state | {"sequence": sequence.state}


def _set_bits(bits: Any, state: dict[str, Any]) -> None:
    if bits.state["bit_generator"] != state["bit_generator"]:  # The script has chosen another since.
        return
    bits.state = state
    if "sequence" in state and (sequence := seeds.sequence_in(bits)) is not None:
        _set_sequence(sequence, state["sequence"])


def _name_in(state: Any) -> str:
    """Of the bit generator. `RandomState` also has a form of its state that is a tuple."""
    return state["bit_generator"] if isinstance(state, dict) else state[0]


def _blank_bits(state: Any) -> Any:
    return BIT_GENERATORS[_name_in(state)]()


def _bits_of_legacy(generator: Any) -> Any:
    return generator._bit_generator  # noqa: SLF001  `RandomState` has no public name for it.


def _set_legacy(generator: np.random.RandomState, state: Any) -> None:
    if _name_in(_bits_of_legacy(generator).state) == _name_in(state):
        generator.set_state(state)


_KINDS = (
    Kind("torch", torch.Generator, rng.generator_bytes, rng.set_generator, rng.generator_at, seeds.of_torch),
    Kind(
        "python",
        random.Random,
        get=lambda generator: generator.getstate(),
        set=lambda generator, state: generator.setstate(state),
        blank=lambda _: random.Random(),
        seed=seeds.of_python,
    ),
    Kind(
        "numpy",
        np.random.Generator,
        get=lambda generator: _get_bits(generator.bit_generator),
        set=lambda generator, state: _set_bits(generator.bit_generator, state),
        blank=lambda state: np.random.Generator(_blank_bits(state)),
        seed=lambda generator: seeds.of_bit_generator(generator.bit_generator),
    ),
    Kind(
        "legacy",
        np.random.RandomState,
        get=lambda generator: generator.get_state(legacy=False),
        set=_set_legacy,
        blank=lambda state: np.random.RandomState(_blank_bits(state)),
        seed=lambda generator: seeds.of_bit_generator(_bits_of_legacy(generator)),
    ),
    Kind("bits", np.random.BitGenerator, _get_bits, _set_bits, _blank_bits, seeds.of_bit_generator),
    Kind(
        "sequence",
        np.random.SeedSequence,
        get=lambda sequence: sequence.state,
        set=_set_sequence,
        blank=lambda _: np.random.SeedSequence(0),
        seed=seeds.of_sequence,
    ),
)
KINDS = {kind.name: kind for kind in _KINDS}
GENERATOR_TYPES = tuple(kind.type for kind in _KINDS)


def is_generator(value: Any) -> bool:
    """One with a state of its own."""
    if not issubclass(type(value), GENERATOR_TYPES) or isinstance(value, random.SystemRandom):
        return False
    return not any(value is shared for shared in GLOBAL_GENERATORS)


def kind_of(generator: Any) -> Kind:
    return next(kind for kind in _KINDS if isinstance(generator, kind.type))


def reseed(generator: Any, seed: int) -> None:
    """As if it had been made with `seed`."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.SeedSequence):
        _set_sequence(generator, dict(np.random.SeedSequence(seed).state))
    elif isinstance(generator, np.random.BitGenerator):
        _set_bits(generator, _get_bits(type(generator)(seed)))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(np.random.RandomState(type(_bits_of_legacy(generator))(seed)).get_state(legacy=False))
    else:
        reseed(generator.bit_generator, seed)
