"""A shuffling sampler that never builds its permutation.

A Feistel network is a small cipher, so it maps each place in the epoch to another index. Any part of the order can be
worked out from its places alone, which is what makes seeking free.
"""

import hashlib
import math
from collections.abc import Iterator, Sized

import numpy as np
from torch.utils.data import Sampler

_ROUNDS = 12
_SMALLEST_SIDE = 8  # A smaller square gives visibly uneven permutations.
_ODD = np.array([0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93], np.uint64)  # multipliers that mix the bits well
_SHIFT = np.uint64(29)
_BLOCK = 1024


class FeistelSampler(Sampler[int]):
    """Shuffles a dataset of any size in constant memory, and seeks in constant time.

    The order depends on `seed` and the epoch alone, so it is the same on every rank. A prepared loader sets the
    epoch; with a bare `DataLoader`, call `set_epoch`.

    Args:
        data_source: The dataset, or its length.
        seed: Selects the sequence of permutations.
    """

    def __init__(self, data_source: Sized | int, seed: int = 0) -> None:
        self.size = data_source if isinstance(data_source, int) else len(data_source)
        if not 0 <= self.size <= 2**62:
            raise ValueError(f"FeistelSampler needs a length from 0 to 2**62, not {self.size}.")
        self.seed = int(seed)
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[int]:
        order = Permutation(self.size, self.seed, self.epoch)
        for start in range(0, self.size, _BLOCK):
            yield from order[start : start + _BLOCK].tolist()


class Permutation:
    """A keyed bijection of `range(size)`, computed a slice at a time. Checkpoints rely on it never changing."""

    def __init__(self, size: int, seed: int, epoch: int) -> None:
        self._size = size
        self._side = np.uint64(max(_SMALLEST_SIDE, math.isqrt(size) + 1))
        self._keys = np.frombuffer(hashlib.shake_128(f"{seed}/{int(epoch)}".encode()).digest(8 * _ROUNDS), "<u8")

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, places: slice) -> np.ndarray:
        values = self._encipher(np.arange(*places.indices(self._size), dtype=np.uint64))
        # The network permutes the next square number. Following its cycles back into range keeps it a bijection.
        while (outside := np.flatnonzero(values >= np.uint64(self._size))).size:
            values[outside] = self._encipher(values[outside])
        return values

    def _encipher(self, values: np.ndarray) -> np.ndarray:
        left, right = np.divmod(values, self._side)
        for key in self._keys:
            mixed = (right + key) * _ODD[0]
            mixed ^= mixed >> _SHIFT
            mixed *= _ODD[1]
            shifted = (left + (mixed >> _SHIFT)) % self._side
            left = right
            right = shifted
        return left * self._side + right
