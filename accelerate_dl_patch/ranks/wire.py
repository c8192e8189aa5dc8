"""Sending any object to one rank, with its tensors as raw buffers.

gloo sends tensors only, and torch's object collectives copy every batch several times. So a value is pickled with
protocol 5, which leaves large buffers out, and those follow as messages of their own.
"""

import io
import pickle
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..batches import is_dense, raw_bytes

_MOST_LOANS = 16
_SLACK = 64  # bytes, for numbers and names that vary in length
_SIZES = struct.Struct("<QQ")  # at the top of a message: its own size, and how many large buffers follow
_OWN_MESSAGE_BYTES = 256 * 1024  # Below this, copying a buffer into the pickle is cheaper than another message.


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...], requires_grad: bool) -> torch.Tensor:
    if isinstance(data, np.ndarray):
        tensor = torch.from_numpy(data).view(dtype).view(shape)
    elif len(data):
        tensor = torch.frombuffer(data, dtype=dtype).view(shape).clone()
    else:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    return tensor.requires_grad_() if requires_grad else tensor


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not is_dense(value):
            return NotImplemented
        data = pickle.PickleBuffer(raw_bytes(value).data)
        return _tensor, (data, value.dtype, tuple(value.shape), value.requires_grad)


class Message:
    """A pickled value. Packing is the step that can fail, so it is kept apart from sending."""

    def __init__(self, value: Any) -> None:
        self.large: list[torch.Tensor] = []
        stream = io.BytesIO()
        stream.write(bytes(_SIZES.size))
        large = self.large

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if len(raw) >= _OWN_MESSAGE_BYTES:
                large.append(torch.frombuffer(bytearray(raw) if raw.readonly else raw, dtype=torch.uint8))
            return len(raw) < _OWN_MESSAGE_BYTES

        _Pickler(stream, 5, buffer_callback=stays_inside).dump(value)
        stream.write(struct.pack(f"<{len(large)}Q", *map(len, large)))
        self.body = stream.getbuffer()
        _SIZES.pack_into(self.body, 0, len(self.body), len(large))

    @property
    def size(self) -> int:
        return len(self.body) + sum(map(len, self.large))


class Endpoint:
    """One end of the traffic from one rank to another.

    A receiver has to know a message's size. Both ends assume the size of the one before, so that batches of a
    steady shape take a single message; the rest of a longer one follows in a second.
    """

    def __init__(self) -> None:
        self._expected = _SIZES.size
        self._lent: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = []

    def _buffers(self, sizes: Sequence[int]) -> list[np.ndarray]:
        """Memory of earlier batches that nobody holds any more, if it fits: fresh pages cost more than the transfer."""
        free = [memory for memory, borrower in self._lent if borrower() is None]
        self._lent = [loan for loan in self._lent if loan[1]() is not None][-_MOST_LOANS:]
        buffers = []
        for size in sizes:
            fitting = next((place for place, memory in enumerate(free) if len(memory) == size), None)
            if fitting is not None:
                memory = free.pop(fitting)
            else:
                memory = torch.empty(size, dtype=torch.uint8, device="cpu").numpy()
            # Through a memoryview, so that views of the loan keep the loan alive and not just the memory.
            buffers.append(np.frombuffer(memory.data, np.uint8))
            self._lent.append((memory, weakref.ref(buffers[-1])))
        return buffers

    def tensors(self, message: Message) -> list[torch.Tensor]:
        expected = self._expected
        size = len(message.body)
        self._expected = size + _SLACK
        if size <= expected:
            padded = bytearray(expected)
            padded[:size] = message.body
            return [torch.frombuffer(padded, dtype=torch.uint8), *message.large]
        body = torch.frombuffer(message.body, dtype=torch.uint8)
        return [body[:expected], body[expected:], *message.large]

    def read(self, receive: Callable[[torch.Tensor], None]) -> Any:
        """The next value. `receive` reads one message into the tensor that it is given."""
        body = bytearray(self._expected)
        receive(torch.frombuffer(body, dtype=torch.uint8))
        size, count = _SIZES.unpack_from(body)
        if size > self._expected:
            body = body + bytes(size - self._expected)
            receive(torch.frombuffer(body, dtype=torch.uint8, offset=self._expected))
        self._expected = size + _SLACK
        sizes = struct.unpack_from(f"<{count}Q", body, size - 8 * count)
        large = self._buffers(sizes)
        for buffer in large:
            receive(torch.from_numpy(buffer))
        return pickle.loads(memoryview(body)[_SIZES.size :], buffers=large)
