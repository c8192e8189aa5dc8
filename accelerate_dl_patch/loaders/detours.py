"""Undoing the passes that come between a load and the training loop.

The saved run made no peek, evaluation or pass for statistics at that point. So once they are over, the generators and
the loaders go back to how those passes found them.
"""

from collections.abc import Callable, Sequence

import torch

from ..state import rng

Rewind = Callable[[], None]


class Detour:
    def __init__(self) -> None:
        self.is_expected = False  # from a load until the script trains
        self._draws: rng.RngState | None = None
        self._seed = 0
        self._rewinds: Sequence[Rewind] = ()

    def expect(self) -> None:
        self._forget()
        self.is_expected = True

    def begin(self, rewinds: Callable[[], Sequence[Rewind]]) -> None:
        """Unless it has begun already."""
        if self._draws is None:
            self._draws = rng.capture()
            self._seed = torch.initial_seed()
            self._rewinds = rewinds()

    def undo(self) -> None:
        if self._draws is not None and torch.initial_seed() == self._seed:  # A new seed is the script's choice.
            rng.restore(self._draws)
        for rewind in self._rewinds:
            rewind()
        self._forget()

    def end(self) -> None:
        self._forget()
        self.is_expected = False

    def _forget(self) -> None:
        self._draws = None
        self._rewinds = ()


detour = Detour()
