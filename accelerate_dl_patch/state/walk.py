"""Finding the objects that a sampler, dataset or collator is made of.

Scripts nest these freely, and no library lists their parts, so the patch follows attributes. Each part gets a path,
such as ".sampler.rngs[0]", which is the same in every process and so can name the part in a checkpoint. The walk is
bounded in depth and breadth, because some attributes lead to the data itself.
"""

import functools
import logging
import pathlib
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

Owners = dict[str, Any]  # objects that have attributes, by path
Slot = tuple[str, str]  # an owner's path, and the name of one of its attributes

SCALARS = frozenset({type(None), bool, int, float, str, bytes, range})
# What is no part of an object, and is not looked into. `generators.py` adds its types.
OPAQUE_TYPES: list[type] = [type, types.ModuleType, types.FunctionType, logging.Logger, pathlib.PurePath, torch.Tensor]

_DEEPEST = 4
_MOST_CHILDREN = 64  # A longer collection is data.
_MOST_OBJECTS = 500
_WITHOUT_OWN_STATE = (list, tuple, dict, types.MethodType)
_STAGE_METHODS = ("__iter__", "__next__", "__getitem__", "__call__")
_PLUMBING = frozenset({"multiprocessing", "threading", "queue", "concurrent"})  # Their numbers belong to one process.
# What a sampler may point back to. These restore themselves, and must not be wound back with it.
_PARTS_OF_THE_RUN = frozenset(
    {"Accelerator", "AcceleratorState", "PartialState", "GradientState", "AcceleratedScheduler"}
    | {"Optimizer", "LRScheduler", "PreTrainedModel", "DistributedDataParallel"}
    | {"Trainer", "TrainerState", "TrainerControl", "TrainingArguments", "_BaseDataLoaderIter"}
)


class SealedLibrary(NamedTuple):
    """A library whose objects are left to its integration. They are neither taken apart nor followed for changes."""

    package: str
    data_module: str  # whose classes hold only rows, and so show nothing of how these are read


SEALED_LIBRARIES: list[SealedLibrary] = []  # `integrations/` fills it.


def library_of(kind: type) -> SealedLibrary | None:
    return next((each for each in SEALED_LIBRARIES if kind.__module__.startswith(f"{each.package}.")), None)


# Walking


class Part(NamedTuple):
    path: str
    value: Any
    depth: int = 0


def walk(
    root: Any, children_of: Callable[[Part], Iterable[Part]], most: int = sys.maxsize, repeats: bool = False
) -> Iterator[Part]:
    """`root` and all that it leads to, nearest first.

    Args:
        root: Where to begin. Its path is empty.
        children_of: What a part leads to. It is called once for each object, after that has been yielded.
        most: How many different objects to yield at most.
        repeats: Whether an object is yielded for each way to it, and not only for the first.
    """
    seen = {id(root): root}  # Holding the values keeps their ids from being used again.
    queue = deque([(Part("", root), True)])
    while queue:
        part, is_first_way = queue.popleft()
        yield part
        for child in children_of(part) if is_first_way else ():
            if len(seen) >= most:
                break
            is_new = id(child.value) not in seen
            seen[id(child.value)] = child.value
            if is_new or repeats:
                queue.append((child, is_new))


def codes_in(code: types.CodeType) -> list[types.CodeType]:
    """A function's code, and that of its comprehensions and inner functions."""

    def inner(part: Part) -> Iterator[Part]:
        return (Part("", each) for each in part.value.co_consts if isinstance(each, types.CodeType))

    return [part.value for part in walk(code, inner)]


def parts_of(root: Any, skip: Callable[[Any], bool] = lambda _: False) -> Owners:
    """`root` and the objects that its attributes lead to, apart from those to `skip` and their own parts."""

    def is_part(value: Any) -> bool:
        return type(value) not in SCALARS and not _is_opaque(type(value)) and not skip(value)  # type: ignore[arg-type]

    def children_of(part: Part) -> Iterator[Part]:
        return (child for child in _children(part) if is_part(child.value))

    if not is_part(root):
        return {}
    return {path: value for path, value, _ in walk(root, children_of, _MOST_OBJECTS) if _has_attributes(value)}


def parts_from(whole: Any, module: str, name: str) -> list[Any]:
    """The objects of a library's class that a loader or a stream is made of."""
    parts = list(parts_of(whole).values())
    attributes = [value for part in parts for value in attributes_of(part).values()]
    for value in attributes:
        if isinstance(value, (list, tuple)) and value and isinstance(value[0], IterableDataset):
            parts += value  # `parts_of` takes a long list for data.
    found = {id(part): part for part in parts if derives_from(part, module, name)}
    return list(found.values())


