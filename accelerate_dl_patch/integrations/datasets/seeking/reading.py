"""Running a reader of `datasets` on a file that we can move, and whose position we can see.

A reader is the method `_generate_tables` of a builder. It opens its files itself, and takes no position. So we run its
code with a few of its global names, such as `open`, bound to our own. This is done on a copy of the function: the
library's module is not touched, and other threads and streams see nothing of it.
"""

import builtins
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from enum import Enum
from functools import partial
from types import FunctionType
from typing import Any, ClassVar

from ....messages import warn_once
from .bookmark import Bookmark, checksum_of, peek

_COMPARED = 4096  # bytes at an offset
_FOOTER = 64 * 1024  # Arrow's Parquet reader begins with as many, so a remote file fetches them only once.
_CANNOT_SEEK = (OSError, ValueError)  # The latter is how fsspec says that a server ignores ranges.


class SeekLimit(Enum):
    """The kinds of file that a resume reads from their top, in the words of its log line."""

    OTHER_FORMAT = "shards other than JSON Lines, Parquet and Arrow files"
    UNKNOWN_VERSION = "with this version of datasets, files"
    JSON_DOCUMENT = "JSON documents"
    FILTERED_PARQUET = "Parquet files with filters"
    COMPRESSED = "compressed files"


class Overlay:
    """Stands in for a module or an object, with some of its attributes replaced."""

    def __init__(self, original: Any, **replaced: Any) -> None:
        self._original = original
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def is_packed(path: Any) -> bool:
    """Whether fsspec reaches this file through another, as it does for compressed files and archives."""
    return "::" in str(path)


def _size_of(file: Any) -> int | None:
    """None for a file that can only be read from its top, such as a pipe."""
    try:
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
    except _CANNOT_SEEK:
        return None
    return size or None


class ShardReading:
    """One pass over one shard. Each format has a subclass."""

    MODULE: ClassVar[str]  # where the library's reader is
    USES: ClassVar[frozenset[str]]  # names in the reader's code that the subclass relies on

    def __init__(self, reader: Any, saved: Bookmark | None) -> None:
        self.builder = reader.__self__
        self.start: Bookmark | None = None  # the saved bookmark, once the file has been found to fit it
        self.file: Any = None  # None while no bookmark can be made
        self.size = 0
        self.footer_checksum = 0
        self._saved = saved
        self._function = reader.__func__
        self._path: Any = None
        self._open_again: Callable[[], Any] | None = None
        self._handle: Any = None  # the file that the reader is to have
        self._reopened = ExitStack()

    @classmethod
    def knows(cls, reader: Any) -> bool:
        """Whether the installed version's reader works in the way that this class expects."""
        return cls.USES | {"open"} <= set(reader.__code__.co_names)

    @classmethod
    def limit(cls, builder: Any) -> SeekLimit | None:
        """The kind of file in which the builder's settings rule out seeking, if there is one."""
        return None

    def replacements(self) -> dict[str, Any]:
        """The global names, beside `open`, that the reader is to find changed."""
        raise NotImplementedError

    def opened(self) -> None:
        """Called once `file` is open, before the reader sees it."""

    def bookmark(self, rows: int) -> Bookmark | None:
        """Where to go on, now that the reader has yielded the first `rows` rows of `file`. None keeps the last one."""
        raise NotImplementedError

    def tables(self, shard: dict[str, Any]) -> Iterator[Any]:
        """The reader's keys and tables: those after `start` if that is set when the first one comes."""
        function = self._function
        names = {**function.__globals__, **self.replacements(), "open": self._open}
        rebound = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
        rebound.__kwdefaults__ = function.__kwdefaults__
        with self._reopened:
            yield from rebound(self.builder, **shard)

    def original(self, name: str) -> Any:
        """What a global name means in the reader's own module."""
        names = self._function.__globals__
        return names[name] if name in names else getattr(builtins, name)

    def _open(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        file = self.original("open")(path, *args, **kwargs)  # It knows remote files and the user's credentials.
        if self._path is not None:
            # The shard is a folder, or the reader starts over with another parser. Offsets say nothing from here on.
            self.file = None
            return file
        self._path = path
        size = None if is_packed(path) else _size_of(file)
        if size is None:
            return file
        self._open_again = partial(self.original("open"), path, *args, **kwargs)
        self.file = self._handle = file
        self.size = size
        self.opened()
        return self._handle

    def _start_over(self) -> None:
        """After a failed seek. A server may have sent the file's top, which is now cached in the wrong place."""
        assert self._open_again is not None
        self._handle.close()
        self._handle = self._reopened.enter_context(self._open_again())
        if self.file is not None:
            self.file = self._handle

    def bytes_at(self, offset: int, count: int = _COMPARED) -> bytes | None:
        """None if the file cannot be read there. That ends the seeking, and never the run."""
        try:
            return peek(self.file, offset, count)
        except _CANNOT_SEEK:
            self.file = None
            return None

    def _confirm(self, found: bytes | None) -> Bookmark | None:
        """The saved bookmark, if the file has its size and the bytes `found` are those that it was made from."""
        if self._saved is None or found is None:
            return None
        if self.size == self._saved.size and checksum_of(found) == self._saved.checksum:
            return self._saved
        warn_once(
            f"{self._path} has changed since the checkpoint was saved. It is read from its top, and as many rows are "
            "skipped as had been read, so samples may be repeated or left out. Restore the file to resume exactly.",
            any_rank=True,
        )
        return None

    def seek_by_offset(self) -> Any:
        """For formats whose places are byte offsets: move the file to the saved one, if it still holds.

        Returns a new file to read from its top if that has failed, and None otherwise.
        """
        saved = self._saved
        if saved is None or self.file is None:
            return None
        if self.size != saved.size:  # The offset may lie beyond the end.
            self._confirm(b"")
            return None
        found = self.bytes_at(saved.place)
        if found is not None and checksum_of(found) == saved.checksum:
            self.start = saved
            self.file.seek(saved.place)
            return None
        self._start_over()
        ignores_ranges = found is None or peek(self._handle, 0, len(found)) == found
        if not ignores_ranges:
            self._confirm(found)
        return self._handle

    def check_footer(self) -> None:
        """For formats that end with an index: know the file by that. The caller has to begin at `start`."""
        count = min(self.size, _FOOTER)
        footer = self.bytes_at(self.size - count, count)
        if footer is not None:
            self.footer_checksum = checksum_of(footer)
        self.start = self._confirm(footer)
