"""What a rank has yet to hand out of an epoch, named by shards and by byte ranges of them.

A library's own state fits only the ranks, workers and batch size that it was taken with. A remainder says nothing of
those, so anyone can read it. `reshard/shards.py` gives the remainders of the old ranks to the new ones.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple


class ShardRanges(NamedTuple):
    """What is left of one shard."""

    shard: int  # its index in the dataset's list
    byte_ranges: bytes | None = None  # in the adapter's own packing; None for the whole shard


@dataclass(frozen=True)
class Remainder:
    shard_list: str  # names the list that the ranges refer to
    ranges: tuple[ShardRanges, ...] = ()  # in the order in which they would have been read
    incompatibility: str | None = None  # why the ranges are not known

    def summary(self) -> "Remainder":
        """It still tells which shards are left, and which of them have been begun."""
        ranges = tuple(entry if entry.byte_ranges is None else ShardRanges(entry.shard, b"") for entry in self.ranges)
        return replace(self, ranges=ranges)


def in_turns(queues: Iterable[Sequence[ShardRanges]]) -> list[ShardRanges]:
    """The first entry of every queue, then the second of every queue, and so on."""
    return [entry for turn in zip_longest(*queues) for entry in turn if entry is not None]


_PACKED_RANGES = struct.Struct("<II")  # its shard, and the size of the byte ranges that follow


def pack_ranges(ranges: Iterable[ShardRanges]) -> bytes:
    """Every state of a worker holds them. As bytes they are copied at once, however many shards there are."""
    return b"".join(
        _PACKED_RANGES.pack(shard, len(byte_ranges or b"")) + (byte_ranges or b"") for shard, byte_ranges in ranges
    )


def unpack_ranges(packed: bytes) -> Iterator[ShardRanges]:
    offset = 0
    while offset < len(packed):
        shard, size = _PACKED_RANGES.unpack_from(packed, offset)
        offset += _PACKED_RANGES.size + size
        yield ShardRanges(shard, packed[offset - size : offset] or None)
