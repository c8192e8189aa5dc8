"""What reading changes besides the dataset's own state."""

from typing import Any

from torch.utils.data import get_worker_info

from . import rng
from .drift import Drift
from .generators import Generators, restore_generators
from .nearby import nearby


def counters_of(collate_fn: Any) -> Drift:
    """Made at `prepare`. A collator's lists and parts, such as its tokenizer, are settings."""
    return Drift(collate_fn, limit=0, depth=0)


class SideEffects:
    """The generators near `root`, the collator's `counters` and, in a worker, the global generators."""

    def __init__(self, root: Any, counters: Drift) -> None:
        self._owners, self._counters = nearby(root), counters
        self._generators = Generators(self._owners)
        self._in_worker = get_worker_info() is not None
        self.exist = self._in_worker or bool(self._generators.slots) or counters.has_values

    def capture(self) -> dict[str, Any]:
        drawn = rng.capture() if self._in_worker else None
        return {"generators": self._generators.capture(), "counters": self._counters.values(), "rng": drawn}

    def restore(self, state: dict[str, Any]) -> None:
        restore_generators(self._owners, state["generators"])
        self._counters.restore_values(state["counters"])
        if self._in_worker and state["rng"]:
            rng.restore(state["rng"])
