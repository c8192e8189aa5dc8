"""Seeing that a global generator has not changed, without fetching its state.

A fetch takes as long as a small batch, and would be needed twice per batch. So each generator's memory is compared
with a copy, and never interpreted. Where a trial shows that this misses a draw, every look is a fetch.
"""

import ctypes
import random
import sys
from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

Memory = tuple[memoryview, ...]  # all that a draw may change; empty if that is not known

_TWISTER = 625 * 4  # 624 words and a cursor
# From CPUGeneratorImpl.h: the seed, the twister with its counters, and a cached normal variate of each precision.
_TORCH_FIELDS, _TORCH_CHECKED_BELOW = 2544, "2.14"


class Watched:
    def __init__(self, fetch: Callable[[], Any], locate: Callable[[], Memory]) -> None:
        self._fetch, self._locate = fetch, locate
        self._memory: Memory = ()
        self._copies: tuple[bytearray, ...] = ()  # Unlike bytes, they are compared with a view by memcmp.
        self._state: Any = None

    def get(self) -> Any:
        if not self._memory or self._copies != self._memory:
            self.note(self._fetch())
        return self._state

    def note(self, state: Any) -> None:
        """The generator is now at `state`."""
        self._memory, self._state = self._locate(), state
        self._copies = tuple(map(bytearray, self._memory))


def _view(address: int, size: int, owner: object) -> memoryview:
    memory = (ctypes.c_char * size).from_address(address)
    vars(memory)["owner"] = owner  # which has to outlive the view
    return memoryview(memory)


def _shows_draws(view: memoryview, *draws: Callable[[], object]) -> bool:
    """Each is made twice, because every second normal variate is a cached one and leaves the twister alone."""
    copies = [view.tobytes(), *((draw(), view.tobytes())[1] for draw in draws for _ in range(2))]
    return all(before != after for before, after in pairwise(copies))


def _fields(generator: Any, kind: type, draw: str) -> Memory:
    """The C fields of a Python object."""
    if sys.implementation.name != "cpython":
        return ()
    header, trial = object.__basicsize__, kind(0)
    view, of_trial = (_view(id(each) + header, kind.__basicsize__ - header, each) for each in (generator, trial))
    return (view,) if _shows_draws(of_trial, getattr(trial, draw)) else ()


@cache
def python_memory() -> Memory:
    return _fields(random.getstate.__self__, random.Random.__mro__[1], "random")  # type: ignore[attr-defined]


def numpy_memory() -> Memory:
    return _numpy_memory_with(np.random.get_bit_generator())  # type: ignore[attr-defined]


@lru_cache(maxsize=1)
def _numpy_memory_with(bits: Any) -> Memory:
    """The fields point to the bit generator, so they also show if that is replaced."""
    fields = _fields(np.random.rand.__self__, np.random.RandomState, "randn")  # type: ignore[attr-defined]
    known = fields and type(bits) is np.random.MT19937
    return (*fields, _view(bits.ctypes.state_address, _TWISTER, bits)) if known else ()


@cache
def torch_memory() -> Memory:
    if torch.__version__ >= _TORCH_CHECKED_BELOW:
        return ()
    seed = 0x0123_4567_89AB_CDEF
    trial: Any = torch.Generator("cpu").manual_seed(seed)
    offset = ctypes.string_at(trial._cdata, _TWISTER).find(seed.to_bytes(8, sys.byteorder))
    if offset < 0:
        return ()
    generators: list[Any] = [torch.default_generator, trial]
    view, of_trial = (_view(each._cdata + offset, _TORCH_FIELDS, each) for each in generators)
    draws = [
        partial(torch.randn, (), generator=trial, device="cpu", dtype=kind) for kind in (torch.float, torch.double)
    ]
    return (view,) if _shows_draws(of_trial, *draws) else ()


def all_memory() -> Memory:
    parts = python_memory(), numpy_memory(), torch_memory()
    return sum(parts, ()) if all(parts) else ()
