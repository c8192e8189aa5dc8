"""Undoing the passes that come between a load and the training loop.

The saved run made no peek, evaluation or pass for statistics at that point. So once they are over, the generators and
the loaders go back to how those passes found them. Between two epochs it may well have made some, so there only those
are undone that are known not to belong there.
"""

from collections.abc import Callable, Sequence

import torch

from ..checkpoint.position import Loop, Position
from ..state import rng
from . import sites
from .sites import Opener

Rewind = Callable[[], None]


class Detour:
    def __init__(self) -> None:
        self._awaited: set[Loop] = set()  # of the loaded positions, until the script trains
        self.is_inside_epoch = False  # whether one of them was saved inside its loop, with more steps to come
        self._rng_state: rng.RngState | None = None
        self._seed = 0
        self._rewinds: Sequence[Rewind] = ()

    def expect(self, position: Position) -> None:
        if position.trains:
            self._awaited.add(position.loop)
            self.is_inside_epoch |= position.is_mid_epoch and position.was_inside_loop and not position.capped

    def is_prelude(self, opener: Opener) -> bool:
        """Whether the saved run made this pass once, before its epochs."""
        return any(sites.is_at(opener.next, site) for loop in self._awaited for site in loop.before_epochs)

    def is_made_by(self, opener: Opener, own: Loop | None) -> bool:
        """Whether a pass is a detour. `own` is what the saved run has seen of training on the pass's loader."""
        if self.is_inside_epoch or self.is_prelude(opener):
            return True
        if own is None or not own.sites or own not in self._awaited:
            return False
        return not any(sites.is_at(opener.next, site) for site in own.in_each_epoch)

    def begin(self, rewinds: Callable[[], Sequence[Rewind]]) -> None:
        """Unless it has begun already."""
        if self._rng_state is None:
            self._rng_state = rng.capture()
            self._seed = torch.initial_seed()
            self._rewinds = rewinds()

    def undo(self) -> None:
        if self._rng_state is not None and torch.initial_seed() == self._seed:  # A new seed is the script's choice.
            rng.restore(self._rng_state)
        for rewind in self._rewinds:
            rewind()
        self.keep()

    def keep(self) -> None:
        self._rng_state = None
        self._rewinds = ()

    def end(self) -> None:
        """The script trains, or loads another checkpoint."""
        self.keep()
        self._awaited.clear()
        self.is_inside_epoch = False


detour = Detour()
