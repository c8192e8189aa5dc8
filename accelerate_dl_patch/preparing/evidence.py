"""What a sampler or a dataset shows of itself without being run: its attributes, and the names in its code.

None of this is proof. It only says whether the data is worth comparing with that of the other ranks.
"""

import argparse
import functools
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from ..sources.iterators import is_one_shot
from ..state.generators import is_generator
from ..state.walk import SEALED_LIBRARIES, Part, codes_in, library_of, walk

_MOST_OBJECTS = 5000
_MOST_ENTRIES = 64  # A longer collection is data.
_NOT_READING = ("__init__", "__post_init__", "__len__", "__repr__", "state_dict", "load_state_dict")
_LIBRARIES = frozenset(
    {"accelerate", "accelerate_dl_patch", "numpy", "pandas", "pyarrow", "torch", "tqdm", "transformers"}
    | sys.stdlib_module_names
)

_RANK = re.compile(r"rank|(proc|process|shard|replica|node|host|part|gpu)_?(id|idx|index)", re.IGNORECASE)
_WORLD = re.compile(r"world|replicas|(n|num|total)_?(proc|rank|shard|node|host|part|gpu)|_count$", re.IGNORECASE)
_WAYS_TO_ASK = ({"get_rank", "get_world_size"}, {"RANK", "WORLD_SIZE"}, {"process_index", "num_processes"})
_FILE_LIST = re.compile(r"file|path|shard|url", re.IGNORECASE)
_FILE_NAME = re.compile(r"\S*(/\S+|\.\w{1,8})")
_SHUFFLE = re.compile(r"shuffle|randperm|permut")
_DRAW = re.compile(r"^rand|choice|multinomial")
_SEEDING = re.compile(r"default_rng|Random|SystemRandom|RandomState|Generator|(manual_|set_)?seed")
_COLLECTIVE = re.compile(r"broadcast(_object_list)?$|all_gather|all_reduce|gather_object|barrier|wait_for_everyone")

Named = tuple[str, Any]  # a value, with the name of the attribute or variable that holds it


class Evidence:
    """Of `root` and all that it leads to, apart from `skip`."""

    def __init__(self, root: Any, skip: Any = None) -> None:
        self._values: list[Named] = []
        self._names_while_reading: set[str] = set()
        with suppress(Exception):  # A proxy may raise when it is looked at, and there is no evidence then.
            self._names_while_reading = _names_of(_reachable(root, skip, _NOT_READING))
            self._values = _reachable(root, skip)
        self._names = _names_of(self._values)

    @classmethod
    def of_dataset(cls, loader: DataLoader) -> "Evidence":
        return cls([loader.dataset, loader.worker_init_fn if loader.num_workers else None])

    def knows(self, rank: int, world: int) -> bool:
        """Whether it has both numbers, or asks for both."""
        if any(names <= self._names for names in _WAYS_TO_ASK):
            return True
        if any(isinstance(value, range) and (value.start, value.step) == (rank, world) for _, value in self._values):
            return True
        numbers = [(name, value) for name, value in self._values if type(value) is int]
        has_rank = any(value == rank and _RANK.search(name) for name, value in numbers)
        return has_rank and any(value == world and _WORLD.search(name) for name, value in numbers)

    @property
    def reads_by_world_size(self) -> bool:
        return any(map(_WORLD.search, self._names_while_reading))

    @property
    def shuffles(self) -> bool:
        return any(map(_SHUFFLE.search, self._names))

    @property
    def draws(self) -> bool:
        return self.shuffles or bool(self.generators) or any(map(_DRAW.search, self._names))

    @property
    def seeds_while_reading(self) -> bool:
        return any(map(_SEEDING.fullmatch, self._names_while_reading))

    @property
    def generators(self) -> list[Any]:
        return [value for _, value in self._values if is_generator(value)]

    @property
    def objects(self) -> list[Any]:
        return [value for _, value in self._values]

    @property
    def file_lists(self) -> dict[str, list[Any]]:
        """Lists of one name are joined, because a shuffle may have put them in another order."""
        lists: dict[str, list[Any]] = {}
        for name, value in self._values:
            if _is_file_list(name, value):
                lists.setdefault(name, []).extend(value)
        return lists

    @property
    def can_probe(self) -> bool:
        """Whether a forked process can read it without using something up, or waiting for this process or a rank."""
        if any(map(_COLLECTIVE.search, self._names_while_reading)):
            return False
        return not any(is_one_shot(value) or _is_channel(value) for _, value in self._values)


