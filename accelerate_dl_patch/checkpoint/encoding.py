"""Turning states into values that `torch.load(weights_only=True)` accepts, and back.

A type that needs help becomes `{TAG: name, "value": ...}`. Any other object is left as it is, so it loads only if the
user has passed its class to `torch.serialization.add_safe_globals`.

A shuffle buffer can hold hundreds of megabytes. So a large snapshot of plain values is stored as the pickle that it
already is, and large byte strings go into a file as tensors, which torch writes without a copy.
"""

import dataclasses
import datetime
import decimal
import io
import pathlib
import random
import re
import sys
import warnings
from array import array
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from importlib import import_module
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from ..errors import CheckpointError
from ..state import rng
from ..state.snapshot import Snapshot

TAG = "__type__"
_AS_IS = frozenset({type(None), bool, float, str})
_MOST_BITS = 2000  # Pickle writes a longer integer with an opcode that torch's reader lacks.
_DEEPEST = 100  # levels of nesting; a load needs more of Python's stack than a save
_LARGE_SNAPSHOT = 2**14  # bytes
_LARGE_BYTES = 2**13  # more than a generator's state
_FACTORIES = {None: None, "list": list, "dict": dict, "set": set, "int": int, "float": float}
# Classes of these libraries are rebuilt from their attributes, without calling any of their code.
_RECORD_MODULES = ("megatron.energon", "transformers.tokenization_utils_base", "transformers.feature_extraction_utils")


class _Codec(NamedTuple):
    accepts: Callable[[Any], bool]
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]
    packs_into: type = object  # A file that gives `set` a range, or `bytes` a number, could ask for any memory.


def _exactly(kind: type) -> Callable[[Any], bool]:
    return lambda value: type(value) is kind


def _instance_of(module: str, name: str) -> Callable[[Any], bool]:
    return lambda value: module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _pack_array(value: Any) -> tuple[Any, ...]:
    dtype = np.lib.format.dtype_to_descr(value.dtype)
    return dtype, value.shape, value.ravel().tolist() if value.dtype.hasobject else value.tobytes()


def _unpack_array(packed: tuple[Any, ...]) -> np.ndarray:
    description, shape, data = packed
    dtype = np.lib.format.descr_to_dtype(description)
    if isinstance(data, list):
        return np.fromiter(data, object, len(data)).reshape(shape)
    if dtype.hasobject or type(data) is not bytes:
        raise ValueError("an array holds either objects or bytes")
    return np.ndarray(shape, dtype, data).copy()


def _pack_table(table: Any) -> bytes:
    sink = io.BytesIO()
    with import_module("pyarrow").ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _unpack_table(data: bytes) -> Any:
    table = import_module("pyarrow").ipc.open_stream(data).read_all()
    table.validate(full=True)  # Arrow's own code trusts the offsets in it.
    return table


def _unpack_image(packed: tuple[Any, ...]) -> Any:
    mode, (width, height), data, palette = packed
    if type(data) is not bytes or int(width) * int(height) > 8 * len(data):
        raise ValueError("an image is larger than its data")
    image = import_module("PIL.Image").frombytes(mode, (width, height), data)
    if palette:
        image.putpalette(palette)
    return image


def _with(target: Any, method: str, state: Any) -> Any:
    getattr(target, method)(state)
    return target


def _is_record(kind: Any) -> bool:
    shaped = isinstance(kind, type) and (dataclasses.is_dataclass(kind) or hasattr(kind, "keys"))
    return shaped and _library_of(kind.__module__) is not None


def _library_of(module: str) -> str | None:
    return next((library for library in _RECORD_MODULES if f"{module}.".startswith(f"{library}.")), None)


def _pack_record(value: Any) -> tuple[Any, ...]:
    names = _field_names(type(value)) or [name for name in getattr(value, "__dict__", ()) if name[:2] != "__"]
    attributes = {name: None if name == "_encodings" else getattr(value, name) for name in names}
    return type(value).__module__, type(value).__name__, attributes, dict(value) if isinstance(value, dict) else None


