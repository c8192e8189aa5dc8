"""The state that samplers, datasets and collators keep in their attributes without declaring it.

That is their own random generators, and the counters and lists that they change as they go. Only what differs from
the time of `prepare` is captured, so settings stay out of checkpoints and may change between runs.
"""

import math
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .generators import Generators, Slot, restore_generators, set_aside_newer_generators
from .nearby import DEPTH, GENERATORS, SCALARS, Owners, nearby

Values = dict[Slot, Any]

_COLLECTIONS = (list, tuple, deque, set, dict)


def _is_data(value: Any, limit: float) -> bool:
    """Whether this is a number, or a collection of up to about `limit` numbers or strings."""
    if isinstance(value, (int, float, np.number)):
        # Flags are left out: most guard a file or connection that a new process has yet to open.
        return not isinstance(value, bool)
    if isinstance(value, _COLLECTIONS):
        first = next(iter(value.values() if isinstance(value, dict) else value), 0)
        return len(value) <= limit and (isinstance(first, str) or _is_data(first, limit / max(len(value), 1)))
    dense = type(value) is np.ndarray or (type(value) is torch.Tensor and value.is_cpu and not value.requires_grad)
    return dense and value.dtype != object and math.prod(value.shape) <= limit


def _packed(value: Any) -> bytes | None:
    try:
        return pickle.dumps((True, value.numpy()) if isinstance(value, torch.Tensor) else (False, value))
    except Exception:
        return None


def _unpacked(packed: bytes) -> Any:
    was_tensor, value = pickle.loads(packed)
    return torch.from_numpy(value) if was_tensor else value


def _set_values(owners: Owners, values: Values) -> None:
    for (path, name), value in values.items():
        if path in owners and (packed := _packed(value)):
            owners[path].__dict__[name] = _unpacked(packed)


class Drift:
    """How `root` has changed since this was made. Collections above `limit` elements count as constant."""

    def __init__(self, root: Any, skip: Any = None, limit: float = math.inf, depth: int = DEPTH) -> None:
        self._root, self._skip, self._limit, self._depth = root, skip, limit, depth
        owners = self._owners()
        self._baseline = {slot: _packed(value) for slot, _, value in self._attributes(owners)}
        self._filled = {
            (path, name) for path, owner in owners.items() for name, value in vars(owner).items() if value is not None
        }

    @property
    def has_values(self) -> bool:
        return bool(self._baseline)

    def _owners(self) -> Owners:
        return nearby(self._root, self._skip, self._depth)

    def _attributes(self, owners: Owners) -> Iterator[tuple[Slot, Any, Any]]:
        for path, owner in owners.items():
            module = type(owner).__module__
            limit = 0 if module.startswith("torch.") else self._limit  # torch's samplers never change their lists
            if not module.startswith("datasets."):
                for name, value in list(vars(owner).items()):
                    if value is not self._skip and (value is None or _is_data(value, limit)):
                        yield (path, name), owner, value

    def _came_with_a_file(self, slot: Slot, owner: Any) -> bool:
        """Whether its owner gained it together with a file or the like, without which it must not come back."""
        if slot in self._filled:
            return False
        gained = (value for name, value in vars(owner).items() if (slot[0], name) not in self._filled)
        return any(not (type(v) in SCALARS or isinstance(v, GENERATORS) or _is_data(v, self._limit)) for v in gained)

    def values(self, owners: Owners | None = None) -> Values:
        values = {}
        for slot, owner, value in self._attributes(self._owners() if owners is None else owners):
            if value is None or self._came_with_a_file(slot, owner):
                continue
            # A seed may have been drawn afresh by each run's constructor.
            if (packed := _packed(value)) and (packed != self._baseline.get(slot) or "seed" in slot[1]):
                values[slot] = _unpacked(packed)
        return values

    def restore_values(self, values: Values, owners: Owners | None = None) -> None:
        owners = self._owners() if owners is None else owners
        for slot, owner, value in list(self._attributes(owners)):
            if self._came_with_a_file(slot, owner):
                continue
            if slot not in self._baseline and value is not None and not isinstance(value, _COLLECTIONS):
                del vars(owner)[slot[1]]
            elif (baseline := self._baseline.get(slot)) and baseline != _packed(value):
                vars(owner)[slot[1]] = _unpacked(baseline)
        _set_values(owners, values)

    def capture(self) -> dict[str, Any]:
        owners = self._owners()
        return {"values": self.values(owners), "generators": Generators(owners).capture()}

    def restore(self, state: dict[str, Any]) -> None:
        owners = self._owners()
        self.restore_values(state["values"], owners)
        restore_generators(owners, state["generators"])

    def rewind(self, start: dict[str, Any]) -> tuple[Values, list[tuple[Any, str, Any]]]:
        """Go back to `start` for a replay. Returns the present values, and the generators that were not there yet."""
        owners = self._owners()
        present = self.values(owners)
        self.restore_values(start["values"], owners)
        restore_generators(owners, start["generators"])
        return present, set_aside_newer_generators(owners, start["generators"])

    def redo_outside_changes(self, start: Values, saved: Values) -> None:
        """After a replay from `start`: what that has not changed, the script had, as with loss-driven weights."""
        if changed := [slot for slot, value in saved.items() if _packed(value) != _packed(start.get(slot))]:
            owners = self._owners()
            now = self.values(owners)
            _set_values(
                owners, {slot: saved[slot] for slot in changed if _packed(now.get(slot)) == _packed(start.get(slot))}
            )
