"""Megatron-LM, whose loaders are in no checkpoint.

Accelerate builds them apart from the `Accelerator`, which therefore does not know them when it saves. All that the
patch does is to say so.
"""

from typing import Any

from ..messages import warn_once


def warn_at_save(accelerator: Any) -> None:
    if accelerator.distributed_type == "MEGATRON_LM":
        warn_once(
            "Under Megatron-LM, save_state does not save the position of the loaders that prepare() returned, so a "
            "resume is as on stock. For a torch DataLoader, save each rank's loader.state_dict() yourself and pass "
            "it to loader.load_state_dict(). For Megatron's own datasets, set consumed_samples."
        )
