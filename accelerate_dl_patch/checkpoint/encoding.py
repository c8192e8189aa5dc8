"""Turning states into values that `torch.load(weights_only=True)` accepts, and back.

A type from `codecs.py` becomes `{TAG: name, "value": ...}`. Any other object is left as it is, so it loads only if the
user has passed its class to `torch.serialization.add_safe_globals`.

A shuffle buffer can hold hundreds of megabytes. So a large snapshot of plain values is stored as the pickle that it
already is, and large byte strings go into a file as tensors, which torch writes without a copy.
"""

import io
import re
import warnings
from array import array
from typing import IO, Any

import torch

from ..errors import CheckpointError
from .codecs import CODECS, checked

TAG = "__type__"
_AS_IS = frozenset({type(None), bool, float, str})
_MOST_BITS = 2000  # Pickle writes a longer integer with an opcode that torch's reader lacks.
_DEEPEST = 100  # levels of nesting; a load needs more of Python's stack than a save
_LARGE_BYTES = 2**13  # more than a generator's state


def _is_plain(value: Any) -> bool:
    kind = type(value)
    return kind in _AS_IS or (kind is int and value.bit_length() <= _MOST_BITS)


def _encoded(value: Any, unknown: list[Any], depth: int = 0) -> Any:
    kind = type(value)
    if _is_plain(value) or (kind is bytes and value):
        return value
    if depth > _DEEPEST:
        raise RecursionError
    if kind is dict and TAG not in value and all(map(_is_plain, value)):
        return {key: _encoded(item, unknown, depth + 1) for key, item in value.items()}
    if kind is list and len(value) > 16 and set(map(type, value)) == {int} and max(map(abs, value)) < 2**31:
        return {TAG: "ints", "value": array("i", value).tobytes()}  # Token ids would take seconds to load one by one.
    if kind is list or kind is tuple:
        return kind(_encoded(item, unknown, depth + 1) for item in value)
    if kind is torch.Tensor:
        return value.detach().to("cpu", copy=True)
    for name, codec in CODECS.items():
        if codec.accepts(value):
            return {TAG: name, "value": _encoded(codec.pack(value), unknown, depth + 1)}
    unknown.append(value)
    return value


def encode(value: Any) -> Any:
    """Raises `CheckpointError` now, rather than after a preemption, if the result could not be loaded."""
    unknown: list[Any] = []
    try:
        encoded = _encoded(value, unknown)
    except RecursionError as error:
        raise CheckpointError(
            f"The loader's state refers to itself, or is nested more than {_DEEPEST} deep. "
            "Use plain values in state_dict()."
        ) from error
    if unknown:
        try:
            from_bytes(to_bytes(unknown))
        except Exception as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            culprit = named[1] if named else f"{type(unknown[0]).__module__}.{type(unknown[0]).__qualname__}"
            raise CheckpointError(
                f"The loader's state holds a {culprit}, which cannot be loaded without running code from the file. "
                "Use plain values in state_dict() and in shuffle buffers, or call "
                "torch.serialization.add_safe_globals([...]) with that class, before saving and before loading."
            ) from error
    return encoded


def is_loadable(value: Any) -> bool:
    try:
        encode(value)
    except CheckpointError:
        return False
    return True


def decode(value: Any) -> Any:
    kind = type(value)
    if kind is list or kind is tuple:
        return kind(decode(item) for item in value)
    if kind is not dict:
        return value
    if TAG not in value:
        return {key: decode(item) for key, item in value.items()}
    if value[TAG] == "ints":
        return array("i", value["value"]).tolist()
    codec = CODECS[value[TAG]]
    return codec.unpack(checked(decode(value["value"]), codec.packs_into))


def _with_blobs(encoded: Any) -> Any:
    """Pickle would write bytes at one and a half times their size, and make three copies to do it."""
    kind = type(encoded)
    if kind is bytes and len(encoded) >= _LARGE_BYTES:
        return {TAG: "blob", "value": torch.frombuffer(encoded, dtype=torch.uint8)}
    if kind is list or kind is tuple:
        return kind(map(_with_blobs, encoded))
    return {key: _with_blobs(item) for key, item in encoded.items()} if kind is dict else encoded


def _without_blobs(loaded: Any, seen: set[int]) -> Any:
    kind = type(loaded)
    if kind not in (dict, list, tuple) or not loaded:
        return loaded
    if id(loaded) in seen:  # A save shares none, and a few levels of sharing would take years to walk.
        raise ValueError("a container occurs twice")
    seen.add(id(loaded))
    if kind is not dict:
        return kind(_without_blobs(item, seen) for item in loaded)
    if loaded.get(TAG) != "blob":
        return {key: _without_blobs(item, seen) for key, item in loaded.items()}
    blob = loaded.pop("value")
    if not blob.is_contiguous():
        raise ValueError("a blob is larger than its data")
    return blob.numpy().tobytes()


def write(encoded: Any, file: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")  # It is only read.
        with_blobs = _with_blobs(encoded)
    torch.save(with_blobs, file)


def read(file: IO[bytes]) -> Any:
    # A script may have made `mmap` torch's default, which takes only paths.
    return _without_blobs(torch.load(file, map_location="cpu", weights_only=True, mmap=False), set())


def to_bytes(encoded: Any) -> bytes:
    stream = io.BytesIO()
    write(encoded, stream)
    return stream.getvalue()


def from_bytes(data: bytes) -> Any:
    return read(io.BytesIO(data))
