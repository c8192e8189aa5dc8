"""The global random generators: capturing them, and repeating a read with the draws that it had the first time.

Without workers, a dataset's transforms draw from the same generators as the model's dropout. A resume has to read a
few batches again, and those reads must get their old draws without costing the model any. So `RngLog` notes the
generators' state before each read that draws, and `Timeline` does the repeated reads apart from the model's draws.
"""

import ctypes
import random
import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import get_worker_info

T = TypeVar("T")

# Python's, NumPy's, torch's and the accelerator's state, as plain comparable values. None leaves that generator alone.
RngState = tuple[Any, ...]
LogEntry = tuple[int, RngState]  # a read's number, and the state before it
Memory = tuple[memoryview, ...]  # all of a generator that a draw may change; empty if that is not known

_TWISTER_BYTES = 625 * 4  # 624 words and a cursor
_random: Any = random.getstate.__self__  # type: ignore[attr-defined]
_numpy_random: Any = np.random.rand.__self__  # type: ignore[attr-defined]
GLOBAL_GENERATORS = (torch.default_generator, _random, _numpy_random)


# torch's generators


def _bytes_of(state: torch.Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.numel())


def _tensor_of(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def generator_bytes(generator: torch.Generator) -> bytes:
    return _bytes_of(generator.get_state())


def set_generator(generator: torch.Generator, state: bytes) -> torch.Generator:
    generator.set_state(_tensor_of(state))
    return generator


def draw_seed(generator: torch.Generator | None) -> int:
    """Advance `generator`, or the global one, as torch does for each seed that it needs."""
    device = None if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def generator_at(state: bytes) -> torch.Generator:
    """A new generator, on the kind of device that `state` is from. The CPU's states have a size of their own."""
    on_cpu = torch.Generator()
    if len(state) == len(on_cpu.get_state()):
        return set_generator(on_cpu, state)
    default = torch.get_default_device()
    device = torch.accelerator.current_accelerator() if default.type == "cpu" else default
    return set_generator(torch.Generator(device=device or "cpu"), state)


def next_seed_source(generator: torch.Generator | None) -> bytes:
    """The state that `draw_seed(generator)` is about to draw from. Without a generator that is the default device's."""
    if generator is not None:
        return generator_bytes(generator)
    device = torch.get_default_device()
    if device.type == "cpu":
        return generator_bytes(torch.default_generator)
    return _bytes_of(torch.get_device_module(device).get_rng_state(device))


def worker_seeder(state: bytes) -> torch.Generator:
    """A generator at `state` for a `DataLoader`, which draws from it on the default device."""
    generator = generator_at(state)
    device = torch.get_default_device()
    if generator.device.type == device.type:
        return generator
    return torch.Generator(device=device).manual_seed(draw_seed(generator))  # The saved run had another default.


# Noticing a draw


class _CachedState:
    """The state of Python's or NumPy's global generator, which is fetched only after a draw.

    A fetch takes as long as a small batch, and would be needed twice per batch. So the generator's memory is compared
    with a copy, and never interpreted. Where a trial shows that this misses a draw, the state is fetched each time.
    """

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
    return _fields(_random, random.Random.__mro__[1], "random")


def numpy_memory() -> Memory:
    return _numpy_memory_with(np.random.get_bit_generator())  # type: ignore[attr-defined]


@lru_cache(maxsize=1)
def _numpy_memory_with(bits: Any) -> Memory:
    """The fields point to the bit generator, so they also show if that is replaced."""
    fields = _fields(_numpy_random, np.random.RandomState, "randn")
    known = fields and type(bits) is np.random.MT19937
    return (*fields, _view(bits.ctypes.state_address, _TWISTER_BYTES, bits)) if known else ()


def both_memories() -> Memory:
    if python_memory() and numpy_memory():
        return python_memory() + numpy_memory()
    return ()


# Capturing and restoring


def comparable(state: Any) -> Any:
    """A generator's state with bytes in place of its arrays, which cannot be compared with `==`."""
    if isinstance(state, dict):
        return {key: comparable(part) for key, part in state.items()}
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _with_arrays(state: Any, like: Any) -> Any:
    if isinstance(like, dict):
        return {key: _with_arrays(state[key], part) for key, part in like.items()}
    return np.frombuffer(state, like.dtype).reshape(like.shape).copy() if isinstance(like, np.ndarray) else state


def _set_numpy(state: dict[str, Any]) -> None:
    present: Any = np.random.get_state(legacy=False)
    if present["bit_generator"] == state["bit_generator"]:  # Otherwise the script has chosen another since.
        np.random.set_state(_with_arrays(state, like=present))
        _numpy.note(state)


@cache
def _accelerator() -> Any:
    """torch's module for the kind of device that it was built for: CUDA, XPU, MPS, NPU and so on. None for the CPU."""
    try:
        device = torch.accelerator.current_accelerator()
    except RuntimeError:  # Older versions raise if there is none.
        return None
    module = None if device is None else torch.get_device_module(device)
    return module if hasattr(module, "get_rng_state") else None


def _accelerator_in_use() -> Any:
    """Asking for a state would initialise the device, which a forked worker must not do."""
    module = _accelerator()
    if module is None:
        return None
    if hasattr(module, "is_initialized"):
        return module if module.is_initialized() else None
    return module if get_worker_info() is None and module.is_available() else None


_python = _CachedState(lambda: array("I", random.getstate()[1]).tobytes(), python_memory)
_numpy = _CachedState(lambda: comparable(np.random.get_state(legacy=False)), numpy_memory)
_both = _CachedState(lambda: (_python.get(), _numpy.get()), both_memories)


def capture() -> RngState:
    python, numpy = _both.get()
    device = _accelerator_in_use()
    on_device = None if device is None else _bytes_of(device.get_rng_state())
    return (python, _random.gauss_next), numpy, _bytes_of(torch.default_generator.get_state()), on_device


def restore(state: RngState) -> RngState:
    """Returns the state that it replaced."""
    replaced = capture()
    python, numpy, cpu, on_device = differences(state, replaced)
    if python is not None:
        words, cached_normal = python
        random.setstate((random.Random.VERSION, tuple(array("I", words)), cached_normal))
        _python.note(words)
    if numpy is not None:
        _set_numpy(numpy)
    if cpu is not None:
        set_generator(torch.default_generator, cpu)
    if on_device is not None and (device := _accelerator_in_use()) is not None:
        device.set_rng_state(_tensor_of(on_device))
    return replaced


def differences(state: RngState, other: RngState) -> RngState:
    """The parts of `state` that differ from `other`."""
    return tuple(None if part == others else part for part, others in zip(state, other, strict=True))


def seeded(seed: int) -> RngState:
    """The state that seeding the CPU's generators would give."""
    with Timeline(capture()).active():
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        return (*capture()[:3], None)


# Repeating a read


class Timeline:
    """A second timeline for work that an earlier run already did, so that redoing it costs the model no draw."""

    depth = 0

    def __init__(self, state: RngState) -> None:
        self._state = state

    @contextmanager
    def active(self) -> Iterator[None]:
        present = restore(self._state)
        Timeline.depth += 1
        try:
            yield
        finally:
            Timeline.depth -= 1
            self._state = restore(present)


def _call(read: Callable[..., T], *args: Any) -> T:
    return read(*args)


class RngLog:
    """What the generators held before each recent read that drew from them.

    `earlier` is what the saved run had logged. Inside a `Timeline`, a read with the same number gets those draws again.
    Each read is made `through` a function, for whoever else has to know when one is under way.
    """

    def __init__(self, length: int, earlier: Sequence[LogEntry] = (), through: Callable[..., Any] = _call) -> None:
        self._through = through
        self._entries: deque[LogEntry] = deque(maxlen=length)
        self.earlier = dict(earlier)
        self._failure: tuple[int, RngState] | None = None

    def run(self, number: int, read: Callable[..., T], *args: Any) -> T:
        if Timeline.depth and number in self.earlier:
            restore(self.earlier[number])
        before = capture()
        try:
            result: T = self._through(read, *args)
        except Exception:
            self._failure = (Timeline.depth, before)
            raise
        if (after := capture()) != before:
            self._entries.append((number, differences(before, after)))
        return result

    def take_back_failure(self) -> None:
        """Undo the draws of a read that has raised. The reads before it can then be repeated in a `Timeline`."""
        if self._failure is not None:
            depth, before = self._failure
            self._failure = None
            if depth == Timeline.depth:  # Otherwise it has drawn in a timeline that is over.
                restore(before)
        self.earlier.update(self._entries)

    def since(self, number: int) -> list[LogEntry]:
        return [entry for entry in self._entries if entry[0] >= number]
