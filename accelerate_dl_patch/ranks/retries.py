"""How often, and after which pauses, a reader is opened again after a fault that may pass."""

import time

from ..messages import logger
from ..process import process_count, process_rank
from ..sources.faults import summary_of
from .rendezvous import timeout

PAUSES = (0.25, 1, 3, 9)  # seconds


class Retries:
    """Of one batch."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._made = 0
        # The other ranks wait meanwhile. They should get the real error, and not their own timeout.
        self._limit = timeout().total_seconds() / 2 if process_count() > 1 else float("inf")

    def pause(self, error: Exception) -> bool:
        """False if there is to be no further try."""
        if self._made == len(PAUSES) or time.monotonic() - self._began > self._limit:
            return False
        seconds = min(PAUSES[self._made], self._limit / 2 ** (len(PAUSES) + 1 - self._made))
        self._made += 1
        logger.warning(
            f"Rank {process_rank()} could not read its next batch ({summary_of(error)}). It opens the data again at "
            f"that place in {seconds:.2g} s, which is retry {self._made} of {len(PAUSES)}."
        )
        time.sleep(seconds)
        return True
