"""Operations on batches of any structure.

A batch is whatever the collator returns. Mappings, lists, tuples and dataclasses are looked into, and all else is a
leaf. A container that is met again inside itself is a leaf too, so that a batch with a cycle ends.
"""

import copy
import dataclasses
import operator
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

Seen = tuple[Any, ...]  # the containers above a node

_ARRAYS = (Tensor, np.ndarray)
_SCALARS = (str, bytes, int, float)


def fields_of(node: Any) -> dict[Any, Any] | None:
    """The children of a container by key, or None for a leaf."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, (list, tuple)):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {
            field.name: getattr(node, field.name) for field in dataclasses.fields(node) if hasattr(node, field.name)
        }
    return None


def _rebuilt(node: Any, fields: dict[Any, Any]) -> Any:
    kind: Any = type(node)
    if isinstance(node, (list, tuple)):
        return kind(*fields.values()) if hasattr(node, "_fields") else kind(fields.values())
    if isinstance(node, Mapping) and not hasattr(node, "__setitem__"):
        return kind(fields)
    clone = copy.copy(node)
    for key, value in fields.items():
        if isinstance(node, Mapping):
            clone[key] = value
        else:
            object.__setattr__(clone, key, value)  # frozen dataclasses too
    return clone


def _fields_once(node: Any, seen: Seen) -> dict[Any, Any] | None:
    """Like `fields_of`, but None for a container that the walk is inside already."""
    return None if any(node is above for above in seen) else fields_of(node)


def leaves(node: Any, path: str = "batch", seen: Seen = ()) -> Iterator[tuple[str, Any]]:
    fields = _fields_once(node, seen)
    if fields is None:
        yield path, node
    else:
        for key, child in fields.items():
            yield from leaves(child, f"{path}[{key!r}]", (*seen, node))


def map_leaves(change: Callable[..., Any], node: Any, *others: Any) -> Any:
    """`node` with each leaf replaced by `change(leaf, *the same leaf of the others)`."""
    fields = fields_of(node)
    if fields is None:
        return change(node, *others)
    theirs = [fields_of(other) or {} for other in others]
    return _rebuilt(node, {key: map_leaves(change, child, *(t[key] for t in theirs)) for key, child in fields.items()})


def to_device(node: Any, device: Any, non_blocking: bool, seen: Seen = ()) -> Any:
    """Like Accelerate's `send_to_device`, but it also looks inside dataclasses."""
    if type(node) is dict and not seen:  # the usual batch, at a third of the cost
        moved = node.copy()
        for key, child in node.items():
            if type(child) is not Tensor or child.device != device:
                moved[key] = to_device(child, device, non_blocking, (*seen, node))
        return moved
    if type(node) is Tensor:
        return node if node.device == device else node.to(device, non_blocking=non_blocking)
    if node is None or isinstance(node, _SCALARS):
        return node
    if hasattr(node, "to"):
        return send_to_device(node, device, non_blocking=non_blocking)
    fields = _fields_once(node, seen)
    if fields is None:
        return node
    # Energon keeps hundreds of bookkeeping values per batch in fields such as `__restore_key__`.
    is_record = dataclasses.is_dataclass(node)
    moved = dict(fields)
    for key, child in fields.items():
        if not (is_record and str(key).startswith("__")):
            moved[key] = to_device(child, device, non_blocking, (*seen, node))
    return node if all(map(operator.is_, moved.values(), fields.values())) else _rebuilt(node, moved)


def plain_rows(batch: Any) -> int | None:
    """The common first dimension of a batch made of tensors alone; None for any other."""
    sizes = {len(leaf) if isinstance(leaf, Tensor) and leaf.ndim else None for _, leaf in leaves(batch)}
    return sizes.pop() if len(sizes) == 1 else None


def guess_rows(batch: Any) -> int | None:
    for _, leaf in leaves(batch):
        if isinstance(leaf, _ARRAYS) and leaf.ndim:
            return len(leaf)
    return None


