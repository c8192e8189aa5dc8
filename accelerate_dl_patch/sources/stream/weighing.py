"""What it takes to hold a worker's reply for long: its size, and memory of this process's own for its tensors.

Tensors arrive in shared memory, which is scarce in a container, and take a file descriptor each.
"""

import io
import pickle
from typing import Any

import torch

_SHARED_BYTES = 8 * 2**20  # the least that something counts if it stays in shared memory, so that few are held
_SLACK_BYTES = 2**20  # that a copy may hold beyond twice its tensor, which may be a slice of a whole dataset


class _Walker(pickle.Pickler):
    """Pickling is what finds the tensors, and the size, of an object of any class."""

    def __init__(self) -> None:
        self.pickled = io.BytesIO()
        self.sizes: list[int] = []
        self._copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}  # so that views stay views of each other
        sizes = self.sizes
        super().__init__(self.pickled, 5, buffer_callback=lambda buffer: sizes.append(memoryview(buffer).nbytes))

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        self.sizes.append(self._take_out(value))
        return tuple, ([vars(value), value._base],)  # noqa: SLF001  A view keeps the tensor that it is of.

    def _take_out(self, tensor: torch.Tensor) -> int:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return _SHARED_BYTES
        storage = tensor.untyped_storage()
        if not (tensor.is_cpu and storage.is_shared()):
            return storage.nbytes()
        if storage in self._copies:
            added = 0
        elif storage.nbytes() > 2 * tensor.nbytes + _SLACK_BYTES:
            return max(storage.nbytes(), _SHARED_BYTES)
        else:
            self._copies[storage] = storage.clone()
            added = storage.nbytes()
        with torch.no_grad():
            tensor.set_(self._copies[storage], tensor.storage_offset(), tensor.size(), tensor.stride())
        return added


def take_out_of_shared_memory(reply: Any) -> int:
    """In place. Returns the reply's size in bytes."""
    walker = _Walker()
    try:
        walker.dump(reply)
    except Exception:  # Some objects can only be pickled by a worker.
        walker.sizes.append(_SHARED_BYTES)
    return sum(walker.sizes) + walker.pickled.tell()
