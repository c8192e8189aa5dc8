"""What a rank has yet to hand out of an epoch, named by shards and by stretches of them.

A library's own state fits only the ranks, workers and batch size that it was taken with. A remainder says nothing of
those, so anyone can read it. `reshard/shards.py` gives the remainders of the old ranks to the new ones.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple


class Piece(NamedTuple):
    """What is left of one shard."""

    shard: int  # its index in the dataset's list
    stretches: bytes | None = None  # in the adapter's own packing; None for the whole shard


@dataclass(frozen=True)
class Remainder:
    shard_list: str  # names the list that the pieces refer to
    pieces: tuple[Piece, ...] = ()  # in the order in which they would have been read
    obstacle: str | None = None  # why the pieces are not known

    def outline(self) -> "Remainder":
        """It still tells which shards are left, and which of them have been begun."""
        pieces = tuple(piece if piece.stretches is None else Piece(piece.shard, b"") for piece in self.pieces)
        return replace(self, pieces=pieces)


def in_turns(queues: Iterable[Sequence[Piece]]) -> list[Piece]:
    """The first piece of every queue, then the second of every queue, and so on."""
    return [piece for turn in zip_longest(*queues) for piece in turn if piece is not None]


_PACKED_PIECE = struct.Struct("<II")  # its shard, and the size of the stretches that follow


def pack_pieces(pieces: Iterable[Piece]) -> bytes:
    """Every state of a worker holds them. As bytes they are copied at once, however many shards there are."""
    return b"".join(
        _PACKED_PIECE.pack(shard, len(stretches or b"")) + (stretches or b"") for shard, stretches in pieces
    )


def unpack_pieces(packed: bytes) -> Iterator[Piece]:
    offset = 0
    while offset < len(packed):
        shard, size = _PACKED_PIECE.unpack_from(packed, offset)
        offset += _PACKED_PIECE.size + size
        yield Piece(shard, packed[offset - size : offset] or None)
