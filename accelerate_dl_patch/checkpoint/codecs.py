"""The types that a checkpoint can hold although `torch.load(weights_only=True)` does not know them.

Each has a way to pack a value into plainer ones, and a way back. The way back is given what a file says, so it checks
that first.
"""

import datetime
import decimal
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..state.generators import BIT_GENERATORS, KINDS
from ..state.snapshot import Snapshot

_LARGE_SNAPSHOT = 2**14  # bytes
_FACTORIES = {None: None, "list": list, "dict": dict, "set": set, "int": int, "float": float}


class Codec(NamedTuple):
    accepts: Callable[[Any], bool]
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]
    packs_into: type = object  # A file that gives `set` a range, or `bytes` a number, could ask for any memory.


def _exactly(kind: type) -> Callable[[Any], bool]:
    return lambda value: type(value) is kind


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


def _generator(name: str, packs_into: type) -> Codec:
    kind = KINDS[name]

    def accepts(value: Any) -> bool:
        return type(value) is kind.type or (name == "bits" and type(value) in BIT_GENERATORS.values())

    return Codec(accepts, kind.get, kind.at, packs_into)


def _is_default_dict(value: Any) -> bool:
    return type(value) is defaultdict and value.default_factory in _FACTORIES.values()


def _iso(kind: Any) -> Codec:
    return Codec(_exactly(kind), kind.isoformat, kind.fromisoformat)


# By the name that a checkpoint holds. `integrations/` adds the types of other libraries.
CODECS: dict[str, Codec] = {
    "pickle": Codec(
        lambda value: type(value) is Snapshot and value.is_plain and len(value.pickled) >= _LARGE_SNAPSHOT,
        lambda snapshot: (snapshot.pickled, snapshot.parts),
        lambda packed: Snapshot.of_plain_pickle(*packed),
    ),
    "frozen": Codec(_exactly(Snapshot), lambda snapshot: snapshot.thaw(read_only=True), Snapshot),
    "long": Codec(_exactly(int), hex, lambda digits: int(digits, 16), str),
    "pairs": Codec(_exactly(dict), lambda value: list(value.items()), _from_pairs, list),
    "ordered": Codec(
        _exactly(OrderedDict), lambda value: list(value.items()), lambda pairs: OrderedDict(_from_pairs(pairs)), list
    ),
    "counter": Codec(_exactly(Counter), dict, Counter, dict),
    "defaultdict": Codec(
        _is_default_dict,
        lambda value: (getattr(value.default_factory, "__name__", None), dict(value)),
        lambda packed: defaultdict(_FACTORIES[packed[0]], checked(packed[1], dict)),
    ),
    "set": Codec(_exactly(set), list, set, list),
    "frozenset": Codec(_exactly(frozenset), list, frozenset, list),
    "deque": Codec(_exactly(deque), lambda value: (list(value), value.maxlen), _unpack_deque),
    "range": Codec(_exactly(range), lambda value: (value.start, value.stop, value.step), lambda packed: range(*packed)),
    "bytes": Codec(_exactly(bytes), list, bytes, list),  # only the empty one, which pickle writes as a call
    "bytearray": Codec(_exactly(bytearray), bytes, bytearray, bytes),
    "path": Codec(lambda value: isinstance(value, pathlib.Path), str, pathlib.Path),
    "decimal": Codec(_exactly(decimal.Decimal), str, decimal.Decimal),
    "datetime": _iso(datetime.datetime),
    "date": _iso(datetime.date),
    "time": _iso(datetime.time),
    "timedelta": Codec(
        _exactly(datetime.timedelta),
        lambda value: (value.days, value.seconds, value.microseconds),
        lambda packed: datetime.timedelta(*packed),
    ),
    "ndarray": Codec(_exactly(np.ndarray), _pack_array, _unpack_array),
    "npscalar": Codec(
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
}
