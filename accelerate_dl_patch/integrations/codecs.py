"""The types of other libraries that a checkpoint can hold, because they turn up in shuffle buffers and in states.

None of the libraries is imported unless a value or a file needs it.
"""

import dataclasses
import io
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from ..checkpoint.codecs import Codec

# Classes of these libraries are rebuilt from their attributes, without calling any of their code.
_RECORD_MODULES = ("megatron.energon", "transformers.tokenization_utils_base", "transformers.feature_extraction_utils")


def _instance_of(module: str, name: str) -> Callable[[Any], bool]:
    return lambda value: module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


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


DATASETS_KEY = ("datasets.builder", "Key")  # a pair of numbers that `datasets` keeps beside each example


def maker_of_keys() -> type:
    """For `PLAIN_CLASSES`."""
    from datasets.builder import Key

    class Maker:
        def __new__(cls) -> Any:
            return object.__new__(Key)

    return Maker


LIBRARY_CODECS = {
    "arrow": Codec(_instance_of("pyarrow", "Table"), _pack_table, _unpack_table, bytes),
    "datasets_key": Codec(
        lambda value: (type(value).__module__, type(value).__name__) == DATASETS_KEY,
        dataclasses.astuple,
        lambda packed: import_module("datasets.builder").Key(*packed),
    ),
    "image": Codec(
        _instance_of("PIL.Image", "Image"),
        lambda image: (image.mode, image.size, image.tobytes(), image.getpalette()),
        _unpack_image,
    ),
    "record": Codec(lambda value: _is_record(type(value)), _pack_record, _unpack_record),
}
