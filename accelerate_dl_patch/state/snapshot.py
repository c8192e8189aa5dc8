"""Snapshots that nothing can change afterwards, and whose big parts cross a process boundary only once.

A snapshot is a pickle, because that is the quickest deep copy, and what a worker has to send anyway. A shuffle buffer
puts its contents into snapshots of their own. The states that contain those share them, so taking a state does not
copy the buffer again.
"""

import io
import pickle
import uuid
from collections.abc import Callable
from typing import Any

from ..errors import CheckpointError

Name = tuple[str, str]  # of a class or function: its module, and its name there


def _part(index: int) -> "Snapshot":
    raise AssertionError("only a name in a pickle; _Thawer resolves it")


_PART: Name = (__name__, _part.__name__)
# The classes that a plain pickle may name, beside Python's own. `integrations/` fills it. Each comes with a function
# that makes a stand-in for one use, so that a pickle cannot change the real class.
PLAIN_CLASSES: dict[Name, Callable[[], type]] = {}


class _Freezer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, keep_buffer: Callable[[pickle.PickleBuffer], None]) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL, buffer_callback=keep_buffer)
        self.parts: list[Snapshot] = []
        self.is_plain = True

    def reducer_override(self, value: Any) -> Any:
        """Pickle calls this for all but the built-in containers and scalars."""
        if type(value) is Snapshot:
            self.parts.append(value)
            return _part, (len(self.parts) - 1,)
        if self.is_plain:
            named = value if isinstance(value, type) or value is _part else type(value)
            self.is_plain = named is _part or (named.__module__, named.__name__) in PLAIN_CLASSES
        return NotImplemented


class _Thawer(pickle.Unpickler):
    """For a pickle that this process, or another of its job, has made."""

    parts: list["Snapshot"]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == _PART:
            return self.parts.__getitem__
        return super().find_class(module, name)


class _PlainThawer(_Thawer):
    """For a pickle that may come from a file. Its opcodes can set attributes on whatever this hands to it."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == _PART:
            return self.parts.__getitem__
        if (module, name) in PLAIN_CLASSES:
            return PLAIN_CLASSES[module, name]()
        raise pickle.UnpicklingError(f"it names {module}.{name}")


class Snapshot:
    """A value as it was when this was made. Copies share it, and so does a `Snapshot` that contains it."""

    def __init__(self, value: Any) -> None:
        self.key = uuid.uuid4().int
        self.problem = ""
        self.buffers: list[bytes] = []  # the memory of arrays and Arrow tables
        stream = io.BytesIO()
        freezer = _Freezer(stream, lambda buffer: self.buffers.append(bytes(buffer.raw())))
        try:
            freezer.dump(value)
        except Exception as error:  # A run that never saves must not fail over this.
            self.problem = f"{type(error).__name__}: {error}"
        self.pickled = stream.getvalue()
        self.parts: list[Any] = freezer.parts
        # A plain pickle calls no code when it is loaded, so it alone may go into a checkpoint as it is.
        self.is_plain = freezer.is_plain and not self.problem and not self.buffers

    @classmethod
    def of_plain_pickle(cls, pickled: bytes, parts: list["Snapshot"]) -> "Snapshot":
        """From a checkpoint. Thawing it refuses anything but plain values."""
        if type(pickled) is not bytes or type(parts) is not list or any(type(part) is not cls for part in parts):
            raise ValueError("a snapshot is made of bytes and other snapshots")
        snapshot = cls(None)
        snapshot.pickled = pickled
        snapshot.parts = parts
        return snapshot

    @classmethod
    def deferred(cls, make: Callable[[], Any]) -> "Snapshot":
        """Of what `make` returns, which nothing may change. It is pickled only if someone looks at it."""
        return _with_attributes({"_make": make})

    def __getattr__(self, name: str) -> Any:
        if "_make" not in vars(self):
            raise AttributeError(name)
        self._attributes()
        return getattr(self, name)

    def _attributes(self) -> dict[str, Any]:
        if make := vars(self).pop("_make", None):
            vars(self).update(vars(Snapshot(make())))
        return vars(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_attributes, (self._attributes(),)

    def __setstate__(self, state: object) -> None:
        """Pickle's only way to set an object's attributes. It would let a file clear `is_plain` on one of its parts."""
        raise pickle.UnpicklingError("it tries to change a snapshot")

    def __deepcopy__(self, memo: object) -> "Snapshot":
        return self

    @property
    def is_whole(self) -> bool:
        return not self.problem

    def equals(self, other: "Snapshot") -> bool:
        """May be false for equal values, but is never true for different ones."""
        return (self.pickled, self.buffers, self.parts) == (other.pickled, other.buffers, other.parts)

    def thaw(self, read_only: bool = False) -> Any:
        """A new copy of the value. With `read_only`, its arrays share the snapshot's memory."""
        if self.problem:
            raise CheckpointError(
                f"The state cannot be pickled ({self.problem}). "
                "Keep open files, locks and lambdas out of state_dict() and out of shuffle buffers."
            )
        buffers = self.buffers if read_only else map(bytearray, self.buffers)
        thawer = (_PlainThawer if self.is_plain else _Thawer)(io.BytesIO(self.pickled), buffers=buffers)
        thawer.parts = self.parts
        try:
            return thawer.load()
        except Exception as error:
            if not self.is_plain:
                raise
            raise CheckpointError(
                f"The checkpoint holds a state that cannot be loaded safely ({error}). Use another checkpoint."
            ) from error

    def without(self, known: "Snapshot | None") -> "Snapshot":
        """A copy to send to someone who has `known`: parts that they share are cut down to their keys."""
        return _cut_down(self, _all_parts(known))

    def rejoin(self, known: "Snapshot | None") -> "Snapshot":
        """Undo `without` at the receiving end."""
        return _fill_in(self, _all_parts(known))


def _with_attributes(attributes: dict[str, Any]) -> Snapshot:
    snapshot = object.__new__(Snapshot)
    vars(snapshot).update(attributes)
    return snapshot


def _all_parts(snapshot: Snapshot | None) -> dict[int, Snapshot]:
    found = {}
    for part in snapshot.parts if snapshot else ():
        found[part.key] = part
        if part.parts:
            found |= _all_parts(part)
    return found


def _cut_down(snapshot: Snapshot, known: dict[int, Snapshot]) -> Snapshot:
    slim = _with_attributes(snapshot._attributes())  # noqa: SLF001
    slim.parts = [part.key if part.key in known else _cut_down(part, known) for part in snapshot.parts]
    return slim


def _fill_in(snapshot: Snapshot, known: dict[int, Snapshot]) -> Snapshot:
    snapshot.parts = [known[part] if isinstance(part, int) else _fill_in(part, known) for part in snapshot.parts]
    return snapshot
