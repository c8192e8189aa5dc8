"""Seeking in Arrow files, which come in two layouts.

A *stream*, which is what `datasets` writes, is a schema and then one record batch after another. Once the schema has
been read, the file can be moved to the offset of any batch. A *random-access file* (Feather) lists its batches in a
footer, so there a place is a batch's number.

The reader asks Arrow to open a stream and loops over the batches. We answer that call for both layouts.
"""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from .bookmark import Bookmark, checksum_of
from .reading import Overlay, ShardReading

_RANDOM_ACCESS = b"ARROW1"  # how such a file begins
_SPACING = 128 * 1024  # bytes between bookmarks; one for each tiny batch would slow the pass down
_END_MARK = 8  # bytes after a stream's last batch


class Arrow(ShardReading):
    MODULE = "datasets.packaged_modules.arrow.arrow"
    USES = frozenset({"pa", "ipc", "open_stream", "open_file"})

    _stream: Any = None  # Arrow's reader, if the file is a stream
    _next_batch = 0  # of a random-access file
    _last_offset = 0

    def replacements(self) -> dict[str, Any]:
        return {"pa": Overlay(pa, ipc=Overlay(pa.ipc, open_stream=self._open_batches))}

    def _open_batches(self, file: Any) -> Any:
        if self.file is not None and self.bytes_at(0, len(_RANDOM_ACCESS)) == _RANDOM_ACCESS:
            return self._numbered_batches(file)
        self._stream = pa.ipc.open_stream(file)
        if (reopened := self.seek_by_offset()) is not None:
            self._stream = pa.ipc.open_stream(reopened)
        return self._stream

    def _numbered_batches(self, file: Any) -> Iterator[Any]:
        self.check_footer()
        first = 0 if self.start is None else self.start.place
        reader = pa.ipc.open_file(file)
        for number in range(first, reader.num_record_batches):
            self._next_batch = number + 1
            yield reader.get_batch(number)

    def bookmark(self, rows: int) -> Bookmark | None:
        offset = self.file.tell()
        if abs(offset - self._last_offset) < _SPACING:
            return None
        self._last_offset = offset
        if self._stream is None:
            return Bookmark(rows, self._next_batch, self.size, self.footer_checksum)
        if self._stream.stats.num_dictionary_batches:
            return None  # Later batches refer to dictionaries, which a seek would jump over.
        if offset + _END_MARK >= self.size:
            return None  # There are no bytes to know the file by.
        ahead = self.bytes_at(offset)
        if ahead is None:
            return None
        return Bookmark(rows, offset, self.size, checksum_of(ahead))
