"""Turning a position into plain values, and back.

A dataclass is stored as a dict under the names of its fields, and a named tuple as a tuple. Their type annotations
guide both ways. A dict with other keys than the fields is from an older format, and goes through `migrate.py`.
"""

import dataclasses
import types
import typing
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from ..errors import CheckpointError
from ..messages import warn_once
from ..state.snapshot import Snapshot
from . import migrate, states
from .codecs import checked
from .encoding import decode, encode
from .layout import INDEXED, STREAM, Layout
from .position import Position

T = TypeVar("T")
Convert = Callable[[Any], Any]

FORMAT = 4
_FORMAT_KEY = "accelerate_dl_patch_format"
_RANKS_KEY = "accelerate_dl_patch_ranks"  # only in memory
_BESIDE_THE_FIELDS = (_FORMAT_KEY, _RANKS_KEY, "_num_yielded", "_iterator_finished")

# Which of the records in `states.py` each `Layout.kind` has. None stands for any other library.
_RECORDS_OF_KIND = {
    INDEXED: (states.IndexedStart, states.IndexedCursor, states.IndexedCarryOver),
    STREAM: (states.StreamStart, states.StreamCursor, states.StreamCarryOver),
    None: (states.AdaptedHistory, states.AdaptedCursor),
}


def is_position(state: Any) -> bool:
    return isinstance(state, Mapping) and _FORMAT_KEY in state


def to_dict(position: Position) -> dict[str, Any]:
    """Values that `torch.load(weights_only=True)` accepts. What would not load is left out, with a warning."""
    try:
        stored = encode(as_plain(position))
    except CheckpointError as error:
        warn_once(f"{error} Until then a resume reads the epoch again from its top, and may differ.", any_rank=True)
        try:
            stored = encode(as_plain(position.replayable()))
        except CheckpointError:
            stored = encode(as_plain(dataclasses.replace(position.without_place(), carry_over=None)))
    # The last two are torchdata's names, which some scripts read.
    return {_FORMAT_KEY: FORMAT, **stored, "_num_yielded": position.step, "_iterator_finished": position.finished}


def from_dict(state: Mapping[str, Any]) -> Position:
    check_format(state[_FORMAT_KEY])
    try:
        fields = {key: value for key, value in state.items() if key not in _BESIDE_THE_FIELDS}
        kind = state["layout"] and state["layout"]["kind"]
        position: Position = _reader(Position, kind if kind in _RECORDS_OF_KIND else None)(decode(fields))
        if type(position.epoch) is not int or type(position.step) is not int or position.step < 0:
            raise ValueError(f"epoch {position.epoch!r}, step {position.step!r}")
    except Exception as error:
        raise CheckpointError(
            f"The loader's state is damaged ({type(error).__name__}: {error}). "
            "Pass what state_dict() returned, unchanged, or use an earlier checkpoint."
        ) from error
    return position


def layout_in(state: Mapping[str, Any]) -> Layout | None:
    return state["layout"] and as_record(decode(state["layout"]), Layout)


def of_ranks(states: Mapping[int, Mapping[str, Any]], rank: int) -> dict[str, Any]:
    """One state for `rank` to load, which brings along those of the other ranks that have saved."""
    return {**states.get(rank, states[min(states)]), _RANKS_KEY: (dict(states), rank)}


def ranks_in(state: Any) -> tuple[Mapping[int, Any], int]:
    """The arguments of `of_ranks`. Any other state is a single rank's."""
    return state[_RANKS_KEY] if is_position(state) and _RANKS_KEY in state else ({0: state}, 0)


def check_format(version: Any) -> None:
    if type(version) is not int or version > FORMAT:
        raise CheckpointError(
            f"The checkpoint has format {version}, newer than the {FORMAT} that this release reads. "
            "Upgrade accelerate_dl_patch."
        )


def freeze(record: Any) -> Snapshot:
    return Snapshot(as_plain(record))


def thaw(snapshot: Snapshot, kind: type[T]) -> T:
    return as_record(snapshot.thaw(), kind)


def as_plain(record: Any) -> Any:
    return _writer(type(record))(record)  # type: ignore[arg-type]


def as_record(plain: Any, kind: type[T]) -> T:
    return _reader(kind, None)(plain)  # type: ignore[arg-type]


def _is_named_tuple(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "_fields")


def _is_record(kind: Any) -> bool:
    return _is_named_tuple(kind) or dataclasses.is_dataclass(kind)


def _holds_records(hint: Any) -> bool:
    return _is_record(hint) or any(map(_holds_records, typing.get_args(hint)))


def _same(value: Any) -> Any:
    return value


def _write_nested(value: Any) -> Any:
    """A record, a tuple or a list of them, or None."""
    if type(value) in (tuple, list):
        return type(value)(map(_write_nested, value))
    return None if value is None else as_plain(value)


@cache
def _writer(kind: Any) -> Convert:
    hints = typing.get_type_hints(kind)
    fields = [(name, _write_nested if _holds_records(hint) else _same) for name, hint in hints.items()]
    if _is_named_tuple(kind):
        return lambda record: tuple(write(getattr(record, name)) for name, write in fields)
    return lambda record: {name: write(getattr(record, name)) for name, write in fields}


@cache
def _reader(hint: Any, source_kind: str | None) -> Convert:
    """What turns a stored value into one of type `hint`. `source_kind` chooses among the sources' records."""
    if not _holds_records(hint):
        return _same
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        options = [option for option in typing.get_args(hint) if option is not type(None)]
        (chosen,) = [option for option in options if len(options) == 1 or option in _RECORDS_OF_KIND[source_kind]]
        read_chosen = _reader(chosen, source_kind)
        return lambda value: None if value is None else read_chosen(value)
    if (sequence := typing.get_origin(hint)) in (tuple, list):
        read_entry = _reader(typing.get_args(hint)[0], source_kind)
        return lambda entries: sequence(map(read_entry, checked(entries, (tuple, list))))

    readers = {name: _reader(inner, source_kind) for name, inner in typing.get_type_hints(hint).items()}
    if _is_named_tuple(hint):
        return lambda entries: hint(*(read(entry) for read, entry in zip(readers.values(), entries, strict=False)))

    def read_dataclass(stored: Any) -> Any:
        if checked(stored, Mapping).keys() != readers.keys():
            stored = migrate.record(hint.__name__, stored)
        return hint(**{name: read(stored[name]) for name, read in readers.items() if name in stored})

    return read_dataclass