def _field_names(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []


def _unpack_record(packed: tuple[Any, ...]) -> Any:
    module, name, attributes, items = packed
    if (library := _library_of(module)) is not None:
        import_module(library)  # one of the three above, and never the module that the file names
    kind: Any = vars(sys.modules[module]).get(name) if library and module in sys.modules else None
    if not _is_record(kind):
        raise ValueError(f"{module}.{name} is not a known state class")
    if any(key.startswith("__") and key not in _field_names(kind) for key in attributes):
        raise ValueError(f"a {name} has an attribute that Python itself would call")
    record = (object if items is None else dict).__new__(kind)
    for key, value in attributes.items():
        object.__setattr__(record, key, value)
    if items is not None:
        dict.update(record, items)
    return record


def _from_pairs(pairs: list[Any]) -> dict[Any, Any]:
    return {key: item for key, item in pairs}  # noqa: C416  `dict` would make a whole list of a pair that is a range.


def _unpack_deque(packed: tuple[Any, ...]) -> deque[Any]:
    items, most = packed
    return deque(checked(items, list), most)


def checked(value: Any, kind: type | tuple[type, ...]) -> Any:
    """For a value from a file, before anything walks over it."""
    if not isinstance(value, kind):
        raise TypeError(f"a {type(value).__name__} is out of place")
    return value


def _unpack_legacy_generator(state: Any) -> np.random.RandomState:
    bits = rng.numpy_generator(state).bit_generator if isinstance(state, dict) else None
    return _with(np.random.RandomState(bits), "set_state", state)


def _is_default_dict(value: Any) -> bool:
    return type(value) is defaultdict and value.default_factory in _FACTORIES.values()


def _iso(kind: Any) -> _Codec:
    return _Codec(_exactly(kind), kind.isoformat, kind.fromisoformat)


_CODECS: dict[str | None, _Codec] = {
    "pickle": _Codec(
        lambda value: type(value) is Snapshot and value.is_plain and len(value.pickled) >= _LARGE_SNAPSHOT,
        lambda snapshot: (snapshot.pickled, snapshot.parts),
        lambda packed: Snapshot.of_plain_pickle(*packed),
    ),
    "frozen": _Codec(_exactly(Snapshot), lambda snapshot: snapshot.thaw(read_only=True), Snapshot),
    "long": _Codec(_exactly(int), hex, lambda digits: int(digits, 16), str),
    "pairs": _Codec(_exactly(dict), lambda value: list(value.items()), _from_pairs, list),
    "ordered": _Codec(
        _exactly(OrderedDict), lambda value: list(value.items()), lambda pairs: OrderedDict(_from_pairs(pairs)), list
    ),
    "counter": _Codec(_exactly(Counter), dict, Counter, dict),
    "defaultdict": _Codec(
        _is_default_dict,
        lambda value: (getattr(value.default_factory, "__name__", None), dict(value)),
        lambda packed: defaultdict(_FACTORIES[packed[0]], checked(packed[1], dict)),
    ),
    "set": _Codec(_exactly(set), list, set, list),
    "frozenset": _Codec(_exactly(frozenset), list, frozenset, list),
    "deque": _Codec(_exactly(deque), lambda value: (list(value), value.maxlen), _unpack_deque),
    "range": _Codec(
        _exactly(range), lambda value: (value.start, value.stop, value.step), lambda packed: range(*packed)
    ),
    "bytes": _Codec(_exactly(bytes), list, bytes, list),  # only the empty one, which pickle writes as a call
    "bytearray": _Codec(_exactly(bytearray), bytes, bytearray, bytes),
    "path": _Codec(lambda value: isinstance(value, pathlib.Path), str, pathlib.Path),
    "decimal": _Codec(_exactly(decimal.Decimal), str, decimal.Decimal),
    "datetime": _iso(datetime.datetime),
    "date": _iso(datetime.date),
    "time": _iso(datetime.time),
    "timedelta": _Codec(
        _exactly(datetime.timedelta),
        lambda value: (value.days, value.seconds, value.microseconds),
        lambda packed: datetime.timedelta(*packed),
    ),
    "ndarray": _Codec(_exactly(np.ndarray), _pack_array, _unpack_array),
    "npscalar": _Codec(
        lambda value: isinstance(value, np.generic),
        lambda value: _pack_array(np.asarray(value)),
        lambda packed: _unpack_array(packed)[()],
    ),
    "python_rng": _Codec(
        _exactly(random.Random), random.Random.getstate, lambda s: _with(random.Random(), "setstate", s)
    ),
    "numpy_rng": _Codec(_exactly(np.random.Generator), lambda value: value.bit_generator.state, rng.numpy_generator),
    "numpy_legacy_rng": _Codec(
        _exactly(np.random.RandomState),
        lambda value: value.get_state(legacy=False),
        _unpack_legacy_generator,
    ),
    "torch_rng": _Codec(_exactly(torch.Generator), rng.generator_bytes, rng.generator_at, bytes),
    "arrow": _Codec(_instance_of("pyarrow", "Table"), _pack_table, _unpack_table, bytes),
    "datasets_key": _Codec(
        lambda value: (type(value).__module__, type(value).__name__) == ("datasets.builder", "Key"),
        dataclasses.astuple,
        lambda packed: import_module("datasets.builder").Key(*packed),
    ),
    "image": _Codec(
        _instance_of("PIL.Image", "Image"),
        lambda image: (image.mode, image.size, image.tobytes(), image.getpalette()),
        _unpack_image,
    ),
    "record": _Codec(lambda value: _is_record(type(value)), _pack_record, _unpack_record),
}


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
    for name, codec in _CODECS.items():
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
    codec = _CODECS[value[TAG]]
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