def _is_channel(value: Any) -> bool:
    """A queue, a socket, a subprocess, or a prepared loader, which talks to the other ranks."""
    return any(hasattr(type(value), method) for method in ("get_nowait", "recv", "communicate", "total_batch_size"))


def _is_file_list(name: str, value: Any) -> bool:
    if not issubclass(type(value), (list, tuple)) or not value:
        return False
    first = value[0]
    if isinstance(first, str):
        return bool(_FILE_LIST.search(name) or _FILE_NAME.fullmatch(first[:1024]))
    return isinstance(first, os.PathLike)


def _is_library(module: Any) -> bool:
    package = str(module).partition(".")[0]
    return package in _LIBRARIES or any(package == library.package for library in SEALED_LIBRARIES)


def _is_scripts_function(value: Any) -> bool:
    return type(value) is FunctionType and not _is_library(value.__module__)


def _names_in(code: CodeType) -> Iterator[str]:
    """With its strings, which may name an environment variable."""
    for each in codes_in(code):
        yield from (*each.co_names, *each.co_freevars)
        yield from (text for text in each.co_consts if isinstance(text, str) and text.isidentifier())


def _names_of(values: Iterable[Named]) -> set[str]:
    return {name for _, value in values if _is_scripts_function(value) for name in _names_in(value.__code__)}


def _reachable(root: Any, skip: Any, without: Collection[str] = ()) -> list[Named]:
    """Nearest first. A value comes once for each name that it has."""

    def children_of(part: Part) -> Iterator[Part]:
        if part.value is skip:
            return
        for key, child in _children(part.value).items():
            name = key if isinstance(key, str) else part.path
            if name not in without and not isinstance(child, ModuleType):
                yield Part(name, child)

    return [(name, value) for name, value, _ in walk(root, children_of, _MOST_OBJECTS, repeats=True)]


def _children(value: Any) -> dict[Any, Any]:
    """Those with a number for a key go by the name of `value`."""
    kind = type(value)
    if issubclass(kind, (list, tuple, dict)):
        if len(value) > _MOST_ENTRIES:
            return {}
        return dict(value.items() if issubclass(kind, dict) else enumerate(value))
    if kind is functools.partial:
        return {0: value.func, 1: value.args, **value.keywords}
    if kind in (MethodType, staticmethod, classmethod):
        return {0: value.__func__, 1: getattr(value, "__self__", None)}
    if kind is property:
        return {0: value.fget}
    if _is_scripts_function(value):
        return _variables_of(value)
    if issubclass(kind, type):
        return {} if _is_library(value.__module__) else {0: value.__bases__, **vars(value)}
    return {0: kind, **getattr(value, "__dict__", {})} if _is_worth_a_look(kind) else {}


def _is_worth_a_look(kind: type) -> bool:
    if library := library_of(kind):
        return not kind.__module__.startswith(library.data_module)
    if issubclass(kind, (Dataset, Sampler, SimpleNamespace, argparse.Namespace)):
        return True
    return not _is_library(kind.__module__)


def _variables_of(function: FunctionType) -> dict[str, Any]:
    """The globals that it names, and its closure."""
    code = function.__code__
    variables = {name: function.__globals__[name] for name in _names_in(code) if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has not been assigned yet.
            variables[name] = cell.cell_contents
    return variables
