"""The parts of a LitData dataset, and their states.

Asking LitData for a state can change the dataset, so all such questions go through this file.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from torch.utils.data import DataLoader

from ...preparing.library import Certainty, DatasetLibrary, SplitSign
from ...state.walk import derives_from, parts_from

DATASET = ("litdata.streaming", "StreamingDataset")


def is_single(dataset: Any) -> bool:
    return derives_from(dataset, *DATASET)


def parts_in(dataset: Any) -> list[Any]:
    """The datasets that read. Each counts its own epochs."""
    return getattr(dataset, "_datasets", [dataset])


@contextmanager
def sparing_loaded_states(dataset: Any) -> Iterator[None]:
    """LitData's `state_dict` writes into a state that was loaded, and new workers would start from the result."""
    loaded = [(part, part._state_dict) for part in parts_in(dataset) if getattr(part, "_state_dict", None)]
    for part, state in loaded:
        part._state_dict = copy(state)
    try:
        yield
    finally:
        for part, state in loaded:
            part._state_dict = state


def dataset_state_after(loader: Any, samples: int) -> dict[str, Any]:
    with sparing_loaded_states(loader.dataset):
        return loader.dataset.state_dict(samples, loader.num_workers, loader.batch_size or 1)


class LitDataLibrary(DatasetLibrary):
    """For a dataset inside one of the script's own, which might only index it. Reading it changes its cache."""

    def split_sign(self, loader: DataLoader, world: int) -> SplitSign | None:
        return SplitSign("LitData", Certainty.UNTESTABLE) if parts_from(loader.dataset, *DATASET) else None
