"""The state that samplers, datasets and collators keep in their attributes without declaring it.

That is their own random generators, and the counters and lists that they change as they go. Only what differs from
the time of `prepare` is captured, so settings stay out of checkpoints and may change between runs.
"""

import functools
import logging
import math
import pickle
import random
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from . import rng

_DEPTH, _MOST_OBJECTS, _MOST_CHILDREN = 4, 500, 64
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_GLOBAL_GENERATORS = (torch.default_generator, random.getstate.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
_OPAQUE = (type, types.ModuleType, types.FunctionType, logging.Logger, torch.Tensor, *_GENERATORS)
_LEAVES = frozenset({type(None), bool, int, float, str, bytes, range})
# What a sampler may point back to. These restore themselves, and must not be wound back with it.
_PARTS_OF_THE_RUN = frozenset(
    {
        "Accelerator",
        "AcceleratorState",
        "PartialState",
        "GradientState",
        "AcceleratedScheduler",
        "Optimizer",
        "LRScheduler",
    }
    | {"Trainer", "TrainerState", "TrainerControl", "TrainingArguments", "PreTrainedModel", "DistributedDataParallel"}
)
_ABSENT = object()


@functools.cache
def _is_opaque(kind: type) -> bool:
    names = {base.__name__ for base in kind.__mro__}
    is_ours = any(base.__module__.startswith("accelerate_dl_patch.loaders") for base in kind.__mro__)
    return issubclass(kind, _OPAQUE) or is_ours or not names.isdisjoint(_PARTS_OF_THE_RUN)


def reachable(root: Any, skip: Any = None, most_depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """The objects near `root`, nearest first, each with a path that is the same in every process."""
    seen = {id(skip)}
    queue = deque([("", root, 0)])
    while queue and len(seen) < _MOST_OBJECTS:
        path, node, depth = queue.popleft()
        if type(node) in _LEAVES or id(node) in seen or _is_opaque(type(node)):  # type: ignore[arg-type]
            continue
        children: dict[Any, Any]
        if isinstance(node, (list, tuple, dict)):
            if len(node) <= _MOST_CHILDREN:
                children = node if isinstance(node, dict) else dict(enumerate(node))
                queue.extend((f"{path}[{key}]", child, depth) for key, child in children.items())
                seen.add(id(node))
            continue
        if isinstance(node, functools.partial):
            children = {"func": node.func, "args": node.args, "keywords": node.keywords}
        elif isinstance(node, types.MethodType):
            children = {"self": node.__self__}
        elif hasattr(node, "__dict__"):
            yield path, node
            children = vars(node)
        else:
            continue
        seen.add(id(node))
        if depth < most_depth and not type(node).__module__.startswith("datasets."):
            queue.extend((f"{path}.{name}", child, depth + 1) for name, child in children.items())


def _is_generator_slot(name: str, value: Any) -> bool:
    if value is None:
        return name == "generator"  # filled in later by Accelerate, or by transformers' collators
    own = issubclass(type(value), _GENERATORS) and not isinstance(value, random.SystemRandom)
    return own and not any(value is shared for shared in _GLOBAL_GENERATORS)


def _generator_state(generator: Any) -> tuple[str, Any]:
    if isinstance(generator, torch.Generator):
        return "torch", rng.generator_bytes(generator)
    if isinstance(generator, random.Random):
        return "python", generator.getstate()
    if isinstance(generator, np.random.Generator):
        return "numpy", generator.bit_generator.state
    return ("none", None) if generator is None else ("legacy", generator.get_state(legacy=False))


def _with_state(generator: Any, kind: str, state: Any) -> Any:
    """`generator` at `state`; a new one where the attribute is still empty."""
    if kind == "torch":
        return rng.set_generator(generator or torch.Generator(), state)
    if kind == "python":
        generator = generator or random.Random()
        generator.setstate(state)
    elif kind == "numpy":
        generator = generator or np.random.default_rng()
        generator.bit_generator.state = state
    elif kind == "legacy":
        generator = generator or np.random.RandomState()
        generator.set_state(state)
    return generator


def _is_data(value: Any, limit: float) -> bool:
    """Whether this is a number, or a collection of up to about `limit` numbers or strings."""
    if isinstance(value, (np.ndarray, torch.Tensor)):
        dense = type(value) is np.ndarray or (type(value) is torch.Tensor and value.is_cpu and not value.requires_grad)
        return dense and value.dtype != object and math.prod(value.shape) <= limit
    if isinstance(value, (list, tuple, deque, set, dict)):
        first = next(iter(value.values() if isinstance(value, dict) else value), 0)
        return len(value) <= limit and (isinstance(first, str) or _is_data(first, limit / max(len(value), 1)))
    # Flags are left out: most guard a file or connection that a new process has yet to open.
    return isinstance(value, (int, float, np.number)) and not isinstance(value, bool)


def _packed(value: Any) -> bytes | None:
    try:
        return pickle.dumps((True, value.numpy()) if isinstance(value, torch.Tensor) else (False, value))
    except Exception:
        return None


def _unpacked(packed: bytes) -> Any:
    was_tensor, value = pickle.loads(packed)
    return torch.from_numpy(value) if was_tensor else value


class Generators:
    """The generators near `root`, found once, so that capturing them after every batch is cheap."""

    def __init__(self, root: Any, skip: Any = None) -> None:
        self._owners = dict(reachable(root, skip))
        self.slots = [
            (path, name)
            for path, owner in self._owners.items()
            for name, value in vars(owner).items()
            if _is_generator_slot(name, value)
        ]

    def capture(self) -> dict[tuple[str, str], Any]:
        found = ((slot, vars(self._owners[slot[0]]).get(slot[1])) for slot in self.slots)
        return {slot: _generator_state(value) for slot, value in found if _is_generator_slot(slot[1], value)}

    def restore(self, states: dict[tuple[str, str], Any]) -> None:
        for (path, name), (kind, state) in states.items():
            if path in self._owners and (generator := _with_state(vars(self._owners[path]).get(name), kind, state)):
                vars(self._owners[path])[name] = generator

    def set_aside_unless_in(self, states: dict[tuple[str, str], Any]) -> list[tuple[Any, str, Any]]:
        """Empty the slots that were empty in `states`, and return what they held."""
        empty = [(self._owners[path], name) for path, name in self.slots if states.get((path, name)) == ("none", None)]
        held = [(owner, name, vars(owner)[name]) for owner, name in empty]
        for owner, name in empty:
            vars(owner)[name] = None
        return [slot for slot in held if slot[2] is not None]


class Drift:
    """How `root` has changed since this was made. Collections above `limit` elements count as constant."""

    def __init__(self, root: Any, skip: Any = None, limit: float = float("inf"), depth: int = _DEPTH) -> None:
        self._root, self._skip, self._limit, self._depth = root, skip, limit, depth
        self._baseline = {slot: _packed(value) for slot, _, value in self._attributes()}
        self._filled = {
            (path, name) for path, owner in self._owners() for name, v in vars(owner).items() if v is not None
        }

    @property
    def has_values(self) -> bool:
        return bool(self._baseline)

    def _owners(self) -> Iterator[tuple[str, Any]]:
        return reachable(self._root, self._skip, self._depth)

    def _attributes(self) -> Iterator[tuple[tuple[str, str], Any, Any]]:
        for path, owner in self._owners():
            module = type(owner).__module__
            limit = 0 if module.startswith("torch.") else self._limit  # torch's samplers never change their lists
            if not module.startswith("datasets."):
                for name, value in list(vars(owner).items()):
                    if value is not self._skip and (value is None or _is_data(value, limit)):
                        yield (path, name), owner, value

    def _opened_lazily(self, path: str, owner: Any) -> bool:
        """Whether it has gained a file or the like. What it gained with that must not come back without it."""
        gained = (value for name, value in vars(owner).items() if (path, name) not in self._filled)
        return any(not (type(v) in _LEAVES or isinstance(v, _GENERATORS) or _is_data(v, self._limit)) for v in gained)

    def generators(self) -> Generators:
        return Generators(self._root, self._skip)

    def values(self) -> dict[tuple[str, str], Any]:
        values = {}
        for slot, owner, value in self._attributes():
            if value is None or (slot not in self._filled and self._opened_lazily(slot[0], owner)):
                continue
            # A seed may have been drawn afresh by each run's constructor.
            if (packed := _packed(value)) and (packed != self._baseline.get(slot) or "seed" in slot[1]):
                values[slot] = _unpacked(packed)
        return values

    def capture(self) -> dict[str, Any]:
        return {"values": self.values(), "generators": self.generators().capture()}

    def _set_values(self, values: dict[tuple[str, str], Any]) -> None:
        owners = dict(self._owners()) if values else {}
        for (path, name), value in values.items():
            if path in owners and (packed := _packed(value)):
                vars(owners[path])[name] = _unpacked(packed)

    def restore_values(self, values: dict[tuple[str, str], Any]) -> None:
        for slot, owner, value in list(self._attributes()):
            baseline = self._baseline.get(slot, _ABSENT)
            if slot not in self._filled and self._opened_lazily(slot[0], owner):
                continue
            if baseline is _ABSENT and value is not None and not isinstance(value, (list, tuple, deque, set, dict)):
                del vars(owner)[slot[1]]
            elif isinstance(baseline, bytes) and baseline != _packed(value):
                vars(owner)[slot[1]] = _unpacked(baseline)
        self._set_values(values)

    def restore(self, state: dict[str, Any]) -> None:
        self.restore_values(state["values"])
        self.generators().restore(state["generators"])

    def redo_outside_changes(self, start: dict[tuple[str, str], Any], saved: dict[tuple[str, str], Any]) -> None:
        """After a replay from `start`: what that has not changed, the script had, as with loss-driven weights."""
        now = self.values() if saved else {}
        self._set_values({slot: v for slot, v in saved.items() if _packed(now.get(slot)) == _packed(start.get(slot))})
