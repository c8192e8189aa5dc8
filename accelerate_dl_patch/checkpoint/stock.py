"""Reading the loader states that Accelerate and torchdata write without the patch.

They hold a count of batches, with stock's look-ahead partly taken off. That gives a step, and nothing else.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate.data_loader import DataLoaderShard

from ..errors import CheckpointError
from ..messages import warn_once
from .encoding import from_bytes
from .layout import DISPATCHED, Layout
from .position import Position

_SHARDS_SUBTRACT_TOO = "adjust_state_dict_for_prefetch" not in vars(DataLoaderShard)  # as older versions do


def is_stock_state(state: Any) -> bool:
    return isinstance(state, Mapping) and ("_num_yielded" in state or "_snapshot" in state)


def position_of(state: Mapping[str, Any], epoch: int, layout: Layout) -> Position:
    dispatched = layout.mode == DISPATCHED
    batches_per_step = layout.world if dispatched and not layout.split_batches else 1
    if "_snapshot" in state:
        step = (state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"]) // batches_per_step
    else:  # Stock's dispatcher takes its look-ahead off this count, and off the other one not at all.
        step = -(-state["_num_yielded"] // batches_per_step)
        if step and not dispatched and _SHARDS_SUBTRACT_TOO:
            step += layout.world - 1
    warn_once(
        "This loader state was written without accelerate_dl_patch. It gives the step but neither the epoch nor the "
        "shuffle order, so samples of this epoch may be lost or repeated. Checkpoints from now on are exact."
    )
    return Position(epoch, 0 if state.get("_iterator_finished") else step)


def read(folder: Path, index: int) -> Mapping[str, Any] | None:
    path = folder / f"dl_state_dict{f'_{index}' if index else ''}.bin"
    try:
        return from_bytes(path.read_bytes()) if path.exists() else None
    except Exception as error:
        raise CheckpointError(
            f"{path} is damaged, or holds objects that cannot be loaded safely. "
            "Use an earlier checkpoint, or delete the file to start the epoch anew."
        ) from error
