"""The types that a checkpoint can hold although `torch.load(weights_only=True)` does not know them.

Each has a way to pack a value into plainer ones, and a way back. The way back is given what a file says, so it checks
that first.
"""

import dataclasses
import datetime
import decimal
import io
import pathlib
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from ..state.generator_kinds import BIT_GENERATORS, KINDS
from ..state.snapshot import Snapshot

_LARGE_SNAPSHOT = 2**14  # bytes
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


def _generator(name: str, packs_into: type) -> _Codec:
    kind = KINDS[name]

    def accepts(value: Any) -> bool:
        return type(value) is kind.type or (name == "bits" and type(value) in BIT_GENERATORS.values())

    return _Codec(accepts, kind.get, kind.at, packs_into)


def _is_default_dict(value: Any) -> bool:
    return type(value) is defaultdict and value.default_factory in _FACTORIES.values()


def _iso(kind: Any) -> _Codec:
    return _Codec(_exactly(kind), kind.isoformat, kind.fromisoformat)


CODECS: dict[str | None, _Codec] = {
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
    "python_rng": _generator("python", tuple),
    "numpy_rng": _generator("numpy", dict),
    "numpy_legacy_rng": _generator("legacy", object),
    "numpy_bits": _generator("bits", dict),
    "numpy_seeds": _generator("sequence", dict),
    "torch_rng": _generator("torch", bytes),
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
