"""Sending any object to one rank, with its tensors as raw buffers."""

import io
import pickle
import struct
from typing import Any

import numpy as np
import torch

from ..batches import is_dense, raw_bytes

OPENER_BYTES = 512  # The first message has a fixed size; it says how much follows.
_SIZES = struct.Struct("<QQ")
_OWN_MESSAGE_BYTES = 256 * 1024  # Below this, copying a buffer into the pickle is cheaper than another message.


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...], requires_grad: bool) -> torch.Tensor:
    if isinstance(data, np.ndarray):
        tensor = torch.from_numpy(data).view(dtype).view(shape)
    elif len(data):
        tensor = torch.frombuffer(data, dtype=dtype).view(shape).clone()
    else:
        tensor = torch.empty(shape, dtype=dtype)
    return tensor.requires_grad_() if requires_grad else tensor


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not is_dense(value):
            return NotImplemented
        return _tensor, (
            pickle.PickleBuffer(raw_bytes(value).data),
            value.dtype,
            tuple(value.shape),
            value.requires_grad,
        )


def pack(value: Any) -> list[torch.Tensor]:
    """The messages that carry `value`."""
    large: list[torch.Tensor] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) >= _OWN_MESSAGE_BYTES:
            large.append(torch.frombuffer(bytearray(raw) if raw.readonly else raw, dtype=torch.uint8))
        return len(raw) < _OWN_MESSAGE_BYTES

    stream = io.BytesIO()
    stream.write(bytes(_SIZES.size))
    _Pickler(stream, 5, buffer_callback=stays_inside).dump(value)
    stream.write(struct.pack(f"<{len(large)}Q", *map(len, large)))
    size = stream.tell()
    stream.write(bytes(max(0, OPENER_BYTES - size)))
    _SIZES.pack_into(stream.getbuffer(), 0, size, len(large))
    body = torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)
    return [body, *large] if size <= OPENER_BYTES else [body[:OPENER_BYTES], body[OPENER_BYTES:], *large]


def unpack(receive: Any) -> Any:
    """The value whose messages `receive(tensors)` reads into the tensors it is given."""
    body = bytearray(OPENER_BYTES)
    receive([torch.frombuffer(body, dtype=torch.uint8)])
    size, count = _SIZES.unpack_from(body)
    if size > OPENER_BYTES:
        body = body + bytes(size - OPENER_BYTES)
        receive([torch.frombuffer(body, dtype=torch.uint8, offset=OPENER_BYTES)])
    sizes = struct.unpack_from(f"<{count}Q", body, size - 8 * count)
    large = [torch.empty(each, dtype=torch.uint8, device="cpu") for each in sizes]
    receive(large)
    return pickle.loads(memoryview(body)[_SIZES.size :], buffers=[buffer.numpy() for buffer in large])
