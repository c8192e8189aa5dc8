"""The files that stock writes: its loaders' states, and each rank's random state.

A loader's state holds a count of batches, with stock's look-ahead partly taken off. That gives a step, and nothing
else. A random state that cannot be read is passed over by stock's own load, so it is checked here first.
"""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import DataLoaderShard

from ..errors import CheckpointError
from ..messages import warn_inexact, warn_once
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


def numpy_arrays_allowed() -> Any:
    """Accelerate before 1.1 cannot read its own random states on a torch that defaults to `weights_only`."""
    words = [type(np.dtype(np.uint32)), type(np.dtype(np.uint64))]  # No version allows the second, which Philox has.
    needed = [np.ndarray, np.dtype, *words, np.empty(0).__reduce__()[0]]
    allowed = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([each for each in needed if each not in allowed])  # type: ignore[misc]


def check_random_states(folder: Path, ranks: Sequence[int], own: int) -> None:
    """Raises if the file of one of `ranks` is damaged."""
    for rank in ranks:
        path = folder / f"random_states_{rank}.pkl"
        if rank == own or not _is_whole_archive(path):
            _check_random_state(path)


def _check_random_state(path: Path) -> None:
    if not path.exists():
        return
    try:
        with numpy_arrays_allowed():
            torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if not _is_whole_archive(path):
            raise CheckpointError(f"{path} is damaged. Use an earlier checkpoint, or delete the file.") from error
        warn_inexact(
            f"torch cannot load {path} safely, perhaps because another version of NumPy wrote it. As on stock, random "
            "draws will differ from the saved run's. To keep them, resume with that run's versions.",
            any_rank=True,
        )


def _is_whole_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile):
        return False