def joined(batches: Sequence[Any]) -> Any | None:
    """Plain batches end to end; None if their structures, shapes or dtypes differ."""
    forms = [[(path, leaf.dtype, leaf.shape[1:]) for path, leaf in leaves(batch)] for batch in batches]
    if any(set(form) != set(forms[0]) for form in forms):
        return None
    return map_leaves(lambda *tensors: torch.cat(tensors), *batches)


def copied(batch: Any) -> Any:
    """As stock's joining leaves a batch: each tensor is contiguous, and has memory of its own."""
    return _map_tensors(_copy_of, batch)


def unstrided(batch: Any) -> Any:
    """The same for a batch that is copied anyway, by pinning or on its way to a GPU. Those keep strides."""
    return _map_tensors(lambda tensor: _copy_of(tensor) if _is_strided_view(tensor) else tensor, batch)


def _is_strided_view(tensor: Tensor) -> bool:
    return is_dense(tensor) and not tensor.is_contiguous()


def _copy_of(tensor: Tensor) -> Tensor:
    # `clone` would leave a transposed tensor transposed.
    return torch.cat([tensor]) if _is_strided_view(tensor) else tensor.clone()


def _map_tensors(change: Callable[[Tensor], Tensor], node: Any, seen: Seen = ()) -> Any:
    """Containers without a changed tensor are kept."""
    if isinstance(node, Tensor):
        return change(node)
    fields = None if isinstance(node, _SCALARS) else _fields_once(node, seen)
    if fields is None:
        return node
    above = (*seen, node)
    changed = {key: _map_tensors(change, child, above) for key, child in fields.items()}
    if all(map(operator.is_, changed.values(), fields.values())):
        return node
    return changed if type(node) is dict else _rebuilt(node, changed)


def take(node: Any, wanted: list[int], rows: int, path: str = "batch") -> Any:
    """The `wanted` samples of a batch of `rows` samples. Values that belong to the whole batch are kept."""
    if isinstance(node, _ARRAYS) and node.ndim:
        if len(node) != rows:
            raise ValueError(
                f"split_batches cannot split {path}: its first dimension is {len(node)}, but the batch has {rows} "
                "samples. Turn split_batches off, so that each rank gets a whole batch, or pass slice_fn_for_dispatch."
            )
        return node[wanted]
    fields = fields_of(node)
    if fields is None:
        return node
    if type(node) in (list, tuple) and len(node) == rows and not _holds_columns(node, rows):
        return type(node)(node[row] for row in wanted)
    return _rebuilt(node, {key: take(child, wanted, rows, f"{path}[{key!r}]") for key, child in fields.items()})


def _holds_columns(items: Sequence[Any], rows: int) -> bool:
    """Tell `[inputs, labels]` from a list with one entry per sample, when both have `rows` entries."""
    sized = all((isinstance(item, _ARRAYS) and item.ndim) or isinstance(item, (list, tuple)) for item in items)
    if sized and any(isinstance(item, _ARRAYS) for item in items):
        return all(len(item) == rows for item in items)
    return all(guess_rows(item) == rows for item in items)


def raw_bytes(tensor: Tensor) -> np.ndarray:
    tensor = tensor.contiguous()
    try:
        array = tensor.numpy(force=True)
    except TypeError:  # a dtype that NumPy lacks
        flat = tensor.detach().cpu().resolve_conj().resolve_neg()
        array = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
    return array.reshape(-1).view(np.uint8)


def is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and not (value.is_quantized or value.is_nested)


def checksum(leaf: Any) -> int:
    """Equal for equal data in any process. Objects of unknown types count as equal."""
    if is_dense(leaf):
        return zlib.crc32(raw_bytes(leaf).data)
    if isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype != object:
        return zlib.crc32(leaf.tobytes())
    return zlib.crc32(repr(leaf).encode()) if isinstance(leaf, _SCALARS) else 0


def fingerprint(batch: Any) -> int:
    # A sum, because the order of a dict's keys may come from a set.
    return sum(zlib.crc32(path.encode(), checksum(leaf)) for path, leaf in leaves(batch))
