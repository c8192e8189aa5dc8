"""One object's attributes as they were at `prepare`, and what has become of them since.

An object is saved whole or not at all, because half of it can be worse than none: the number of the shard that is
cached, without the cache. What it has built lazily, such as an open file, is left to be built again.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import values
from .generators import holds_generators, is_drawn_seed
from .ownership import is_shared_attribute
from .snapshot import Snapshot
from .values import Measure, measure

_LONGEST_LIST = 1_000_000  # whose order is kept; as a permutation it fills `MOST_BYTES`


@dataclass(frozen=True)
class _Attribute:
    measure: Measure
    original: Any  # only if it is shared, or if nothing but its identity shows a change
    copy: Snapshot | None  # None if it is too large, or shared
    entries: tuple[Any, ...] | None  # of a list, to see a shuffle by
    is_shared: bool
    is_blank: bool  # whether it was None or empty, and so waited to be built


@dataclass
class Changes:
    """What there is to save of one object, by the names of its attributes."""

    values: dict[str, Any] = field(default_factory=dict)
    orders: dict[str, np.ndarray] = field(default_factory=dict)  # of the lists that were only reordered
    size: float = 0
    lost: list[str] = field(default_factory=list)  # may be state, but cannot be saved


def stands_alone(name: str) -> bool:
    """Whether an attribute of this name means the same without the rest of its object."""
    return any(word in name for word in ("epoch", "pass", "seed"))


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.number)) and not isinstance(value, bool)


class Baseline:
    """With `numbers_only`, all other attributes count as settings that never change."""

    def __init__(self, owner: Any, numbers_only: bool, skip: Any, room: float) -> None:
        self.owner = owner
        self._numbers_only = numbers_only
        self._skip = skip
        self.size: float = 0  # of the copies
        self._attributes: dict[str, _Attribute] = {}
        for name in self._names():
            self._attributes[name] = self._note(name, room - self.size)
        self.has_numbers = any(is_number(vars(owner)[name]) for name in self._attributes)

    def _names(self) -> list[str]:
        """Flags are left out: most guard a file or a connection that a new process has yet to open."""
        attributes = vars(self.owner).items()
        if self._numbers_only:
            return [name for name, value in attributes if is_number(value)]
        return [
            name
            for name, value in attributes
            if not (isinstance(value, bool) or holds_generators(value) or (value is self._skip and value is not None))
        ]

    def _note(self, name: str, room: float) -> _Attribute:
        is_shared = is_shared_attribute(self.owner, name)  # before `value` is one more name for it
        value = vars(self.owner)[name]
        is_shared = is_shared and isinstance(value, values.MUTABLE)
        measured = measure(value)
        copy = None
        if measured.size <= room and not is_shared:
            copy = Snapshot(value)
            self.size += measured.size
        entries = tuple(value) if type(value) is list and len(value) <= _LONGEST_LIST else None
        is_blank = value is None or (isinstance(value, values.COLLECTIONS) and not value)
        original = value if is_shared or not measured.checksum else None
        return _Attribute(measured, original, copy, entries, is_shared, is_blank)

    def checksums(self) -> dict[str, int]:
        """Of the attributes as they are now."""
        return {name: measure(vars(self.owner)[name]).checksum for name in self._names()}

    def start_of(self, name: str) -> int | None:
        """The checksum of what this run began with. None if that says nothing about what the script wants."""
        before = self._attributes.get(name)
        if before is None or before.is_blank or name == "epoch":
            return None
        if before.copy is not None and "seed" in name and is_drawn_seed(name, before.copy.thaw()):
            return None
        return before.measure.checksum

    def settings_behind(self, changes: Changes) -> list[str]:
        """The attributes that `changes` mean something else without: themselves, and what a built list came from."""
        names = [*changes.values, *changes.orders]
        if any(not is_number(value) and self._is_lazy(name) for name, value in changes.values.items()):
            names += [name for name, before in self._attributes.items() if not before.measure.has_text]
        return names + [name for name, before in self._attributes.items() if names and before.entries]

    def _is_lazy(self, name: str) -> bool:
        if name in self._attributes:
            return self._attributes[name].is_blank
        return getattr(type(self.owner), name, None) is None

    def changes(self, room: float) -> Changes:
        changes = Changes()
        unsaved = []
        for name in self._names():
            if not self._add_change(name, changes, room):
                unsaved.append(name)
        if not unsaved:
            return changes
        alone = {name: value for name, value in changes.values.items() if stands_alone(name)}
        lost = [name for name in [*changes.values, *unsaved] if name not in alone and not self._is_lazy(name)]
        return Changes(alone, changes.orders, changes.size, lost)

    def _add_change(self, name: str, changes: Changes, room: float) -> bool:
        """Returns False if the attribute has changed in a way that cannot be saved."""
        value = vars(self.owner)[name]
        before = self._attributes.get(name)
        if before is not None and (order := self._reordering(before, value)) is not None:
            changes.orders[name] = order
            changes.size += order.nbytes
            return True
        if before is not None and before.is_shared and value is before.original:
            return True
        measured = measure(value)
        if before is not None and self._is_unchanged(before, value, measured) and not is_drawn_seed(name, value):
            return True
        if self._is_lazy(name) and (measured.has_text or values.is_open_descriptor(value)):
            return False
        if changes.size + measured.size > room:
            return False
        changes.values[name] = value if is_number(value) else Snapshot(value).thaw()
        changes.size += measured.size
        return True

    @staticmethod
    def _is_unchanged(before: _Attribute, value: Any, measured: Measure) -> bool:
        is_opaque = not measured.checksum  # Only its identity shows.
        return measured.checksum == before.measure.checksum and (not is_opaque or value is before.original)

    @staticmethod
    def _reordering(before: _Attribute, value: Any) -> np.ndarray | None:
        if not before.entries or values.is_same_order(before.entries, value):
            return None
        if measure(list(before.entries)).checksum != before.measure.checksum:  # The entries have changed too.
            return None
        return values.permutation(before.entries, value)

    def restore(self, changes: Changes, names: set[str]) -> None:
        """Bring the attributes in `names` to this baseline with `changes` on top."""
        for name in names:
            before = self._attributes.get(name)
            if name in changes.values:
                values.put(self.owner, name, Snapshot(changes.values[name]).thaw())
            elif name in changes.orders and before and len(before.entries or ()) == len(changes.orders[name]):
                values.put(self.owner, name, list(map(list(before.entries or ()).__getitem__, changes.orders[name])))
            elif name in vars(self.owner):
                self._reset(name, before)

    def _reset(self, name: str, before: _Attribute | None) -> None:
        value = vars(self.owner)[name]
        if before is None:
            del vars(self.owner)[name]
        elif self._reordering(before, value) is not None:
            values.put(self.owner, name, list(before.entries or ()))
        elif before.copy is not None and measure(value).checksum != before.measure.checksum:
            values.put(self.owner, name, before.copy.thaw())

    def restorable(self, changes: Changes) -> set[str]:
        """The attributes that a restore sets or resets. What this run could not have saved either is left alone."""
        present = self.changes(values.MOST_BYTES)
        return {*present.values, *present.orders, *changes.values, *changes.orders}
