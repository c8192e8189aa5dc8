"""Finding the objects that a sampler, dataset or collator is made of.

Scripts nest these freely, and no library lists their parts, so the patch follows attributes. Each part gets a path,
such as ".sampler.rngs[0]", which is the same in every process and so can name the part in a checkpoint. The walk is
bounded in depth and breadth, because some attributes lead to the data itself.
"""

import functools
import logging
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

Owners = dict[str, Any]  # objects that have attributes, by path
Slot = tuple[str, str]  # an owner's path, and the name of one of its attributes

DEPTH = 4
MOST_CHILDREN = 64  # A longer collection is data.
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
SCALARS = frozenset({type(None), bool, int, float, str, bytes, range})

_MOST_OBJECTS = 500
_OPAQUE = (type, types.ModuleType, types.FunctionType, logging.Logger, torch.Tensor, *GENERATORS)
_PLUMBING = frozenset({"multiprocessing", "threading", "queue", "concurrent"})  # Their numbers belong to one process.
# What a sampler may point back to. These restore themselves, and must not be wound back with it.
_PARTS_OF_THE_RUN = frozenset(
    {"Accelerator", "AcceleratorState", "PartialState", "GradientState", "AcceleratedScheduler"}
    | {"Optimizer", "LRScheduler", "PreTrainedModel", "DistributedDataParallel"}
    | {"Trainer", "TrainerState", "TrainerControl", "TrainingArguments", "_BaseDataLoaderIter"}
)


class Part(NamedTuple):
    path: str
    value: Any
    depth: int = 0


def walk(root: Any, children_of: Callable[[Part], Iterable[Part]]) -> Iterator[Part]:
    """`root` and all that `children_of` leads to, nearest first and each once."""
    seen: dict[int, Any] = {}  # Holding the values keeps their ids from being used again.
    queue = deque([Part("", root)])
    while queue:
        part = queue.popleft()
        if id(part.value) not in seen:
            seen[id(part.value)] = part.value
            yield part
            queue.extend(children_of(part))


def parts_of(root: Any, skip: Any = None, most_depth: int = DEPTH) -> Owners:
    """`root` and the objects that its attributes lead to, apart from `skip`."""

    def children_of(part: Part) -> Iterator[Part]:
        for child in _children(part, most_depth):
            kind: Any = type(child.value)
            if kind not in SCALARS and child.value is not skip and not _is_opaque(kind):
                yield child

    owners: Owners = {}
    if _is_opaque(type(root)):  # type: ignore[arg-type]
        return owners
    for count, (path, value, _) in enumerate(walk(root, children_of)):
        if count == _MOST_OBJECTS:
            break
        if hasattr(value, "__dict__") and not isinstance(value, _WITHOUT_OWN_STATE):
            owners[path] = value
    return owners


_WITHOUT_OWN_STATE = (list, tuple, dict, functools.partial, types.MethodType)


def entries_of(collection: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and values of a short list, tuple or dict. Anything else has none."""
    if not isinstance(collection, (list, tuple, dict)) or len(collection) > MOST_CHILDREN:
        return ()
    return collection.items() if isinstance(collection, dict) else enumerate(collection)


def _children(part: Part, most_depth: int) -> list[Part]:
    path, value, depth = part
    if isinstance(value, (list, tuple, dict)):  # A collection is no level of its own.
        return [Part(f"{path}[{key}]", child, depth) for key, child in entries_of(value)]
    if depth >= most_depth or type(value).__module__.startswith("datasets."):
        return []
    if isinstance(value, functools.partial):
        attributes = {"func": value.func, "args": value.args, "keywords": value.keywords}
    elif isinstance(value, types.MethodType):
        attributes = {"self": value.__self__}
    else:
        attributes = getattr(value, "__dict__", {})
    return [Part(f"{path}.{name}", child, depth + 1) for name, child in attributes.items()]


@functools.cache
def _is_opaque(kind: type) -> bool:
    if issubclass(kind, _OPAQUE) or kind.__module__.partition(".")[0] in _PLUMBING:
        return True
    return any(
        base.__name__ in _PARTS_OF_THE_RUN or base.__module__.startswith("accelerate_dl_patch.loaders")
        for base in kind.__mro__
    )
