"""The global random generators, captured cheaply enough to do it around every read."""

import ctypes
import random
import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

# Python's, NumPy's, torch's and CUDA's state, as plain comparable values. None leaves that generator alone.
RngState = tuple[Any, ...]

# Fetching Python's or NumPy's state takes as long as a small batch, so it is done only when the generator's memory has
# changed. That memory is compared and never interpreted. Where it cannot be read, `object` makes every look differ.
Peek = Callable[[], object]
_TWISTER_BYTES = 625 * 4  # 624 words and a cursor


def _memory(address: int, size: int) -> Peek:
    return memoryview((ctypes.c_char * size).from_address(address)).tobytes


def _fields(generator: Any, kind: type, draw: str) -> Peek:
    """The C fields of a generator of class `kind`, provided that a second call of `draw` shows in them."""
    if sys.implementation.name != "cpython":
        return object
    header, probe = object.__basicsize__, kind(0)
    peek, peek_at_probe = (_memory(id(each) + header, kind.__basicsize__ - header) for each in (generator, probe))
    first, second = ((getattr(probe, draw)(), peek_at_probe())[1] for _ in range(2))
    return peek if first != second else object


class _Python:
    def __init__(self) -> None:
        self._generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
        self._peek = _fields(self._generator, random.Random.__mro__[1], "random")
        self._seen: object = None
        self._words = b""

    def get(self) -> tuple[bytes, float | None]:
        if (raw := self._peek()) != self._seen:
            self._seen, self._words = raw, array("I", random.getstate()[1]).tobytes()
        return self._words, self._generator.gauss_next

    def set(self, state: tuple[bytes, float | None]) -> None:
        random.setstate((random.Random.VERSION, tuple(array("I", state[0])), state[1]))
        self._seen, self._words = self._peek(), state[0]


class _NumPy:
    def __init__(self) -> None:
        # Every second normal variate is a cached one, and is spent without touching the bit generator.
        self._peek_at_cache = _fields(np.random.rand.__self__, np.random.RandomState, "randn")  # type: ignore[attr-defined]
        self._peek_at_bits: Peek = object
        self._bits: Any = None
        self._seen: object = None
        self._state: Any = None

    def _peek(self) -> object:
        if (bits := np.random.get_bit_generator()) is not self._bits:  # type: ignore[attr-defined]
            known = type(bits) is np.random.MT19937
            self._bits = bits
            self._peek_at_bits = _memory(bits.ctypes.state_address, _TWISTER_BYTES) if known else object
        return self._peek_at_bits(), self._peek_at_cache()

    def get(self) -> dict[str, Any]:
        if (raw := self._peek()) != self._seen:
            state: Any = np.random.get_state(legacy=False)
            state["state"] = {k: v.tobytes() if isinstance(v, np.ndarray) else v for k, v in state["state"].items()}
            self._seen, self._state = raw, state
        return self._state

    def set(self, state: dict[str, Any]) -> None:
        word = np.uint32 if state["bit_generator"] == "MT19937" else np.uint64
        inner = {k: np.frombuffer(v, word).tolist() if isinstance(v, bytes) else v for k, v in state["state"].items()}
        np.random.set_state({**state, "state": inner})
        self._seen, self._state = self._peek(), state


_python, _numpy = _Python(), _NumPy()


def generator_bytes(generator: torch.Generator) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())


def set_generator(generator: torch.Generator, state: bytes) -> torch.Generator:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    return generator


def draw_seed(generator: torch.Generator | None) -> int:
    """Advance `generator`, or the global one, as torch does for each seed that it needs."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


def _cuda_generator() -> torch.Generator:
    return torch.cuda.default_generators[torch.cuda.current_device()]


def capture() -> RngState:
    cuda = generator_bytes(_cuda_generator()) if torch.cuda.is_initialized() else None
    return _python.get(), _numpy.get(), generator_bytes(torch.default_generator), cuda


def restore(state: RngState) -> RngState:
    """Returns the state that it replaced."""
    replaced = capture()
    python, numpy, cpu, cuda = (None if wanted == now else wanted for wanted, now in zip(state, replaced, strict=True))
    if python is not None:
        _python.set(python)
    if numpy is not None:
        _numpy.set(numpy)
    if cpu is not None:
        set_generator(torch.default_generator, cpu)
    if cuda is not None and torch.cuda.is_initialized():
        set_generator(_cuda_generator(), cuda)
    return replaced


class Rerun:
    """A second timeline for work that an earlier run already did, so that redoing it costs the model no draw."""

    depth = 0

    def __init__(self, state: RngState) -> None:
        self._state = state

    @contextmanager
    def active(self) -> Iterator[None]:
        present = restore(self._state)
        Rerun.depth += 1
        try:
            yield
        finally:
            Rerun.depth -= 1
            self._state = restore(present)


class Tape:
    """What the generators held before each recent read that drew from them.

    Reads in the training process share the generators with the model, so only this can repeat them.
    """

    def __init__(self, length: int, cues: Sequence[tuple[int, RngState]] = ()) -> None:
        self._entries: deque[tuple[int, RngState]] = deque(maxlen=length)
        self.cues = dict(cues)

    def run(self, place: int, read: Callable[..., T], *args: Any) -> T:
        if Rerun.depth and place in self.cues:
            restore(self.cues[place])
        before = capture()
        result = read(*args)
        if (after := capture()) != before:
            drawn = tuple(old if old != new else None for old, new in zip(before, after, strict=True))
            self._entries.append((place, drawn))
        return result

    def since(self, place: int) -> list[tuple[int, RngState]]:
        return [entry for entry in self._entries if entry[0] >= place]
