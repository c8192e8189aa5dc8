"""Seeking in JSON Lines.

The reader takes a fixed number of bytes, completes the last line, and parses that chunk into a table. Started at the
end of one chunk, it finds the same later chunks, whatever the line endings are.

It also carries two things from chunk to chunk, which a fresh start would lose:

- The parser's block size. It decides how a table is cut into record batches, and later steps count their position in
  those. So it is part of the bookmark.
- The fields that turned out to have mixed types, which are then kept as JSON text. Once it has found one, no more
  bookmarks are made in that file, and a resume reads on from the last one.
"""

import codecs
from copy import copy
from typing import Any

import pyarrow.json

from .bookmark import Bookmark, checksum_of
from .reading import Overlay, SeekLimit, ShardReading

# The variables of all readers that we have studied. A new one might be a third thing that is carried along.
_KNOWN_VARIABLES = frozenset(
    """self files base_files files_iterables files_iterable original_files allow_full_read file file_idx shard_idx f
    batch batch_idx block_size encoding_errors full_data original_batch examples example line x path pa_table e df
    dataset json_field_path json_field_paths is_agent_traces convert_traces_to_training_data trace trace_file lines
    file_path training_examples training_example i timestamp milliseconds sent_at bonus_fields harness session_id prompt
    num_user_messages num_tool_calls""".split()  # noqa: SIM905
)


class _ChunkSize(int):
    """The reader gets its first block size by dividing the chunk size. This one divides into the block size we set."""

    block_size: int

    def __floordiv__(self, divisor: int) -> int:
        return self.block_size


class JsonLines(ShardReading):
    MODULE = "datasets.packaged_modules.json.json"
    USES = frozenset({"chunksize", "readline", "paj", "ReadOptions"})

    _block_size = 0

    @classmethod
    def knows(cls, reader: Any) -> bool:
        code = reader.__code__
        return super().knows(reader) and {*code.co_varnames, *code.co_cellvars} <= _KNOWN_VARIABLES

    @classmethod
    def limit(cls, builder: Any) -> SeekLimit | None:
        if builder.config.field is not None:
            return SeekLimit.JSON_DOCUMENT
        # Newer versions find the features in the first file, unless that is one document. Without them, the reader
        # infers types from whichever chunk it sees first.
        if hasattr(builder.config, "on_mixed_types") and builder.info.features is None:
            return SeekLimit.JSON_DOCUMENT
        return None

    def replacements(self) -> dict[str, Any]:
        # We may have to change the chunk size, and the builder is shared with other streams.
        self.builder = Overlay(self.builder, config=copy(self.builder.config))
        return {
            "paj": Overlay(pyarrow.json, ReadOptions=self._read_options),
            "insert_json_field_path": self._found_mixed_types,
        }

    def _read_options(self, *, block_size: int, **others: Any) -> Any:
        self._block_size = block_size
        return pyarrow.json.ReadOptions(block_size=block_size, **others)

    def _found_mixed_types(self, *args: Any, **kwargs: Any) -> Any:
        self.file = None
        return self.original("insert_json_field_path")(*args, **kwargs)

    def opened(self) -> None:
        self.seek_by_offset()
        if self.start is not None:
            chunk_size = _ChunkSize(self.builder.config.chunksize)
            chunk_size.block_size = self.start.block_size
            self.builder.config.chunksize = chunk_size

    def bookmark(self, rows: int) -> Bookmark | None:
        offset = self.file.tell()
        if offset >= self.size:
            return None  # There are no bytes to know the file by. A file that is one array ends here at once.
        ahead = self.bytes_at(offset)
        if ahead is None or ahead.startswith(codecs.BOM_UTF8):  # The reader strips that from its first chunk only.
            return None
        return Bookmark(rows, offset, self.size, checksum_of(ahead), self._block_size)
