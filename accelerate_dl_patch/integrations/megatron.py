"""Megatron-LM, whose loaders are in no checkpoint.

Accelerate builds them apart from the `Accelerator`, which therefore does not know them when it saves. All that the
patch does is to say so.
"""

import functools
from typing import Any

from ..messages import warn_once
from ..patches import Function, Patch, PatchGroup


def _warning(stock: Function) -> Function:
    @functools.wraps(stock)
    def save_state(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.distributed_type == "MEGATRON_LM":
            warn_once(
                "Under Megatron-LM, save_state does not save the position of the loaders that prepare() returned, so a "
                "resume is as on stock. For a torch DataLoader, save each rank's loader.state_dict() yourself and pass "
                "it to loader.load_state_dict(). For Megatron's own datasets, set consumed_samples."
            )
        return stock(self, *args, **kwargs)

    return save_state


PATCHES = PatchGroup(
    "accelerate",
    (Patch("accelerate.accelerator", "Accelerator.save_state", _warning),),
    "a save under Megatron-LM does not warn that it holds no data position",
)
