"""What reading has opened: files, connections and bare descriptors. They mean nothing in another process.

A descriptor is an integer like any other. It shows in that the file of that number was opened while the loader read,
and that the attribute has never held a number of which this is not true.
"""

import os
import types
from contextlib import suppress
from typing import Any

from .walk import Slot

_MOST_IN_A_COLLECTION = 4096


def is_handle(value: Any) -> bool:
    """A Python generator can be closed too, but it is a place in the data."""
    kind = type(value)
    return hasattr(kind, "close") and kind is not types.GeneratorType


def _file_at(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except (OSError, OverflowError):
        return None
    return status.st_dev, status.st_ino


def _open_files() -> dict[int, tuple[int, int] | None]:
    descriptors = list(range(256))  # for a system that does not list them
    with suppress(OSError):
        descriptors = list(map(int, os.listdir("/dev/fd")))
    return {descriptor: _file_at(descriptor) for descriptor in descriptors}


def _numbers_in(value: Any) -> list[int]:
    """Without zero and the negative ones, which stand for a closed file."""
    entries: Any = [value]
    if isinstance(value, (list, tuple, dict)) and len(value) <= _MOST_IN_A_COLLECTION:
        entries = value.values() if isinstance(value, dict) else value
    return [entry for entry in list(entries) if type(entry) is int and entry > 0]


class Descriptors:
    """The attributes that hold one, or a collection of them."""

    def __init__(self) -> None:
        self.slots: set[Slot] = set()
        self._other_numbers: set[Slot] = set()
        self._before = _open_files()

    def begin_reading(self) -> None:
        self._before = _open_files()

    def note_restored(self, slot: Slot, value: Any) -> None:
        """A checkpoint holds no descriptor."""
        self.slots.discard(slot)
        if _numbers_in(value):
            self._other_numbers.add(slot)

    def note(self, slot: Slot, value: Any) -> None:
        """Reading has given an attribute this value."""
        if slot in self._other_numbers:
            return
        numbers = _numbers_in(value)
        before = {} if slot in self.slots else self._before  # Some of them may be from an earlier pass.
        if not numbers:
            self.slots.discard(slot)
        elif all(_file_at(number) not in (None, before.get(number)) for number in numbers):
            self.slots.add(slot)
        else:
            self.slots.discard(slot)
            self._other_numbers.add(slot)
