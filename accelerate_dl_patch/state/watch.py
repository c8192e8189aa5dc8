"""Seeing that Python's or NumPy's global generator has not changed, without fetching its state.

A fetch takes as long as a small batch, and would be needed twice per batch. So each generator's memory is compared
with a copy, and never interpreted. Where a trial shows that this misses a draw, the state is fetched each time.
"""

import ctypes
import random
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

Memory = tuple[memoryview, ...]  # all that a draw may change; empty if that is not known

_TWISTER = 625 * 4  # 624 words and a cursor


class Watched:
    def __init__(self, fetch: Callable[[], Any], locate: Callable[[], Memory]) -> None:
        self._fetch = fetch
        self._locate = locate
        self._memory: Memory = ()
        self._copies: tuple[bytearray, ...] = ()  # Unlike bytes, they are compared with a view by memcmp.
        self._state: Any = None

    def get(self) -> Any:
        if not self._memory or self._copies != self._memory:
            self.note(self._fetch())
        return self._state

    def note(self, state: Any) -> None:
        """The generator is now at `state`."""
        self._state = state
        self._memory = self._locate()
        self._copies = tuple(map(bytearray, self._memory))


def _view(address: int, size: int, owner: object) -> memoryview:
    memory = (ctypes.c_char * size).from_address(address)
    vars(memory)["owner"] = owner  # which has to outlive the view
    return memoryview(memory)


def _shows_draws(view: memoryview, draw: Callable[[], object]) -> bool:
    """It draws twice, because every second normal variate is a cached one and leaves the twister alone."""
    copies = [view.tobytes()]
    for _ in range(2):
        draw()
        copies.append(view.tobytes())
    return all(before != after for before, after in pairwise(copies))


def _fields(generator: Any, kind: type, draw: str) -> Memory:
    """The C fields of a Python object."""
    if sys.implementation.name != "cpython":
        return ()
    header = object.__basicsize__

    def view_of(instance: Any) -> memoryview:
        return _view(id(instance) + header, kind.__basicsize__ - header, instance)

    trial = kind(0)
    return (view_of(generator),) if _shows_draws(view_of(trial), getattr(trial, draw)) else ()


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


def both_memories() -> Memory:
    if python_memory() and numpy_memory():
        return python_memory() + numpy_memory()
    return ()
