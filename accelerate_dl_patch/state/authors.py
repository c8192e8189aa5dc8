"""Who has changed an attribute: the loader as it read, or the script between two reads.

The two take turns, so a glance at the attributes at each change of turn tells. It comes twice per batch, and so takes
in only the identity of each value and a few entries of a collection. A change that it misses has no known author.
"""

from typing import Any

import numpy as np
import torch

from .generators import EPOCH
from .handles import Descriptors
from .values import BUILT_IN_COLLECTIONS, first_of, sample_of
from .walk import SCALARS, Owners, Slot, own_attributes_of

_ENTRIES = 16


def _mark(value: Any) -> Any:
    """Something small that changes with a value."""
    kind = type(value)
    if kind in BUILT_IN_COLLECTIONS:
        entries = first_of(value.values() if isinstance(value, dict) else value, _ENTRIES)
        is_flat = SCALARS.issuperset(map(type, entries))
        return id(value), len(value), *(entries if is_flat else map(id, entries))
    if kind is np.ndarray:
        return id(value), sample_of(value, _ENTRIES)
    if kind is torch.Tensor and not value.is_inference():
        return id(value), value._version  # noqa: SLF001  It counts the changes in place.
    return value.tobytes() if issubclass(kind, np.number) else id(value)


def _glance(owner: Any) -> dict[str, Any]:
    return {name: value if type(value) in SCALARS else _mark(value) for name, value in own_attributes_of(owner).items()}


class Authors:
    def __init__(self, owners: Owners) -> None:
        self._owners = owners
        self._marks = {path: _glance(owner) for path, owner in owners.items()}
        self.is_reading = False  # whose turn it is
        self.by_reading: set[Slot] = set()
        self.by_script: set[Slot] = set()
        self.descriptors = Descriptors()
        # What the script has set lately, each with a copy once a pass has begun, because reading may change it too.
        self.kept: dict[Slot, Any] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.news()  # In a copy, every value has a new identity.

    def news(self) -> set[Slot]:
        """The attributes that have changed since the latest glance. They are put down to nobody."""
        changed: set[Slot] = set()
        for path, owner in self._owners.items():
            before = self._marks[path]
            now = self._marks[path] = _glance(owner)
            if now != before:
                changed.update((path, name) for name, _ in now.items() ^ before.items())
        return changed

    def look(self) -> set[Slot]:
        """Put the news down to whoever's turn it is. Returns the script's."""
        changed = self.news()
        if not changed:
            return changed
        if not self.is_reading:
            return self.note_as_the_scripts(changed)
        self.note_as_readings(changed)
        return set()

    def note_as_readings(self, changed: set[Slot]) -> None:
        self.by_reading |= changed
        for path, name in changed:
            self.descriptors.note((path, name), own_attributes_of(self._owners[path]).get(name))

    def note_as_the_scripts(self, changed: set[Slot]) -> set[Slot]:
        scripts = {slot for slot in changed if slot[1] != EPOCH}
        self.by_reading |= changed - scripts
        self.by_script |= scripts
        self.kept |= dict.fromkeys(scripts)
        return scripts

    @property
    def touched(self) -> set[Slot]:
        return self.by_reading | self.by_script

    def is_only_the_scripts(self, slot: Slot) -> bool:
        return slot in self.by_script and slot not in self.by_reading