def derives_from(thing: Any, module: str, name: str | None = None) -> bool:
    """Recognise a library's class without importing the library."""
    for kind in type(thing).__mro__:
        is_in_module = f"{kind.__module__}.".startswith(f"{module}.")
        if is_in_module and name in (None, kind.__name__):
            return True
    return False


def is_stage(value: Any) -> bool:
    """Whether it works as a sampler, dataset, transform or collator. Any other part only holds things for one."""
    works = any(name in vars(kind) for kind in type(value).__mro__ for name in _STAGE_METHODS)
    return works and not isinstance(value, Mapping)


def stage_of(path: str, owners: Owners) -> str:
    """The path of the nearest stage that a part belongs to, which may be the part itself. Else the part's own."""
    ends = [place for place, letter in enumerate(path) if letter in ".["]
    nearest_first = [path, *(path[:end] for end in reversed(ends))]
    return next((each for each in nearest_first if each in owners and is_stage(owners[each])), path)


def entries_of(collection: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and values of a short list, tuple or dict. Anything else has none."""
    if not isinstance(collection, (list, tuple, dict)) or len(collection) > _MOST_CHILDREN:
        return ()
    return collection.items() if isinstance(collection, dict) else enumerate(collection)


def _children(part: Part) -> list[Part]:
    path, value, depth = part
    if isinstance(value, (list, tuple, dict)):  # A collection is no level of its own.
        return [Part(f"{path}[{key}]", child, depth) for key, child in entries_of(value)]
    if depth >= _DEEPEST or library_of(type(value)):
        return []
    if isinstance(value, functools.partial):
        attributes = {"func": value.func, "args": value.args, "keywords": value.keywords}
    elif isinstance(value, types.MethodType):
        attributes = {"self": value.__self__}
    else:
        attributes = attributes_of(value)
    return [Part(f"{path}.{name}", child, depth + 1) for name, child in attributes.items()]


@functools.cache
def _is_opaque(kind: type) -> bool:
    if issubclass(kind, tuple(OPAQUE_TYPES)) or kind.__module__.partition(".")[0] in _PLUMBING:
        return True
    return any(
        base.__name__ in _PARTS_OF_THE_RUN or base.__module__.startswith("accelerate_dl_patch.loaders")
        for base in kind.__mro__
    )


def _has_attributes(value: Any) -> bool:
    if isinstance(value, _WITHOUT_OWN_STATE):
        return False
    return hasattr(value, "__dict__") or bool(_slots_of(type(value)))  # type: ignore[arg-type]


# Reading and setting attributes


@functools.cache
def _slots_of(kind: type) -> dict[str, Any]:
    """The descriptors that `__slots__` has made in a class and its bases."""
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def attributes_of(owner: Any) -> dict[str, Any]:
    """A copy of what an object holds in its `__dict__` and its slots. No property runs."""
    if isinstance(owner, functools.partial):
        return dict(owner.keywords)
    attributes = dict(getattr(owner, "__dict__", ()))
    for name, slot in _slots_of(type(owner)).items():  # type: ignore[arg-type]
        with suppress(AttributeError):  # It is empty.
            attributes[name] = slot.__get__(owner)
    return attributes


def own_attributes_of(owner: Any) -> dict[str, Any]:
    """Without the books that torch keeps in a transform or a loader."""
    attributes = attributes_of(owner)
    for name in _torchs_names(type(owner)):  # type: ignore[arg-type]
        attributes.pop(name, None)
    return attributes


@functools.cache
def _torchs_names(kind: type) -> tuple[str, ...]:
    if issubclass(kind, torch.nn.Module):
        return tuple(vars(torch.nn.Module()))
    return ("_iterator", "_IterableDataset_len_called") if issubclass(kind, DataLoader) else ()


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Past any `__setattr__`, which the value has been through once already."""
    if slot := _slots_of(type(owner)).get(name):  # type: ignore[arg-type]
        slot.__set__(owner, value)
    elif hasattr(owner, "__dict__"):
        _namespace_of(owner)[name] = value


def delete_attribute(owner: Any, name: str) -> None:
    if slot := _slots_of(type(owner)).get(name):  # type: ignore[arg-type]
        slot.__delete__(owner)
    else:
        del _namespace_of(owner)[name]


def _namespace_of(owner: Any) -> dict[str, Any]:
    return owner.keywords if isinstance(owner, functools.partial) else vars(owner)
