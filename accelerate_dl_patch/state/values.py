"""One attribute of a script's object: measuring its value, seeing how that has changed, and putting one back in place.

An attribute may be the training data itself, so nothing here reads or copies more than `MOST_BYTES` of it.
"""

import math
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch

from .generators import EPOCH, is_drawn, is_generator
from .handles import Numbers, is_handle
from .snapshot import Snapshot
from .walk import SCALARS, Slot, attributes_of, delete_attribute, is_stage, set_attribute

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
_GLANCED_AT = 16  # entries of a collection
_LONGEST_LIST = 1_000_000  # whose order is kept; as a permutation it fills `MOST_BYTES`
_DELETED = object()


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
        return Measure(math.inf, zlib.crc32(_sample_of(array, _SAMPLE)))
    size = array.nbytes if array is value else value.untyped_storage().nbytes()  # Pickle copies all behind a view.
    return Measure(size, zlib.crc32(array.tobytes()))


def _first_of(entries: Iterable[Any], count: int | None) -> list[Any]:
    try:
        return list(islice(entries, count))
    except RuntimeError:  # A thread of the object's own has just changed them.
        return []


def _sample_of(array: np.ndarray, count: int) -> bytes:
    """About `count` entries, spread evenly."""
    return array.flat[:: max(array.size // count, 1)].tobytes()


def _measure_collection(value: Any, limit: Limit, depth: int) -> Measure:
    fits = len(value) * (limit.per_entry if isinstance(value, dict) else _NUMBER_BYTES[int]) <= limit.room
    entries = _first_of(value.items() if isinstance(value, dict) else value, None if fits else _SAMPLE)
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


def mark_of(value: Any) -> Any:
    """Something small that changes with a value. It is taken twice per batch, and may miss a change."""
    kind = type(value)
    if kind in BUILT_IN_COLLECTIONS:
        entries = _first_of(value.values() if isinstance(value, dict) else value, _GLANCED_AT)
        is_flat = SCALARS.issuperset(map(type, entries))
        return id(value), len(value), *(entries if is_flat else map(id, entries))
    if kind is np.ndarray:
        return id(value), _sample_of(value, _GLANCED_AT)
    if kind is torch.Tensor and not value.is_inference():
        return id(value), value._version  # noqa: SLF001  It counts the changes in place.
    return value.tobytes() if issubclass(kind, np.number) else id(value)


def _is_same_order(before: Sequence[Any], now: Any) -> bool:
    return isinstance(now, list) and len(now) == len(before) and all(map(is_, before, now))


def _permutation(before: Sequence[Any], now: Any) -> np.ndarray | None:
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


def _put(owner: Any, name: str, value: Any) -> None:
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


def _hides_its_place(value: Any) -> bool:
    """An iterator that is written in C, or a Python generator. Nothing shows whether it has moved."""
    return isinstance(value, Iterator) and not attributes_of(value) and not is_handle(value)


class Initial(NamedTuple):
    """What an attribute held at `prepare`."""

    measure: Measure
    copy: Snapshot | None  # None if it is too large
    entries: tuple[Any, ...]  # of a list, to see a shuffle by
    is_flat: bool  # whether those entries cannot change
    is_blank: bool  # whether it was None or empty, and so waited to be built
    is_drawn: bool  # whether it is a seed that the next run will not have


class Change(NamedTuple):
    attribute: "Tracked"
    value: Any
    measure: Measure
    order: np.ndarray | None = None  # if it is a list that was only reordered


class Tracked:
    """All that is known of one attribute."""

    def __init__(self, slot: Slot, owner: Any, stage: str, limit: Limit) -> None:
        self.slot = slot
        self.path, self.name = slot
        self.owner = owner
        self.stage = stage  # the path of the stage that it is saved with
        self._limit = limit
        self.initial: Initial | None = None  # None if it did not exist then
        self.numbers = Numbers.NONE
        # Who has been seen to change it:
        self.by_reading = False
        self.by_script = False

    @property
    def value(self) -> Any:
        return attributes_of(self.owner).get(self.name, _DELETED)

    @property
    def is_only_the_scripts(self) -> bool:
        return self.by_script and not self.by_reading

    @property
    def is_state(self) -> bool:
        """What the script alone changes in a part that is no stage, such as `args`, is for the script to look after."""
        return not self.is_only_the_scripts or is_stage(self.owner)

    @property
    def is_told_again(self) -> bool:
        """Whether it is the epoch, which the loader tells its owner before each pass."""
        return self.name == EPOCH and hasattr(self.owner, "set_epoch")

    @property
    def is_lazy(self) -> bool:
        if self.initial is not None:
            return self.initial.is_blank
        default = getattr(type(self.owner), self.name, None)
        return default is None or hasattr(default, "__get__")  # An empty slot, or a cached property.

    def note_initial(self, room: float) -> float:
        """Take its value for the one that its object was built with. Returns the `room` that is left for copies."""
        value = self.value
        measured = measure(value, self._limit)
        fits = measured.size <= room
        is_short_list = type(value) is list and len(value) <= _LONGEST_LIST
        entries = tuple(value) if is_short_list and self._limit == FOR_EACH_PASS else ()
        is_flat = bool(entries) and set(map(type, entries)) <= SCALARS
        is_blank = value is None or (isinstance(value, COLLECTIONS) and not value)
        self.initial = Initial(measured, Snapshot(value) if fits else None, entries, is_flat, is_blank, is_drawn(value))
        return room - measured.size if fits else room

    @property
    def initial_checksum(self) -> int:
        """0 if what it began with says nothing about what the script wants."""
        return 0 if self.initial is None or self.initial.is_blank else self.initial.measure.checksum

    def began_otherwise(self, saved_checksum: int) -> bool:
        if self.initial is None or self.initial.is_drawn:
            return False
        checksums = {self.initial_checksum, saved_checksum}
        return len(checksums) == 2 and 0 not in checksums

    def measure(self) -> Measure:
        value = self.value
        if self.initial is not None and self.initial.is_flat and _is_same_order(self.initial.entries, value):
            return self.initial.measure
        return measure(value, self._limit)

    def change(self, was_read: bool) -> Change | None:
        """Since `prepare`. `was_read` says whether a pass has begun since then."""
        value, initial = self.value, self.initial
        if initial is None:
            return None if value is _DELETED else Change(self, value, self.measure())
        if initial.entries and (initial.is_flat or self._are_entries_as_before(initial)):
            if _is_same_order(initial.entries, value):
                return None
            if (order := _permutation(initial.entries, value)) is not None:
                return Change(self, value, Measure(order.nbytes, 0), order)
        measured = measure(value, self._limit)
        if measured.checksum != initial.measure.checksum or initial.is_drawn:
            return Change(self, value, measured)
        may_differ = self.by_reading or self.by_script or (was_read and _hides_its_place(value))
        return Change(self, value, measured) if may_differ and math.isinf(measured.size) else None

    def _are_entries_as_before(self, initial: Initial) -> bool:
        return measure(list(initial.entries), self._limit).checksum == initial.measure.checksum

    def put(self, value: Any) -> None:
        _put(self.owner, self.name, Snapshot(value).thaw())
        self.numbers = self.numbers.after(value, open_before=None)

    def put_order(self, order: np.ndarray) -> None:
        entries = self.initial.entries if self.initial else ()
        if len(entries) == len(order):
            _put(self.owner, self.name, list(map(entries.__getitem__, order.tolist())))

    def can_undo(self, change: Change) -> bool:
        if self.initial is None or self.initial.is_flat or change.order is not None:
            return True
        return self.initial.copy is not None and self.initial.copy.is_whole

    def undo(self, change: Change) -> None:
        if self.initial is None:
            delete_attribute(self.owner, self.name)
        elif self.initial.is_flat or change.order is not None:
            _put(self.owner, self.name, list(self.initial.entries))
        elif self.initial.copy is not None and self.initial.copy.is_whole:
            _put(self.owner, self.name, self.initial.copy.thaw())
        self.numbers = self.numbers.after(None, open_before=None)
