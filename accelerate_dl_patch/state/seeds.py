"""Whether the script has given a generator its seed, or has left that to a library.

A seed that the script gives may be a new one on purpose, so it wins over a checkpoint. One that a library has drawn
differs in every run and says nothing, so the checkpoint wins. Each function here returns a number that stands for the
seed, `DRAWN`, or None if the generator does not tell.
"""

import random
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

DRAWN = -1

_TORCH_SEED_AT_IMPORT = torch.initial_seed()
_drawn_by_accelerate: set[int] = set()
_TWISTER_WORDS = 624
_BITS_OF_OWN_ENTROPY = range(105, 129)  # NumPy draws 128 bits, of which the first few may be zero.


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
        return of_bit_generator(np.random.get_bit_generator()) == DRAWN  # type: ignore[attr-defined]
    return value in _drawn_by_accelerate


def of_torch(generator: torch.Generator) -> int:
    return DRAWN if is_drawn(generator.initial_seed()) else generator.initial_seed()


def of_sequence(sequence: np.random.SeedSequence) -> int:
    """NumPy keeps no record of having drawn the entropy itself, so a script's 128 random bits pass for its own."""
    entropy = sequence.entropy
    if not isinstance(entropy, int):
        return zlib.crc32(sequence.pool.tobytes())
    return DRAWN if entropy.bit_length() in _BITS_OF_OWN_ENTROPY else entropy


def sequence_in(bits: Any) -> np.random.SeedSequence | None:
    sequence = bits._seed_seq  # noqa: SLF001  It is public only since NumPy 1.25.
    return sequence if isinstance(sequence, np.random.SeedSequence) else None


def of_bit_generator(bits: Any) -> int | None:
    if (sequence := sequence_in(bits)) is not None:
        return of_sequence(sequence)
    # `RandomState(seed)` has no sequence. Its state stands for the seed until the first draw.
    state = bits.state["state"]
    is_unused = isinstance(bits, np.random.MT19937) and state["pos"] == _TWISTER_WORDS
    return zlib.crc32(state["key"].tobytes()) if is_unused else None


def of_python(generator: random.Random) -> int | None:
    """Python repeats a seed until it fills the state. Without one, it takes as many words from the operating system."""
    *words, cursor = random.Random.getstate(generator)[1]
    is_unused = (words[0], cursor) == (2**31, _TWISTER_WORDS)
    if not is_unused:
        return None
    key = _key_behind(np.array(words, np.uint32))
    repeats = len(np.unique(key)) <= len(key) // 2
    return zlib.crc32(key.tobytes()) if repeats else DRAWN


def _key_behind(words: np.ndarray) -> np.ndarray:
    """Undo the two rounds by which the Mersenne Twister mixes a key into a fixed state, for all but the first words."""
    fixed = np.random.RandomState(19650218).get_state()[1]  # type: ignore[index]

    def mixed(each: np.ndarray, factor: int) -> np.ndarray:
        before = np.roll(each, 1)
        return (before ^ (before >> 30)) * np.uint32(factor)

    halfway = (words + np.arange(_TWISTER_WORDS, dtype=np.uint32)) ^ mixed(words, 1566083941)
    return (halfway - (fixed ^ mixed(halfway, 1664525)))[5:]
