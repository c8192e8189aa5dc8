"""The value of one attribute: measuring it, seeing that a list was only reordered, and putting it back in place.

An attribute may be the training data itself, so nothing here reads or copies more than `MOST_BYTES` of it.
"""

import math
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import islice
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch

from .generators import is_generator
from .walk import SCALARS, attributes_of, set_attribute

MOST_BYTES = 4_000_000  # A checkpoint holds attributes twice: as of the epoch's start, and as of the save.
COLLECTIONS = (list, tuple, deque, set, dict)
BUILT_IN_COLLECTIONS = frozenset({*COLLECTIONS, Counter, OrderedDict, defaultdict})
ARRAYS = (np.ndarray, torch.Tensor)
MUTABLE = (list, deque, set, dict, *ARRAYS)

_STORABLE = SCALARS | BUILT_IN_COLLECTIONS
_SAMPLE = 256  # entries of a value that is too large, by which a change is still noticed
_NUMBER_BYTES = {int: 4, float: 9}
_GENERATOR_BYTES = 5000
_MOST_DECIMAL_BITS = 14_000  # Python refuses to write a longer integer in decimal.
_DEEPEST = 8  # which also ends a cycle


class Limit(NamedTuple):
    """How much of some objects' attributes is saved."""

    room: float  # in bytes
    per_entry: int  # the bytes that count for each entry of a collection, unless all of them are numbers


FOR_EACH_PASS = Limit(MOST_BYTES, 4)
FOR_EACH_BATCH = Limit(256_000, 1000)  # Entries take far longer to copy than the bytes of an array.


class Measure(NamedTuple):
    size: float  # roughly its bytes in a checkpoint; infinite if it is too large, or cannot be looked into
    checksum: int  # equal in any process for equal values; 0 if it cannot be looked into
    has_text: bool = False
    is_storable: bool = True  # False if a checkpoint could not rebuild one of its classes


def measure(value: Any, limit: Limit = FOR_EACH_PASS, depth: int = 0) -> Measure:
    if isinstance(value, (np.number, np.bool_)):
        return Measure(8, zlib.crc32(repr(value).encode()))
    if isinstance(value, ARRAYS):
        return _measure_array(value, limit.room)
    if is_generator(value):  # What it draws is for `Generators` to follow.
        return Measure(_GENERATOR_BYTES, 1)
    if isinstance(value, (str, bytes)):
        measured = Measure(len(value), zlib.crc32(ascii(value[:MOST_BYTES]).encode()), has_text=True)
    elif type(value) is int and value.bit_length() > _MOST_DECIMAL_BITS:
        measured = Measure(value.bit_length() / 4, zlib.crc32(hex(value).encode()))
    elif value is None or isinstance(value, (int, float, range)):
        measured = Measure(8, zlib.crc32(repr(value).encode()))
    elif isinstance(value, COLLECTIONS) and depth < _DEEPEST:
        measured = _measure_collection(value, limit, depth)
    else:
        return Measure(math.inf, 0)
    return measured if type(value) in _STORABLE else measured._replace(is_storable=False)


def _measure_array(value: Any, room: float) -> Measure:
    try:
        array = value.numpy() if isinstance(value, torch.Tensor) else value
    except (TypeError, RuntimeError):  # It is on a device, takes part in autograd, or has a dtype that NumPy lacks.
        return Measure(math.inf, 0)
    if type(array) is not np.ndarray or array.dtype.hasobject:
        return Measure(math.inf, 0)
    if array.nbytes > room:
        return Measure(math.inf, zlib.crc32(sample_of(array, _SAMPLE)))
    size = array.nbytes if array is value else value.untyped_storage().nbytes()  # Pickle copies all behind a view.
    return Measure(size, zlib.crc32(array.tobytes()))


def first_of(entries: Iterable[Any], count: int | None) -> list[Any]:
    try:
        return list(islice(entries, count))
    except RuntimeError:  # A thread of the object's own has just changed them.
        return []


def sample_of(array: np.ndarray, count: int) -> bytes:
    """About `count` entries, spread evenly."""
    return array.flat[:: max(array.size // count, 1)].tobytes()


def _measure_collection(value: Any, limit: Limit, depth: int) -> Measure:
    fits = len(value) * (limit.per_entry if isinstance(value, dict) else _NUMBER_BYTES[int]) <= limit.room
    entries = first_of(value.items() if isinstance(value, dict) else value, None if fits else _SAMPLE)
    size = 0 if fits else math.inf
    if isinstance(value, set):  # Its order differs from process to process.
        entries.sort(key=repr)
    kinds = set(map(type, entries))
    if kinds <= _NUMBER_BYTES.keys():
        size += len(entries) * max(map(_NUMBER_BYTES.__getitem__, kinds), default=0)
        return Measure(size, zlib.crc32(repr(entries).encode(), len(value)))
    checksum = len(value)
    has_text = False
    is_storable = True
    for count, entry in enumerate(entries):
        if size > limit.room and count >= _SAMPLE:
            return Measure(math.inf, checksum, has_text)
        part = measure(entry, Limit(max(limit.room - size, _SAMPLE * 8), limit.per_entry), depth + 1)
        size += part.size + limit.per_entry
        checksum = zlib.crc32(part.checksum.to_bytes(4, "little"), checksum)
        has_text |= part.has_text
        is_storable &= part.is_storable
    return Measure(size, checksum, has_text, is_storable)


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


def put(owner: Any, name: str, value: Any) -> None:
    """Set an attribute, in place where possible, so that whoever else holds its value sees the change."""
    present: Any = attributes_of(owner).get(name)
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
        set_attribute(owner, name, value)


def _is_writable_like(present: Any, value: Any) -> bool:
    if not isinstance(present, ARRAYS) or type(value) is not type(present):
        return False
    writable = present.flags.writeable if isinstance(present, np.ndarray) else not present.requires_grad
    return writable and present.shape == value.shape and present.dtype == value.dtype
