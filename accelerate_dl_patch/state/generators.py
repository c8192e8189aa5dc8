"""The random generators that samplers, datasets and collators keep as attributes, or in a list or dict there.

They follow the checkpoint, as the global ones do on stock. The exception is a seed that the script has chosen anew:
whoever resumes with another seed wants other draws. One that a library has drawn differs in every run and says nothing.
"""

import functools
import random
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from . import rng
from .walk import OPAQUE_TYPES, Owners, Slot, attributes_of, entries_of, set_attribute

GeneratorStates = dict[Slot, tuple[str, Any]]  # the name of each one's kind, and its state
Seeds = dict[Slot, int]

EMPTY = ("none", None)
EPOCH = "epoch"  # Where torch's and Accelerate's `set_epoch` put it. The loader keeps that attribute up to date.
BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}

_DRAWN = -1  # in place of a seed that a library has drawn
_TORCH_SEED_AT_IMPORT = torch.initial_seed()
_drawn_by_accelerate: set[int] = set()
_TWISTER_WORDS = 624
_BITS_OF_OWN_ENTROPY = range(105, 129)  # NumPy draws 128 bits, of which the first few may be zero.


# Telling a seed


@contextmanager
def noting_drawn(samplers: Iterable[Any]) -> Iterator[None]:
    """Around Accelerate's `prepare`, which gives a generator to a sampler that has none."""
    without = [sampler for sampler in samplers if getattr(sampler, "generator", True) is None]
    yield
    _drawn_by_accelerate.update(each.generator.initial_seed() for each in without if each.generator is not None)


def note_drawn(seed: int) -> None:
    """One that another rank has drawn."""
    _drawn_by_accelerate.add(seed)


def is_drawn(value: Any) -> bool:
    """Whether this is a seed from Accelerate, or torch's own in a program that has not seeded itself."""
    if type(value) is not int:
        return False
    if value == _TORCH_SEED_AT_IMPORT:  # The script may have seeded before that, but `set_seed` seeds NumPy too.
        return _seed_of_bits(np.random.get_bit_generator()) == _DRAWN  # type: ignore[attr-defined]
    return value in _drawn_by_accelerate


def _seed_of_torch(generator: torch.Generator) -> int:
    return _DRAWN if is_drawn(generator.initial_seed()) else generator.initial_seed()


def _seed_of_sequence(sequence: np.random.SeedSequence) -> int:
    """NumPy keeps no record of having drawn the entropy itself, so a script's 128 random bits pass for its own."""
    entropy = sequence.entropy
    if not isinstance(entropy, int):
        return zlib.crc32(sequence.pool.tobytes())
    return _DRAWN if entropy.bit_length() in _BITS_OF_OWN_ENTROPY else entropy


def _sequence_in(bits: Any) -> np.random.SeedSequence | None:
    sequence = bits._seed_seq  # noqa: SLF001  It is public only since NumPy 1.25.
    return sequence if isinstance(sequence, np.random.SeedSequence) else None


def _seed_of_bits(bits: Any) -> int | None:
    if (sequence := _sequence_in(bits)) is not None:
        return _seed_of_sequence(sequence)
    # `RandomState(seed)` has no sequence. Its state stands for the seed until the first draw.
    state = bits.state["state"]
    is_unused = isinstance(bits, np.random.MT19937) and state["pos"] == _TWISTER_WORDS
    return zlib.crc32(state["key"].tobytes()) if is_unused else None


def _seed_of_python(generator: random.Random) -> int | None:
    """Python repeats a seed until it fills the state. Without one, it takes as many words from the operating system."""
    *words, cursor = random.Random.getstate(generator)[1]
    is_unused = (words[0], cursor) == (2**31, _TWISTER_WORDS)
    if not is_unused:
        return None
    key = _key_behind(np.array(words, np.uint32))
    repeats = len(np.unique(key)) <= len(key) // 2
    return zlib.crc32(key.tobytes()) if repeats else _DRAWN


def _key_behind(words: np.ndarray) -> np.ndarray:
    """Undo the two rounds by which the Mersenne Twister mixes a key into a fixed state, for all but the first words."""
    fixed = np.random.RandomState(19650218).get_state()[1]  # type: ignore[index]

    def mixed(each: np.ndarray, factor: int) -> np.ndarray:
        before = np.roll(each, 1)
        return (before ^ (before >> 30)) * np.uint32(factor)

    halfway = (words + np.arange(_TWISTER_WORDS, dtype=np.uint32)) ^ mixed(words, 1566083941)
    return (halfway - (fixed ^ mixed(halfway, 1664525)))[5:]


# The table of their types


