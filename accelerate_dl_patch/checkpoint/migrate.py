"""The checkpoints of formats 1 to 3. No other file knows what they lack, or what they call things.

A record is brought up to date as it is read, because some lie inside snapshots, which are opened only when they are
needed. A field that is still missing after that takes its default.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from .layout import BY_THE_DATA, STREAM, UNRECORDED
from .remainder import pack_ranges

Stored = dict[str, Any]

# Formats 1 and 2 have no completion records. Such a file is there for as long as its rank saves.
UNFINISHED_MARKER = re.compile(r"dl_position_unfinished_rank(\d+)")

_MOST_LOADERS = 2**20

# For each record: its old keys, and the fields that they stand for.
_RENAMED = {
    "Position": {"carry": "carry_over", "under_way": "in_epoch", "traded": "rebalanced"},
    "InEpoch": {"place": "cursor", "feed": "padding"},
    "WorkerSnapshot": {"drift": "attributes"},
    "IndexedStart": {"readers": "workers"},
    "IndexedCursor": {"readers": "workers", "order_tape": "order_log", "read_tape": "read_log", "anchor": "snapshot"},
    "IndexedCarryOver": {"readers": "workers"},
    "StreamCursor": {"readers": "workers", "tape": "rng_log", "lanes": "shards"},
    "ReshardedPart": {"lanes": "shards"},
    "MixState": {"lanes": "shards"},
    "StreamCarryOver": {"readers": "workers"},
    "AdaptedHistory": {"drift": "attributes"},
    "AdaptedCursor": {"mark": "place", "tape": "rng_log", "is_redealt": "is_resharded"},
    "Remainder": {"pieces": "ranges", "obstacle": "incompatibility"},
    "PipelineState": {"outline": "summary"},
    "SweepState": {"share": "ranges"},
}


def _layout(stored: Stored) -> Stored:
    """Formats 1 and 2 have no label, and do not say how a stream was split. Format 3 may have saved one again."""
    is_split_stream = stored.get("kind") == STREAM and stored.get("mode") == BY_THE_DATA
    return stored | {"split": UNRECORDED} if is_split_stream and stored.get("label") is None else stored


def _worker_snapshot(stored: Stored) -> Stored:
    """Of a collator's attributes, only the counters were saved."""
    if stored.get("collator") or not stored.get("counters"):
        return stored
    return stored | {"collator": {"values": stored["counters"], "starts": stored.get("starts", {})}}


def _sweep_state(stored: Stored) -> Stored:
    """Of a WebDataset that was resized. Format 3 has its ranges unpacked."""
    ranges = stored.get("ranges")
    return stored | {"ranges": pack_ranges(ranges)} if isinstance(ranges, list) else stored


_CONVERTED: dict[str, Callable[[Stored], Stored]] = {
    "Layout": _layout,
    "WorkerSnapshot": _worker_snapshot,
    "SweepState": _sweep_state,
}


def record(name: str, stored: Mapping[str, Any]) -> Stored:
    """The stored form of the dataclass `name`, under the names of its fields."""
    renamed = {_RENAMED.get(name, {}).get(key, key): value for key, value in stored.items()}
    return _CONVERTED[name](renamed) if name in _CONVERTED else renamed


def position_file(body: Stored) -> Stored:
    """It gives the number of the loaders in place of their numbers, and not the id of its save."""
    loaders = body["loaders"]
    numbers = list(range(min(loaders, _MOST_LOADERS))) if type(loaders) is int else loaders
    return {"save": None, "summary": body.get("outline")} | body | {"loaders": numbers}


def completion_record(stored: Stored) -> Stored:
    """Format 3 numbers the loaders without gaps, and its ids lack the steps that were trained on."""
    return {**stored, "loaders": range(len(stored["checksums"])), "save": [*stored["save"], ()]}


def has_completion_records(version: int) -> bool:
    return version >= 3


def unfinished_rank(markers: Collection[int], versions: Collection[int]) -> int | None:
    """In a folder without completion records: a rank that has not finished its save, if there is one."""
    if markers:
        return min(markers)
    return 0 if any(map(has_completion_records, versions)) else None
