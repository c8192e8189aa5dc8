"""`skip_first_batches`, for the patch's own loaders and for the wrappers around them."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

from ..patches import Function
from . import new_options
from .base import Loader, starting_at

# For each kind of wrapper around a loader: its skip, which returns None for anything else. `integrations/` fills it.
WRAPPER_SKIPS: list[Callable[[Any, int], Any]] = []


def patched_skip(stock: Function) -> Function:
    signature = inspect.signature(stock)

    @functools.wraps(stock, assigned=("__name__", "__qualname__", "__module__"))
    def skip_first_batches(dataloader: Any, num_batches: int = 0, *args: Any, **kwargs: Any) -> Any:
        """A loader that starts the current epoch at a later step, and shares its position with `dataloader`.

        Args:
            dataloader: A prepared loader. Any other gets stock's treatment.
            num_batches: How many of the epoch's steps to leave out.
        """
        given = signature.bind(dataloader, num_batches, *args, **kwargs).arguments
        steps = operator.index(num_batches)
        if steps < 0:
            raise ValueError(f"num_batches is the step to start at, so it cannot be {steps}.")
        for skip in (_skip_our_own, *WRAPPER_SKIPS):
            if (rest := skip(dataloader, steps)) is not None:
                new_options.warn_if_used(stock, given, known=("dataloader", "num_batches"))
                return rest
        return stock(dataloader, steps, *args, **kwargs)

    return skip_first_batches


def _skip_our_own(loader: Any, steps: int) -> Loader | None:
    return starting_at(loader, steps) if isinstance(loader, Loader) else None