class GeneratorKind(NamedTuple):
    name: str  # in a checkpoint
    type: type
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    blank: Callable[[Any], Any]  # a new one that can take a given state
    seed: Callable[[Any], int | None]  # a number that stands for its seed, `_DRAWN`, or None if it does not tell
    reseed: Callable[[Any, int], object]  # as if it had been made with that seed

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
    """With its `SeedSequence`, which counts the children that `spawn` has made."""
    sequence = _sequence_in(bits)
    return bits.state if sequence is None else bits.state | {"sequence": sequence.state}


def _set_bits(bits: Any, state: dict[str, Any]) -> None:
    if bits.state["bit_generator"] != state["bit_generator"]:  # The script has chosen another since.
        return
    bits.state = state
    if "sequence" in state and (sequence := _sequence_in(bits)) is not None:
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


def _reseed_bits(bits: Any, seed: int) -> None:
    _set_bits(bits, _get_bits(type(bits)(seed)))


def _reseed_legacy(generator: np.random.RandomState, seed: int) -> None:
    bits = type(_bits_of_legacy(generator))(seed)
    generator.set_state(np.random.RandomState(bits).get_state(legacy=False))


_KINDS = (
    GeneratorKind(
        "torch",
        torch.Generator,
        get=rng.generator_bytes,
        set=rng.set_generator,
        blank=rng.generator_at,
        seed=_seed_of_torch,
        reseed=lambda generator, seed: generator.manual_seed(seed),
    ),
    GeneratorKind(
        "python",
        random.Random,
        get=lambda generator: generator.getstate(),
        set=lambda generator, state: generator.setstate(state),
        blank=lambda _: random.Random(),
        seed=_seed_of_python,
        reseed=lambda generator, seed: generator.seed(seed),
    ),
    GeneratorKind(
        "numpy",
        np.random.Generator,
        get=lambda generator: _get_bits(generator.bit_generator),
        set=lambda generator, state: _set_bits(generator.bit_generator, state),
        blank=lambda state: np.random.Generator(_blank_bits(state)),
        seed=lambda generator: _seed_of_bits(generator.bit_generator),
        reseed=lambda generator, seed: _reseed_bits(generator.bit_generator, seed),
    ),
    GeneratorKind(
        "legacy",
        np.random.RandomState,
        get=lambda generator: generator.get_state(legacy=False),
        set=_set_legacy,
        blank=lambda state: np.random.RandomState(_blank_bits(state)),
        seed=lambda generator: _seed_of_bits(_bits_of_legacy(generator)),
        reseed=_reseed_legacy,
    ),
    GeneratorKind("bits", np.random.BitGenerator, _get_bits, _set_bits, _blank_bits, _seed_of_bits, _reseed_bits),
    GeneratorKind(
        "sequence",
        np.random.SeedSequence,
        get=lambda sequence: sequence.state,
        set=_set_sequence,
        blank=lambda _: np.random.SeedSequence(0),
        seed=_seed_of_sequence,
        reseed=lambda sequence, seed: _set_sequence(sequence, dict(np.random.SeedSequence(seed).state)),
    ),
)
KINDS = {kind.name: kind for kind in _KINDS}
GENERATOR_TYPES = tuple(kind.type for kind in _KINDS)
OPAQUE_TYPES.extend(GENERATOR_TYPES)


def is_generator(value: Any) -> bool:
    """One with a state of its own."""
    if not issubclass(type(value), GENERATOR_TYPES) or isinstance(value, random.SystemRandom):
        return False
    return not any(value is shared for shared in rng.GLOBAL_GENERATORS)


def kind_of(generator: Any) -> GeneratorKind:
    return next(kind for kind in _KINDS if isinstance(generator, kind.type))


# Those that some objects keep


class _Location(NamedTuple):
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


def _places(owners: Owners) -> dict[Slot, _Location]:
    places = {}
    for path, owner in owners.items():
        if isinstance(owner, functools.partial):  # Its `args` cannot be replaced, but a generator is restored in place.
            for number, value in enumerate(owner.args):
                if is_generator(value):
                    places[path, str(number)] = _Location(SimpleNamespace(generator=value), "generator")
        for name, value in attributes_of(owner).items():
            # An empty `generator` is filled in later by Accelerate, or by transformers' collators.
            if is_generator(value) or (value is None and name == "generator"):
                places[path, name] = _Location(owner, name)
            for key, entry in entries_of(value):
                if is_generator(entry):
                    places[path, f"{name}[{key}]"] = _Location(owner, name, (key,))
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
        self._integers = {slot: value for slot, value in _integers(owners).items() if not is_drawn(value)}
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
