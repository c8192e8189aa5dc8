"""Finding the objects that a sampler, dataset or collator is made of."""

import functools
import logging
import random
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

Owners = dict[str, Any]  # objects with attributes, each under a path that is the same in every process

DEPTH = 4
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
SCALARS = frozenset({type(None), bool, int, float, str, bytes, range})

_MOST_OBJECTS, _MOST_CHILDREN = 500, 64
_OPAQUE = (type, types.ModuleType, types.FunctionType, logging.Logger, torch.Tensor, *GENERATORS)
_PLUMBING = frozenset({"multiprocessing", "threading", "queue", "concurrent"})  # Their numbers belong to one process.
# What a sampler may point back to. These restore themselves, and must not be wound back with it.
_PARTS_OF_THE_RUN = frozenset(
    {"Accelerator", "AcceleratorState", "PartialState", "GradientState", "AcceleratedScheduler"}
    | {"Optimizer", "LRScheduler", "PreTrainedModel", "DistributedDataParallel"}
    | {"Trainer", "TrainerState", "TrainerControl", "TrainingArguments"}
)


@functools.cache
def _is_opaque(kind: type) -> bool:
    names = {base.__name__ for base in kind.__mro__}
    is_ours = any(base.__module__.startswith("accelerate_dl_patch.loaders") for base in kind.__mro__)
    is_plumbing = kind.__module__.partition(".")[0] in _PLUMBING or "_BaseDataLoaderIter" in names
    return issubclass(kind, _OPAQUE) or is_ours or is_plumbing or not names.isdisjoint(_PARTS_OF_THE_RUN)


def nearby(root: Any, skip: Any = None, most_depth: int = DEPTH) -> Owners:
    """`root` and what its attributes lead to, nearest first. Containers are looked into, and are no level."""
    found, seen = {}, {id(skip)}
    queue = deque([("", root, 0)])
    while queue and len(seen) < _MOST_OBJECTS:
        path, node, depth = queue.popleft()
        if id(node) in seen or _is_opaque(type(node)):  # type: ignore[arg-type]
            continue
        children: Iterable[tuple[Any, Any]]
        if isinstance(node, (list, tuple, dict)):
            if len(node) <= _MOST_CHILDREN:
                children = node.items() if isinstance(node, dict) else enumerate(node)
                queue += [(f"{path}[{key}]", child, depth) for key, child in children if type(child) not in SCALARS]
                seen.add(id(node))
            continue
        if isinstance(node, functools.partial):
            children = [("func", node.func), ("args", node.args), ("keywords", node.keywords)]
        elif isinstance(node, types.MethodType):
            children = [("self", node.__self__)]
        elif hasattr(node, "__dict__"):
            found[path], children = node, vars(node).items()
        else:
            continue
        seen.add(id(node))
        if depth < most_depth and not type(node).__module__.startswith("datasets."):
            queue += [(f"{path}.{name}", child, depth + 1) for name, child in children if type(child) not in SCALARS]
    return found
