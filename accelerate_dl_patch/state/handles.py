"""What reading has opened: files, connections and bare descriptors. They mean nothing in another process.

A descriptor is an integer like any other. It shows in that the file of that number was opened while the loader read,
and that the attribute has never held a number of which this is not true.
"""

import os
import types
from contextlib import suppress
from enum import Enum, auto
from typing import Any

OpenFiles = dict[int, tuple[int, int] | None]  # the device and inode behind each descriptor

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


def open_files() -> OpenFiles:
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


class Numbers(Enum):
    """What the integers in an attribute are."""

    NONE = auto()
    DESCRIPTORS = auto()
    OTHER = auto()  # for good

    def after(self, value: Any, open_before: OpenFiles | None) -> "Numbers":
        """Once the attribute has got `value`. `open_before` is None if no file can have been opened for it."""
        if self is Numbers.OTHER:
            return self
        numbers = _numbers_in(value)
        if not numbers:
            return Numbers.NONE
        if open_before is None:
            return Numbers.OTHER
        old = {} if self is Numbers.DESCRIPTORS else open_before  # Some of them may be from an earlier pass.
        are_new_files = all(_file_at(number) not in (None, old.get(number)) for number in numbers)
        return Numbers.DESCRIPTORS if are_new_files else Numbers.OTHER
