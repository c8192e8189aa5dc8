"""Recognising `datasets` streams, and mending their state. Nothing here imports `datasets` unless it is in use."""

import sys
from functools import partial
from typing import Any
from weakref import WeakSet

from torch.utils.data import get_worker_info

from ..messages import warn_once
from ..state.nearby import nearby

_holding_our_state: "WeakSet[Any]" = WeakSet()


def is_hf_stream(dataset: Any) -> bool:
    module = sys.modules.get("datasets.iterable_dataset")
    return module is not None and isinstance(dataset, module.IterableDataset)


def _streams_in(dataset: Any) -> list[Any]:
    """The dataset itself, or those that a wrapper such as a packer reads from."""
    return [node for node in nearby(dataset).values() if is_hf_stream(node)]


def node_count(dataset: Any) -> int:
    """Over how many nodes `split_dataset_by_node` has spread the dataset."""
    splits = (getattr(stream, "_distributed", None) for stream in _streams_in(dataset))
    return max((split.world_size for split in splits if split), default=1)


def make_resumable(dataset: Any) -> bool:
    """Before a pass: make the streams' state complete. Returns whether that state can be trusted."""
    trusted = True
    for stream in _streams_in(dataset):
        from .hf_pipeline import mend

        if stream in _holding_our_state:  # A loaded state would apply to every later pass of its epoch too.
            _holding_our_state.discard(stream)
            stream.load_state_dict(None)
        if not mend(stream):
            trusted = False
            warn_once(
                "This datasets stream keeps its state in a way that the patch does not know, so a resume replays the "
                "stream. Install a version from the support table to resume at once."
            )
    return trusted


def load_state_once(dataset: Any, state: Any) -> None:
    dataset.load_state_dict(state)
    for stream in _streams_in(dataset):
        _holding_our_state.add(stream)
        if get_worker_info() is not None and hasattr(stream, "_prepare_ex_iterable_for_iteration"):
            stream._prepare_ex_iterable_for_iteration = partial(_prepare_without_state, stream)


def _prepare_without_state(stream: Any, *args: Any, **kwargs: Any) -> Any:
    """A worker's state fits only its shard of the pipeline, but `datasets` first loads it into the whole."""
    state, stream._starting_state_dict = stream._starting_state_dict, None
    try:
        return type(stream)._prepare_ex_iterable_for_iteration(stream, *args, **kwargs)
    finally:
        stream._starting_state_dict = state
