"""Doing a piece of work with the global generators as rank 0 has them, so that all ranks shuffle alike.

Each rank gets its own generators back afterwards. One that is equal to rank 0's is simply used, as on stock.
"""

import random
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from ..state import rng
from .contract import Relay

T = TypeVar("T")

# In the order of an `RngState`.
_ONE_DRAW: tuple[Callable[[], object], ...] = (random.random, np.random.random, partial(rng.draw_seed, None))


def with_rng_of_rank_zero(relay: Relay, number: int, work: Callable[[], T]) -> T:
    """`number` names the place in the pass: 0 for its opening, and else one more than what has been read."""
    own = rng.capture()
    theirs = relay.share(number, own)
    if theirs == own:
        return work()
    rng.restore(theirs)
    try:
        return work()
    finally:
        drawn = rng.differences(rng.capture(), theirs)
        rng.restore(rng.differences(own, theirs))
        # An `RngLog` has to see the same reads draw on all ranks.
        for draw, change, mine, other in zip(_ONE_DRAW, drawn, own, theirs, strict=False):
            if change is not None and mine != other:
                draw()
