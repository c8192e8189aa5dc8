"""A place in a file from which reading can go on, and what tells whether the file is still the same.

It travels inside the state that `datasets` keeps for each source, so it is saved and loaded with that.
"""

import json
import zlib
from typing import Any, NamedTuple


class Bookmark(NamedTuple):
    rows: int  # how many rows of the file lie before the place
    place: int  # a byte offset, or the number of a row group or record batch
    size: int  # of the file
    checksum: int  # of the bytes at the offset, or of the file's index
    block_size: int = 0  # JSON Lines only: what the parser had arrived at


def checksum_of(data: bytes) -> int:
    return zlib.crc32(data)


def peek(file: Any, offset: int, count: int) -> bytes:
    """Bytes from anywhere in the file, which stays where it was."""
    before = file.tell()
    try:
        file.seek(offset)
        return bytes(file.read(count))
    finally:
        file.seek(before)


# `datasets` refuses a state with a key that it does not know. But it stores the name of each step's class and never
# reads it. A bookmark is written behind that name, so the state still loads into a stream that was not patched.
_LABEL = "type"
_SEPARATOR = " at "


def write(state: dict[str, Any], bookmark: Bookmark | None) -> None:
    """Put a bookmark for the current shard into a source's state, or take it out."""
    label = state[_LABEL].partition(_SEPARATOR)[0]
    if bookmark is not None:
        label += _SEPARATOR + json.dumps([state["shard_idx"], *bookmark])
    state[_LABEL] = label


def read(state: dict[str, Any]) -> Bookmark | None:
    """The bookmark in a source's state, if it leads to the row that the state names."""
    text = state[_LABEL].partition(_SEPARATOR)[2]
    if not text:
        return None
    shard, *fields = json.loads(text)
    bookmark = Bookmark(*fields)
    # A stream that was not patched carries a bookmark along unchanged, into later shards.
    if shard != state["shard_idx"] or bookmark.rows > state["shard_example_idx"]:
        return None
    return bookmark


def fits_into(state: Any) -> bool:
    """Whether this version of `datasets` keeps a source's state as we expect."""
    return isinstance(state, dict) and set(state) == {"shard_idx", "shard_example_idx", _LABEL}
