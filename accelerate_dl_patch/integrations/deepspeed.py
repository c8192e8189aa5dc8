"""`Accelerator.prepare` under DeepSpeed, which has a loop of its own over the things to prepare.

That loop passes over a loader that is no `DataLoader`, so no checkpoint would hold its position. Such loaders are
prepared afterwards, which leaves DeepSpeed to work out its batch sizes from the same objects as on stock.
"""

import functools
from typing import Any

from ..patches import Function, Patch, PatchGroup
from ..preparing.prepare import is_foreign_loader
from . import ulysses


def patched_prepare_deepspeed(stock: Function) -> Function:
    @functools.wraps(stock)
    def _prepare_deepspeed(self: Any, *given: Any, **kwargs: Any) -> Any:
        results = list(stock(self, *given, **kwargs))
        for place, (before, after) in enumerate(zip(given, results, strict=True)):
            ulysses.note(after)
            if after is before and is_foreign_loader(before):
                results[place] = self.prepare_data_loader(before)
        return tuple(results)

    return _prepare_deepspeed


PATCHES = PatchGroup(
    "accelerate",
    (Patch("accelerate.accelerator", "Accelerator._prepare_deepspeed", patched_prepare_deepspeed),),
    "under DeepSpeed, prepare a loader that is no DataLoader with accelerator.prepare_data_loader",
)
