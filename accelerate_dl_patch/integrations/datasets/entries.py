"""The files, or other pieces of data, that a source of a `datasets` stream reads one after the other."""

import zlib
from copy import deepcopy
from typing import Any

import numpy as np

from .streams import steps_module

_PLAIN = (int, float, type(None))


def entries_of(source: Any) -> list[Any]:
    """One for each of its shards, in their order. Of several lists that go together, this is the one with the paths."""
    given = getattr(source, "kwargs", {})
    if isinstance(getattr(source, "generator", None), np.random.Generator):  # `datasets` 3 shuffles them as it reads.
        given = steps_module()._shuffle_gen_kwargs(deepcopy(source.generator), given)
    arguments = list(given.values())
    lists = [value for value in arguments if isinstance(value, list)]
    with_paths = [entries for entries in lists if entries and path_of(entries[0])]
    return next(iter(with_paths or lists), arguments[:1] or [None])


def path_of(entry: Any) -> str | None:
    """None if it is no file."""
    # Some entries would list a folder if they were iterated. Their first argument is its path.
    parts = entry if type(entry) in (tuple, list) else getattr(entry, "args", None)
    if isinstance(parts, (tuple, list)) and parts:
        return path_of(parts[0])
    return entry.partition("?")[0] if isinstance(entry, str) else None  # A URL's query may hold a token.


def name_of(entry: Any) -> str:
    """Something that is the same in every run, and tells it from other data as far as that is cheap."""
    if (path := path_of(entry)) is not None:
        return path
    if isinstance(entry, _PLAIN):
        return repr(entry)
    if hasattr(entry, "_indices") and hasattr(entry, "data"):  # a part of a map-style dataset
        first_row = entry.data.slice(0, 1).to_pylist()
        return f"{len(entry)} rows {zlib.crc32(repr(first_row).encode()):x}"
    return type(entry).__name__
