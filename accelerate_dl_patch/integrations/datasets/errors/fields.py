"""What a sample holds as plain values, and the rows of a table that hold the same."""

import math
import reprlib
from typing import Any

_SCALARS = (str, bytes, int, float, type(None))

_short = reprlib.Repr()
_short.maxstring = 80
_short.maxdict = 6


def fields_of(row: dict[str, Any]) -> dict[str, Any]:
    """Those inside a dict too, such as an image's bytes, under the names that a flattened table has."""
    flat: dict[str, Any] = {}
    for name, value in row.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": part for key, part in value.items()}
        else:
            flat[name] = value.tolist() if hasattr(value, "tolist") else value
    return {name: value for name, value in flat.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, (list, dict)):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _SCALARS)


def shown(fields: dict[str, Any]) -> str:
    return _short.repr({name: value for name, value in fields.items() if not isinstance(value, bytes)})


def rows_like(table: Any, fields: dict[str, Any]) -> list[int]:
    """Those that agree in all columns that both have. If that leaves several, they have to be equal in the rest too."""
    flat = table.flatten()
    names = sorted((name for name in flat.column_names if name in fields), key=lambda name: flat[name].nbytes)
    numbers = list(range(len(table))) if names else []
    for name in names:
        values = flat[name].take(numbers).to_pylist() if numbers else []
        numbers = [number for number, value in zip(numbers, values, strict=True) if _are_equal(value, fields[name])]
    are_alike = all(table.slice(number, 1).equals(table.slice(numbers[0], 1)) for number in numbers[1:])
    return numbers if are_alike else []


def _are_equal(stored: Any, given: Any) -> bool:
    """A float may have lost digits on its way."""
    if stored == given:
        return True
    if isinstance(stored, list) and isinstance(given, list):
        return len(stored) == len(given) and all(map(_are_equal, stored, given))
    return isinstance(stored, float) and isinstance(given, float) and math.isclose(stored, given, rel_tol=1e-6)
