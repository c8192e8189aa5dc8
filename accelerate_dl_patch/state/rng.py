"""The global random generators, captured cheaply enough to do it around every read."""

import ctypes
import random
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import cuda

from . import watch

T = TypeVar("T")

# Python's, NumPy's, torch's and CUDA's state, as plain comparable values. None leaves that generator alone.
RngState = tuple[Any, ...]


def generator_bytes(generator: torch.Generator) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())


def set_generator(generator: torch.Generator, state: bytes) -> torch.Generator:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    return generator


def draw_seed(generator: torch.Generator | None) -> int:
    """Advance `generator`, or the global one, as torch does for each seed that it needs."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


def _numpy_state() -> dict[str, Any]:
    state: Any = np.random.get_state(legacy=False)
    return state | {"state": {k: v.tobytes() if isinstance(v, np.ndarray) else v for k, v in state["state"].items()}}


def _set_numpy(state: dict[str, Any]) -> None:
    word = np.uint32 if state["bit_generator"] == "MT19937" else np.uint64
    inner = {k: np.frombuffer(v, word).tolist() if isinstance(v, bytes) else v for k, v in state["state"].items()}
    np.random.set_state(state | {"state": inner})


def _cuda_generator() -> torch.Generator:
    return cuda.default_generators[cuda.current_device()]


_random: Any = random.getstate.__self__  # type: ignore[attr-defined]
_python = watch.Watched(lambda: array("I", random.getstate()[1]).tobytes(), watch.python_memory)
_numpy = watch.Watched(_numpy_state, watch.numpy_memory)
_torch = watch.Watched(lambda: generator_bytes(torch.default_generator), watch.torch_memory)
_all = watch.Watched(lambda: (_python.get(), _numpy.get(), _torch.get()), watch.all_memory)


def capture() -> RngState:
    python, numpy, cpu = _all.get()
    gpu = generator_bytes(_cuda_generator()) if cuda.is_initialized() else None
    return (python, _random.gauss_next), numpy, cpu, gpu


def restore(state: RngState) -> RngState:
    """Returns the state that it replaced."""
    replaced = capture()
    python, numpy, cpu, gpu = (None if wanted == now else wanted for wanted, now in zip(state, replaced, strict=True))
    if python is not None:
        random.setstate((random.Random.VERSION, tuple(array("I", python[0])), python[1]))
        _python.note(python[0])
    if numpy is not None:
        _set_numpy(numpy)
        _numpy.note(numpy)
    if cpu is not None:
        set_generator(torch.default_generator, cpu)
    if gpu is not None and cuda.is_initialized():
        set_generator(_cuda_generator(), gpu)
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
