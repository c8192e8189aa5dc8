"""Some objects' attributes as they were at `prepare`: seeing what has become of them, and going back there."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from . import values
from .generators import is_drawn
from .handles import is_handle
from .snapshot import Snapshot
from .values import Limit, Measure, measure
from .walk import SCALARS, Owners, Slot, attributes_of, delete_attribute, own_attributes_of

_LONGEST_LIST = 1_000_000  # whose order is kept; as a permutation it fills `MOST_BYTES`
_DELETED = object()


@dataclass(frozen=True)
class _Start:
    measure: Measure
    copy: Snapshot | None  # None if it is too large
    entries: tuple[Any, ...]  # of a list, to see a shuffle by
    is_flat: bool  # whether those entries cannot change
    is_blank: bool  # whether it was None or empty, and so waited to be built
    is_drawn: bool  # whether it is a seed that the next run will not have


class Change(NamedTuple):
    value: Any
    measure: Measure
    order: np.ndarray | None = None  # if it is a list that was only reordered


def _hides_its_place(value: Any) -> bool:
    """An iterator that is written in C, or a Python generator. Nothing shows whether it has moved."""
    return isinstance(value, Iterator) and not attributes_of(value) and not is_handle(value)


class Baseline:
    def __init__(self, owners: Owners, limit: Limit) -> None:
        self._owners = owners
        self._limit = limit
        self._room = limit.room  # that is left for copies
        self._starts: dict[Slot, _Start] = {}
        self.start_from(self.slots())

    def slots(self) -> set[Slot]:
        """Those that there were, and those that there are."""
        present = {(path, name) for path, owner in self._owners.items() for name in own_attributes_of(owner)}
        return present | self._starts.keys()

    def value_of(self, slot: Slot) -> Any:
        return attributes_of(self._owners[slot[0]]).get(slot[1], _DELETED)

    def start_from(self, slots: Collection[Slot]) -> None:
        """Take their present values for those that the objects were built with."""
        for slot in sorted(slots):
            value = self.value_of(slot)
            measured = measure(value, self._limit)
            copy = None
            if measured.size <= self._room:
                copy = Snapshot(value)
                self._room -= measured.size
            keeps_order = self._limit == values.FOR_EACH_PASS and type(value) is list and len(value) <= _LONGEST_LIST
            entries = tuple(value) if keeps_order else ()
            is_flat = bool(entries) and set(map(type, entries)) <= SCALARS
            is_blank = value is None or (isinstance(value, values.COLLECTIONS) and not value)
            self._starts[slot] = _Start(measured, copy, entries, is_flat, is_blank, is_drawn(value))

    def _measure(self, slot: Slot, value: Any) -> Measure:
        start = self._starts.get(slot)
        if start is not None and start.is_flat and values.is_same_order(start.entries, value):
            return start.measure
        return measure(value, self._limit)

    def checksums(self, slots: Collection[Slot] | None = None) -> dict[Slot, int]:
        """Of the attributes as they are now."""
        slots = self.slots() if slots is None else slots
        return {slot: self._measure(slot, self.value_of(slot)).checksum for slot in slots}

    def start_of(self, slot: Slot) -> int | None:
        """The checksum of what this run began with. None if that says nothing about what the script wants."""
        start = self._starts.get(slot)
        if start is None or start.is_blank:
            return None
        return start.measure.checksum or None

    def began_otherwise(self, slot: Slot, saved_start: int | None) -> bool:
        start = self.start_of(slot)
        if start is None or not saved_start:
            return False
        return start != saved_start and not self._starts[slot].is_drawn

    def is_lazy(self, slot: Slot) -> bool:
        if slot in self._starts:
            return self._starts[slot].is_blank
        default = getattr(type(self._owners[slot[0]]), slot[1], None)
        return default is None or hasattr(default, "__get__")  # An empty slot, or a cached property.

    def settings_of(self, path: str, only_lists: bool) -> list[Slot]:
        """What an object was built with. Text is left out, because the same data may be in another folder."""
        starts = {slot: start for slot, start in self._starts.items() if slot[0] == path}
        return [slot for slot, start in starts.items() if start.entries or not (only_lists or start.measure.has_text)]

    def change_of(self, slot: Slot, was_touched: bool, was_read: bool) -> Change | None:
        """`was_touched` decides for a value that cannot be compared."""
        value = self.value_of(slot)
        start = self._starts.get(slot)
        if start is None:
            return None if value is _DELETED else Change(value, measure(value, self._limit))
        if start.entries and (order := self._reordering(start, value)) is not None:
            is_same = values.is_same_order(start.entries, value)
            return None if is_same else Change(value, Measure(order.nbytes, 0), order)
        measured = self._measure(slot, value)
        if measured.checksum != start.measure.checksum or start.is_drawn:
            return Change(value, measured)
        may_differ = was_touched or (was_read and _hides_its_place(value))
        return Change(value, measured) if may_differ and math.isinf(measured.size) else None

    def _reordering(self, start: _Start, value: Any) -> np.ndarray | None:
        if not start.is_flat and measure(list(start.entries), self._limit).checksum != start.measure.checksum:
            return None  # The entries themselves have changed.
        if values.is_same_order(start.entries, value):
            return np.empty(0, np.int32)
        return values.permutation(start.entries, value)

    def put(self, slot: Slot, value: Any) -> None:
        values.put(self._owners[slot[0]], slot[1], Snapshot(value).thaw())

    def put_order(self, slot: Slot, order: np.ndarray) -> None:
        entries = self._starts[slot].entries if slot in self._starts else ()
        if len(entries) == len(order):
            values.put(self._owners[slot[0]], slot[1], list(map(entries.__getitem__, order.tolist())))

    def can_reset(self, slot: Slot, change: Change) -> bool:
        start = self._starts.get(slot)
        if start is None or change.order is not None or start.is_flat:
            return True
        return start.copy is not None and start.copy.is_whole

    def reset(self, slot: Slot, change: Change) -> None:
        path, name = slot
        start = self._starts.get(slot)
        if start is None:
            delete_attribute(self._owners[path], name)
        elif change.order is not None or start.is_flat:
            values.put(self._owners[path], name, list(start.entries))
        elif start.copy is not None and start.copy.is_whole:
            values.put(self._owners[path], name, start.copy.thaw())
