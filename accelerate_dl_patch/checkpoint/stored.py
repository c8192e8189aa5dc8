"""The one place that knows the keys under which a position is stored.

A dataclass is stored as a dict and a named tuple as a tuple, guided by their type annotations. A key is the field's
name unless `_KEYS` says otherwise. A field that an older format lacks takes its default, which is the whole migration.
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
from . import states
from .codecs import checked
from .encoding import decode, encode
from .layout import INDEXED, STREAM, Layout
from .position import Position

T = TypeVar("T")
Convert = Callable[[Any], Any]

FORMAT = 4
_FORMAT_KEY = "accelerate_dl_patch_format"
_RANKS_KEY = "accelerate_dl_patch_ranks"  # only in memory
_KEYS = {
    "Position.carry_over": "carry",
    "Position.in_epoch": "under_way",
    "InEpoch.cursor": "place",
    "InEpoch.padding": "feed",
    "WorkerSnapshot.attributes": "drift",
    "IndexedStart.workers": "readers",
    "IndexedCursor.workers": "readers",
    "IndexedCursor.order_log": "order_tape",
    "IndexedCursor.read_log": "read_tape",
    "IndexedCarryOver.workers": "readers",
    "StreamCursor.workers": "readers",
    "StreamCursor.rng_log": "tape",
    "StreamCarryOver.workers": "readers",
    "AdaptedHistory.attributes": "drift",
    "AdaptedCursor.place": "mark",
    "AdaptedCursor.rng_log": "tape",
}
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
        kind = state["layout"] and state["layout"]["kind"]
        position: Position = _reader(Position, kind if kind in _RECORDS_OF_KIND else None)(decode(dict(state)))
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


def _fields(kind: Any) -> list[tuple[str, str, Any]]:
    """Each field's name, key and type."""
    hints = typing.get_type_hints(kind)
    return [(name, _KEYS.get(f"{kind.__name__}.{name}", name), hint) for name, hint in hints.items()]


def _same(value: Any) -> Any:
    return value


def _write_nested(value: Any) -> Any:
    """A record, a tuple of them, or None."""
    if type(value) is tuple:
        return tuple(map(_write_nested, value))
    return None if value is None else as_plain(value)


@cache
def _writer(kind: Any) -> Convert:
    fields = [(name, key, _write_nested if _holds_records(hint) else _same) for name, key, hint in _fields(kind)]
    if _is_named_tuple(kind):
        return lambda record: tuple(write(getattr(record, name)) for name, _, write in fields)
    return lambda record: {key: write(getattr(record, name)) for name, key, write in fields}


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
    if typing.get_origin(hint) is tuple:
        read_entry = _reader(typing.get_args(hint)[0], source_kind)
        return lambda entries: tuple(map(read_entry, checked(entries, (tuple, list))))
    fields = [(name, key, _reader(inner, source_kind)) for name, key, inner in _fields(hint)]
    if _is_named_tuple(hint):
        return lambda entries: hint(*(read(entry) for (_, _, read), entry in zip(fields, entries, strict=False)))

    def read_dataclass(stored: Any) -> Any:
        checked(stored, Mapping)
        return hint(**{name: read(stored[key]) for name, key, read in fields if key in stored})

    return read_dataclass
