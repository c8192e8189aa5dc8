"""Noticing that a function of the script keeps state of its own, such as a counter or a private random generator.

A replay rebuilds such state by calling the function again for every sample. A seek does not, so it is right only while
the state is as it was at the start. We cannot save what we do not understand, but we can see that it has changed: all
that the functions can reach is noted once, and compared whenever a state is due. A false alarm costs only a replay.
"""

import gc
import logging
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from ...state import rng
from ...state.generators import is_generator, kind_of
from ...state.walk import Part, codes_in, derives_from, walk

_MOST_OBJECTS = 5000  # Beyond these, we give up and assume that there is state.
_MOST_CHILDREN = 1000  # A longer collection is a table of data. It is compared, but its items are not looked into.
_MOST_COMPARED = 20_000  # Of a longer collection, only the length is compared.
_MOST_ARRAY_BYTES = 2**20

# The code of these packages is taken to keep state only in its objects, or in the global generators.
_TRUSTED = sys.stdlib_module_names | {
    "webdataset",
    "torch",
    "torchvision",
    "torchaudio",
    "numpy",
    "PIL",
    "transformers",
}
_CONSTANTS = (type(None), int, float, complex, str, bytes, range, np.generic)
_NO_STATE = (types.ModuleType, types.CodeType, logging.Logger, type(lru_cache(len)))


class UserCode:
    def __init__(self, roots: Iterable[Any], saved_elsewhere: Iterable[Any] = ()) -> None:
        self._changed = False
        self._checks: list[Callable[[], bool]] = []  # Each says whether one object is as it was.
        try:
            self._watch_all(roots, ignored=[*rng.GLOBAL_GENERATORS, *saved_elsewhere])
        except Exception:  # An object that cannot be looked at must not stop a run.
            self._changed = True

    def has_changed(self) -> bool:
        try:
            self._changed = self._changed or not all(check() for check in self._checks)
        except Exception:
            self._changed = True
        return self._changed

    def _watch_all(self, roots: Iterable[Any], ignored: list[Any]) -> None:
        ignored_ids = set(map(id, ignored))

        def children_of(part: Part) -> list[Part]:
            things = roots if part.depth == 0 else self._watch(part.value)
            with_state = (thing for thing in things if not issubclass(type(thing), _CONSTANTS + _NO_STATE))
            return [Part("", thing, part.depth + 1) for thing in with_state if id(thing) not in ignored_ids]

        for count, _ in enumerate(walk(None, children_of, most=_MOST_OBJECTS + 1)):
            if self._changed or count == _MOST_OBJECTS:
                self._changed = True
                return

    def _watch(self, thing: Any) -> list[Any]:
        """Add a check for one object, and return the objects that it leads to."""
        read_value = _value_reader(thing)
        if read_value is not None:
            value = read_value()
            self._checks.append(lambda: read_value() == value)
            return []
        if isinstance(thing, Iterator):  # Its place is hidden in C, or in a frame.
            self._changed = True
            return []
        read_parts = _parts_reader(thing)
        parts = read_parts()
        self._checks.append(lambda: _are_the_same(read_parts(), parts))
        return parts if len(parts) <= _MOST_CHILDREN else []


def _are_the_same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _value_reader(thing: Any) -> Callable[[], Any] | None:
    """For an object whose content is not made of Python objects: a function that gives something to compare."""
    if is_generator(thing):
        get_state = kind_of(thing).get
        return lambda: rng.comparable(get_state(thing))
    if isinstance(thing, torch.Tensor):
        return lambda: thing.is_inference() or thing._version  # which counts the changes in place
    if isinstance(thing, np.ndarray) and thing.nbytes <= _MOST_ARRAY_BYTES:
        return thing.tobytes
    if isinstance(thing, bytearray):
        return thing.copy
    if isinstance(thing, (dict, list, tuple, set, frozenset)) and len(thing) > _MOST_COMPARED:
        return thing.__len__
    return None


def _parts_reader(thing: Any) -> Callable[[], list[Any]]:
    """A function that lists the objects which `thing` refers to."""
    if isinstance(thing, types.FunctionType):
        return _function_reader(thing)
    if isinstance(thing, type):
        return list if _is_trusted(thing) else partial(_class_parts, thing)
    if derives_from(thing, "transformers", "PreTrainedTokenizerBase"):
        return list  # It keeps caches, and notes of the warnings that it has given.
    if derives_from(thing, "transformers", "RemoveColumnsCollator"):
        return lambda: [thing.data_collator]  # Trainer's wrapper notes that it has logged the columns.
    getattr(thing, "__dict__", None)  # Python makes it on first use, which would look like a change.
    return partial(gc.get_referents, thing)


def _is_trusted(definition: Any) -> bool:
    package = str(definition.__module__).partition(".")[0]
    return package in _TRUSTED


def _class_parts(kind: type) -> list[Any]:
    # Python keeps caches of its own in a class, such as `__slotnames__` and `_abc_impl`.
    attributes = [
        value for name, value in vars(kind).items() if callable(value) or not name.startswith(("__", "_abc_"))
    ]
    return [*kind.__bases__, *attributes]


def _function_reader(function: types.FunctionType) -> Callable[[], list[Any]]:
    own = [function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)]
    if _is_trusted(function):
        return own.copy
    names = sorted({name for code in codes_in(function.__code__) for name in code.co_names})
    namespaces = _namespaces(function.__globals__, names)
    return lambda: own + [namespace[name] for namespace in namespaces for name in names if name in namespace]


def _namespaces(function_globals: dict[str, Any], names: list[str]) -> list[dict[str, Any]]:
    """A function's globals, and those of the modules that it reaches by `names`, as in `utils.generator`."""

    def inner(part: Part) -> Iterator[Part]:
        for module in map(part.value.get, names):
            if isinstance(module, types.ModuleType) and module.__name__.partition(".")[0] not in _TRUSTED:
                yield Part("", vars(module))

    return [part.value for part in walk(function_globals, inner)]
