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

_TWISTER_BYTES = 625 * 4  # 624 words and a cursor


def _memory(address: int, size: int) -> Callable[[], bytes]:
    return memoryview((ctypes.c_char * size).from_address(address)).tobytes


class _Python:
    """`getstate()` takes as long as a small batch, so it runs only when the generator's bytes have changed."""

    def __init__(self) -> None:
        self._generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
        header, whole = object.__basicsize__, random.Random.__mro__[1].__basicsize__
        readable = sys.implementation.name == "cpython" and whole - header >= _TWISTER_BYTES
        self._peek: Callable[[], object] = _memory(id(self._generator) + header, whole - header) if readable else object
        self._seen: object = None
        self._words = b""

    def get(self) -> tuple[bytes, float | None]:
        if (raw := self._peek()) != self._seen:
            self._seen, self._words = raw, array("I", random.getstate()[1]).tobytes()
        return self._words, self._generator.gauss_next

    def set(self, state: tuple[bytes, float | None]) -> None:
        random.setstate((random.Random.VERSION, tuple(array("I", state[0])), state[1]))


class _NumPy:
    """The same shortcut, through the address that NumPy publishes for its bit generators."""

    def __init__(self) -> None:
        self._generator: Any = None
        self._peek: Callable[[], object] = object
        self._seen: object = None
        self._state: Any = None

    def get(self) -> dict[str, Any]:
        if (generator := np.random.get_bit_generator()) is not self._generator:  # type: ignore[attr-defined]
            self._generator, self._seen = generator, None
            known = type(generator) is np.random.MT19937
            self._peek = _memory(generator.ctypes.state_address, _TWISTER_BYTES) if known else object
        # A cached normal variate is spent without touching the bit generator.
        if (raw := self._peek()) != self._seen or self._state["has_gauss"]:
            state: Any = np.random.get_state(legacy=False)
            state["state"] = {k: v.tobytes() if isinstance(v, np.ndarray) else v for k, v in state["state"].items()}
            self._seen, self._state = raw, state
        return self._state

    def set(self, state: dict[str, Any]) -> None:
        word = np.uint32 if state["bit_generator"] == "MT19937" else np.uint64
        inner = {k: np.frombuffer(v, word).tolist() if isinstance(v, bytes) else v for k, v in state["state"].items()}
        np.random.set_state({**state, "state": inner})
        self.forget()

    def forget(self) -> None:
        self._seen = None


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


def _capture_quickly() -> RngState:
    cuda = generator_bytes(_cuda_generator()) if torch.cuda.is_initialized() else None
    return _python.get(), _numpy.get(), generator_bytes(torch.default_generator), cuda


def capture() -> RngState:
    _numpy.forget()  # `set_state` may have changed nothing but the cached normal variate.
    return _capture_quickly()


def restore(state: RngState) -> None:
    python, numpy, cpu, cuda = (None if wanted == now else wanted for wanted, now in zip(state, capture(), strict=True))
    if python is not None:
        _python.set(python)
    if numpy is not None:
        _numpy.set(numpy)
    if cpu is not None:
        set_generator(torch.default_generator, cpu)
    if cuda is not None and torch.cuda.is_initialized():
        set_generator(_cuda_generator(), cuda)


class Rerun:
    """A second timeline for work that an earlier run already did, so that redoing it costs the model no draw."""

    depth = 0

    def __init__(self, state: RngState) -> None:
        self._state = state

    @contextmanager
    def active(self) -> Iterator[None]:
        present = capture()
        restore(self._state)
        Rerun.depth += 1
        try:
            yield
        finally:
            Rerun.depth -= 1
            self._state = capture()
            restore(present)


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
        before = _capture_quickly()
        result = read(*args)
        if (after := _capture_quickly()) != before:
            drawn = tuple(old if old != new else None for old, new in zip(before, after, strict=True))
            self._entries.append((place, drawn))
        return result

    def since(self, place: int) -> list[tuple[int, RngState]]:
        return [entry for entry in self._entries if entry[0] >= place]
