"""`torch.distributed.checkpoint` (DCP), with a loader among the things that it saves.

DCP makes two assumptions that a position breaks. It takes a key that several ranks have for one replicated value, and
writes only one rank's. And it loads only the keys that a fresh state has already, whereas a position in mid-epoch has
more. So on its way in, each position becomes one opaque value under a key that names its rank. Before a load, the
checkpoint's index says which of those there are.

Positions are recognised wherever they are in the tree, so it makes no difference who has called `state_dict()`.
"""

import functools
import re
import zlib
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

from ..checkpoint import encoding, stored
from ..errors import CheckpointError
from ..loaders.base import Loader
from ..messages import warn_once
from ..patches import Function, Patch, PatchGroup
from ..process import process_rank

_KEY = re.compile(r"rank_(\d+)_layout_[0-9a-f]{8}")
# What `checkpoint/stock.py` reads of a state that was saved without the patch.
_STOCK_KEYS = ("_num_yielded", "_iterator_finished", "_steps_since_snapshot", "_snapshot._snapshot_step")


def _key_for(state: Mapping[str, Any]) -> str:
    """Equal in two runs if this rank reads the same part of the data in both."""
    layout = stored.layout_in(state)
    part = layout and (layout.mode, layout.world, layout.rank)
    return f"rank_{process_rank()}_layout_{zlib.crc32(repr(part).encode()):08x}"


# Saving


def _packed(tree: Any) -> Any:
    """`tree` with each position as one value. Containers that hold none are not copied."""
    if isinstance(tree, Loader):  # DCP asks only those at the top for their state.
        tree = tree.state_dict()
    if stored.is_position(tree):
        return {_key_for(tree): encoding.to_bytes(dict(tree))}
    if isinstance(tree, Mapping):
        by_key = {key: _packed(value) for key, value in tree.items()}
        return tree if all(by_key[key] is value for key, value in tree.items()) else by_key
    if isinstance(tree, list):
        entries = [_packed(entry) for entry in tree]
        return tree if all(new is old for new, old in zip(entries, tree, strict=True)) else entries
    return tree


def patched_collect(stock: Function) -> Function:
    """For the function that calls `state_dict()`. `async_save` hands its result to another thread or process."""

    @functools.wraps(stock)
    def collect(*args: Any, **kwargs: Any) -> Any:
        return _packed(stock(*args, **kwargs))

    return collect


def patched_write(stock: Function) -> Function:
    """For the older `save_state_dict`, which collects nothing."""

    @functools.wraps(stock)
    def write(state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return stock(_packed(state_dict), *args, **kwargs)

    return write


# Loading


class _TreeEntry:
    """The place of one loader, or of its state, in the tree that is being loaded."""

    def __init__(self, parent: Any, key: Any, path: str) -> None:
        self._parent = parent
        self._key = key
        self._path = path
        self._original = parent[key]
        self._wanted: dict[str, Any] = {}

    def ask(self, saved_keys: list[str]) -> None:
        """Put placeholders in the tree, for DCP to fill."""
        prefix = f"{self._path}."
        inside = [key.removeprefix(prefix) for key in saved_keys if key.startswith(prefix)]
        is_loader = isinstance(self._original, Loader)
        own = _key_for(self._original.state_dict() if is_loader else self._original)
        names = [key for key in inside if _KEY.fullmatch(key) or key in _STOCK_KEYS]
        # If nothing has moved, the other ranks' shuffle buffers can stay on the disk.
        # If nothing was saved, DCP is the one to complain of a missing key.
        if own in names or not names:
            names = [own]
        self._wanted = dict.fromkeys(names)
        self._parent[self._key] = self._wanted

    def put_back(self) -> None:
        self._parent[self._key] = self._original

    def deliver(self) -> None:
        """Hand over what DCP has read, in the form that `load_state_dict` takes."""
        found = {name: value for name, value in self._wanted.items() if value is not None}
        if not found:  # with `allow_partial_load`
            warn_once(f"The checkpoint holds no position for {self._path!r}, so that loader stays where it is.")
            return
        by_rank = {int(match[1]): self._unpack(name) for name in found if (match := _KEY.fullmatch(name))}
        state = stored.of_ranks(by_rank, process_rank()) if by_rank else _as_stock_state(found)
        if isinstance(self._original, Loader):
            self._original.load_state_dict(state)
        else:
            self._original.clear()  # DCP loads in place, and the script may hold this very dict.
            self._original.update(state)

    def _unpack(self, name: str) -> Any:
        try:
            return encoding.from_bytes(self._wanted[name])
        except Exception as error:
            raise CheckpointError(f"{self._path}.{name} cannot be read. Use an earlier checkpoint.") from error


def _as_stock_state(flat: dict[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for name, value in flat.items():
        outer, _, inner = name.partition(".")
        state[outer] = {inner: value} if inner else value
    return state


def _slots_in(tree: Any, prefix: str = "") -> Iterator[_TreeEntry]:
    """DCP names a value by the keys and indices that lead to it, joined by dots."""
    if not isinstance(tree, (MutableMapping, list)):
        return
    for key, value in enumerate(tree) if isinstance(tree, list) else tree.items():
        if isinstance(value, Loader) or stored.is_position(value):
            yield _TreeEntry(tree, key, f"{prefix}{key}")
        else:
            yield from _slots_in(value, f"{prefix}{key}.")


def _saved_keys(reader: Any) -> list[str]:
    """Empty if the index cannot be read, which DCP is about to find out and report on all ranks."""
    with suppress(Exception):
        return list(reader.read_metadata().state_dict_metadata)
    with suppress(Exception):  # A save with `use_collectives=False` leaves an index for each rank.
        return list(reader.read_metadata(rank=process_rank()).state_dict_metadata)
    return []


def patched_read(stock: Function) -> Function:
    @functools.wraps(stock)
    def read(state_dict: Any, storage_reader: Any, *args: Any, **kwargs: Any) -> Any:
        slots = list(_slots_in(state_dict))
        saved_keys = _saved_keys(storage_reader) if slots else []
        try:
            for slot in slots:
                slot.ask(saved_keys)
            result = stock(state_dict, storage_reader, *args, **kwargs)
        finally:
            for slot in slots:
                slot.put_back()
        for slot in slots:
            slot.deliver()
        return result

    return read


_DCP = "torch.distributed.checkpoint"

PATCHES = PatchGroup(
    _DCP,
    (
        Patch(f"{_DCP}.state_dict_saver", "_stateful_to_state_dict", patched_collect),
        Patch(f"{_DCP}.state_dict_saver", "_save_state_dict", patched_write, ("state_dict",)),
        Patch(f"{_DCP}.state_dict_loader", "_load_state_dict", patched_read, ("state_dict", "storage_reader")),
    ),
    f"{_DCP} cannot save a loader. Use accelerator.save_state",
)
