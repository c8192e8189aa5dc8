"""`skip_first_batches`."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from .base import Loader


def patched_skip(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock, assigned=("__name__", "__qualname__", "__module__"))
    def skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
        """A loader that starts the current epoch at step `num_batches`, and shares its position with `dataloader`."""
        steps = operator.index(num_batches)
        if steps < 0:
            raise ValueError(f"num_batches is the step to start at, so it cannot be {steps}.")
        if isinstance(dataloader, Loader):
            return dataloader._starting_at(steps)
        inner = getattr(dataloader, "__dict__", {}).get("_loader")
        if isinstance(inner, Loader):  # XLA's wrapper, which has taken over the synchronisation of generators
            view = inner._starting_at(steps)
            view.rng_types = dataloader._rng_types
            return type(dataloader)(view, getattr(dataloader, "device", None) or dataloader._device)
        return stock(dataloader, steps)

    return skip_first_batches
