"""Checksums that stand in for batches when two runs are compared.

The runs are separate processes, and their batches may be large. One number for each field is cheap to pass on, and
still lets a report name the field that differs.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ... import batches

Checksums = dict[str, int]  # by the path of a field, such as "batch['input_ids']"

_DEEPEST_OBJECT = 3  # Objects may refer to each other in a circle.


def checksums_of(batch: Any, path: str = "batch") -> Checksums:
    return dict(_walk(batch, path, _DEEPEST_OBJECT))


def _walk(node: Any, path: str, depth: int) -> Iterator[tuple[str, int]]:
    for name, leaf in batches.leaves(node, path):
        if isinstance(leaf, torch.Tensor):
            yield name, batches.checksum(leaf.to_dense().as_subclass(torch.Tensor))
        elif getattr(leaf, "dtype", None) == "O":
            # The bytes of a NumPy array of objects are addresses.
            yield name, batches.checksum(repr(leaf.tolist()))
        elif hasattr(leaf, "tobytes"):
            yield name, batches.checksum(leaf.tobytes())
        elif depth and getattr(leaf, "__dict__", None):
            yield from _walk(vars(leaf), name, depth - 1)
        else:
            yield name, batches.checksum(leaf)


def samples_of(batch: Any) -> list[Checksums]:
    """A batch that has no rows counts as one sample."""
    rows = _rows_in(batch)
    if rows is None:
        return [checksums_of(batch)]
    samples: list[Checksums] = [{} for _ in range(rows)]
    for path, column in _columns(batch, "batch", rows):
        for sample, value in zip(samples, column, strict=True):
            sample.update(checksums_of(value, path))
    return samples


def _rows_in(batch: Any) -> int | None:
    rows = batches.guess_rows(batch)
    if rows is not None:
        return rows
    # Without arrays, as with raw text, a list has an entry for each sample.
    columns = batch.values() if isinstance(batch, Mapping) else [batch]
    return next((len(column) for column in columns if isinstance(column, list)), None)


def _columns(node: Any, path: str, rows: int) -> Iterator[tuple[str, Any]]:
    """The parts of a batch that have an entry for each row. Values that belong to the whole batch are left out."""
    children = batches.fields_of(node)
    if children is None:
        if getattr(node, "ndim", 0) and len(node) == rows:
            yield path, node
    elif isinstance(node, (list, tuple)) and len(node) == rows and batches.guess_rows(node) != rows:
        yield path, node
    else:
        for key, child in children.items():
            yield from _columns(child, f"{path}[{key!r}]", rows)
