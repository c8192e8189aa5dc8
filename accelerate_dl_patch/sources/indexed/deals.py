"""The batches of indices that have been taken from the sampler, and that have yet to be loaded."""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from ..share import real_part
from .order import Dealer


@dataclass(slots=True)
class Deal:
    indices: Any
    valid_fraction: float | None
    samples: int  # `Order.samples` after it
    checksum: int  # and `Order.checksum`

    def without(self, places: Collection[int]) -> tuple[int, float | None]:
        """How many samples are left, and the `valid_fraction` of those or of the padding that stands for them."""
        size = len(self.indices)
        real = size if self.valid_fraction is None else round(size * self.valid_fraction)
        kept = size - len(places)
        return kept, real_part(real - sum(place < real for place in places), max(kept, 1))


class Deals:
    """Each iteration begins with those that are still `pending`, so none is lost with a worker."""

    def __init__(self, dealer: Dealer) -> None:
        self._dealer = dealer
        self.pending: deque[Deal] = deque()  # The reader takes out those that it has loaded.
        self.has_failed = False  # whether the sampler has raised, after which it cannot go on
        self._has_ended = False

    def __iter__(self) -> Iterator[Deal]:
        yield from list(self.pending)
        order = self._dealer.order
        while not self._has_ended:
            try:
                dealt = self._dealer.deal()
            except Exception:
                self.has_failed = True
                raise
            if dealt is None:
                self._has_ended = True
                return
            deal = Deal(*dealt, order.samples, order.checksum)
            self.pending.append(deal)
            yield deal
