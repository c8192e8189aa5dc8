"""The value of one attribute: measuring it, seeing that a list was only reordered, and putting it back in place.

An attribute may be the training data itself, so nothing here reads or copies more than `MOST_BYTES` of it.
"""

import math
import os
import zlib
from collections import deque
from collections.abc import Sequence
from itertools import islice
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch

MOST_BYTES = 4_000_000  # A checkpoint holds attributes twice: as of the epoch's start, and as of the save.
COLLECTIONS = (list, tuple, deque, set, dict)
ARRAYS = (np.ndarray, torch.Tensor)
MUTABLE = (list, deque, set, dict, *ARRAYS)

_SAMPLE = 256  # entries of a value that is too large, by which a change is still noticed
_NUMBER_BYTES = {int: 4, float: 9}
_DEEPEST = 8  # which also ends a cycle


class Measure(NamedTuple):
    size: float  # roughly its bytes in a checkpoint; infinite if it cannot be stored
    checksum: int  # equal in any process for equal values
    has_text: bool = False


def measure(value: Any, room: float = MOST_BYTES, depth: int = 0) -> Measure:
    if isinstance(value, (str, bytes)):
        return Measure(len(value), zlib.crc32(ascii(value[:MOST_BYTES]).encode()), has_text=True)
    if value is None or isinstance(value, (int, float, np.number)):
        return Measure(8, zlib.crc32(repr(value).encode()))
    if isinstance(value, ARRAYS):
        return _measure_array(value, room)
    if isinstance(value, COLLECTIONS) and depth < _DEEPEST:
        return _measure_collection(value, room, depth)
    return Measure(math.inf, 0)


def _measure_array(value: Any, room: float) -> Measure:
    try:
        array = value.numpy() if isinstance(value, torch.Tensor) else value
    except (TypeError, RuntimeError):  # It is on a device, takes part in autograd, or has a dtype that NumPy lacks.
        return Measure(math.inf, 0)
    if type(array) is not np.ndarray or array.dtype.hasobject:
        return Measure(math.inf, 0)
    if array.nbytes > room:
        return Measure(math.inf, zlib.crc32(array.flat[:: max(array.size // _SAMPLE, 1)].tobytes()))
    return Measure(array.nbytes, zlib.crc32(array.tobytes()))


def _measure_collection(value: Any, room: float, depth: int) -> Measure:
    fits = len(value) * _NUMBER_BYTES[int] <= room
    entries = list(islice(value.items() if isinstance(value, dict) else value, None if fits else _SAMPLE))
    size = 0 if fits else math.inf
    if isinstance(value, set):  # Its order differs from process to process.
        entries.sort(key=repr)
    kinds = set(map(type, entries))
    if kinds <= _NUMBER_BYTES.keys():
        size += len(entries) * max(map(_NUMBER_BYTES.__getitem__, kinds), default=0)
        return Measure(size, zlib.crc32(repr(entries).encode(), len(value)))
    checksum = len(value)
    has_text = False
    for count, entry in enumerate(entries):
        if size > room and count >= _SAMPLE:
            return Measure(math.inf, checksum, has_text)
        part = measure(entry, max(room - size, _SAMPLE * 8), depth + 1)
        size += part.size + 4
        checksum = zlib.crc32(part.checksum.to_bytes(4, "little"), checksum)
        has_text |= part.has_text
    return Measure(size, checksum, has_text)


def is_same_order(before: Sequence[Any], now: Any) -> bool:
    return isinstance(now, list) and len(now) == len(before) and all(map(is_, before, now))


def permutation(before: Sequence[Any], now: Any) -> np.ndarray | None:
    """For each entry of the list `now`, its place in `before`. None unless they hold the very same objects."""
    if not isinstance(now, list) or len(now) != len(before):
        return None
    old_ids = np.fromiter(map(id, before), np.int64, len(before))
    new_ids = np.fromiter(map(id, now), np.int64, len(now))
    old_order = old_ids.argsort(kind="stable").astype(np.int32)
    new_order = new_ids.argsort(kind="stable").astype(np.int32)
    if not np.array_equal(old_ids[old_order], new_ids[new_order]):
        return None
    places = np.empty(len(now), np.int32)
    places[new_order] = old_order
    return places


def is_open_descriptor(value: Any) -> bool:
    if type(value) is not int or not 2 < value < 2**31:  # The first three are always open.
        return False
    try:
        os.fstat(value)
    except OSError:
        return False
    return True


def put(owner: Any, name: str, value: Any) -> None:
    """Set an attribute, in place where possible, so that whoever else holds its value sees the change."""
    present = vars(owner).get(name)
    if isinstance(present, list) and isinstance(value, list):
        present[:] = value
    elif isinstance(present, (dict, set)) and type(value) is type(present):
        present.clear()
        present.update(value)
    elif isinstance(present, deque) and isinstance(value, deque):
        present.clear()
        present.extend(value)
    elif _is_writable_like(present, value):
        present[...] = value
    else:
        vars(owner)[name] = value


def _is_writable_like(present: Any, value: Any) -> bool:
    if not isinstance(present, ARRAYS) or type(value) is not type(present):
        return False
    writable = present.flags.writeable if isinstance(present, np.ndarray) else not present.requires_grad
    return writable and present.shape == value.shape and present.dtype == value.dtype
