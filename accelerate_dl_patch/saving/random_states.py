"""Stock's files with each rank's random state, which its own load passes over if it cannot read them."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import CheckpointError
from ..messages import explain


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
        explain(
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
