"""What the rest of the patch knows about `datasets` streams.

Each function takes any dataset, and finds the streams in it: a script often wraps one, for example in a packer.
`datasets` is slow to import and may not be installed, so the modules that need it are imported only once a stream has
been found.
"""

import sys
from functools import partial
from typing import Any
from weakref import WeakSet

from torch.utils.data import get_worker_info

from ...messages import warn_once
from ...state.walk import parts_of

_holding_our_state: "WeakSet[Any]" = WeakSet()


def is_hf_stream(dataset: Any) -> bool:
    module = sys.modules.get("datasets.iterable_dataset")
    return module is not None and isinstance(dataset, module.IterableDataset)


def streams_in(dataset: Any) -> list[Any]:
    """The dataset itself, or those that a wrapper such as a packer reads from."""
    return [part for part in parts_of(dataset).values() if is_hf_stream(part)]


def node_count(dataset: Any) -> int:
    """Over how many nodes `split_dataset_by_node` has spread the dataset."""
    splits = (getattr(stream, "_distributed", None) for stream in streams_in(dataset))
    return max((split.world_size for split in splits if split), default=1)


def make_resumable(dataset: Any) -> bool:
    """Before a pass: make the streams' state complete. Returns whether that state can be trusted."""
    trusted = True
    for stream in streams_in(dataset):
        from . import pipeline

        if stream in _holding_our_state:  # A loaded state would apply to every later pass of its epoch too.
            _holding_our_state.discard(stream)
            stream.load_state_dict(None)
        if not pipeline.mend(stream):
            trusted = False
            warn_once(
                "This datasets stream keeps its state in a way that the patch does not know, so a resume replays the "
                "stream. Install a version from the support table to resume at once."
            )
    return trusted


def seek_limits(dataset: Any) -> str | None:
    """What a resume has to read from the top, as a phrase for its log line. This opens no file."""
    limits: list[str] = []
    for stream in streams_in(dataset):
        from . import pipeline

        limits += pipeline.seek_limits(stream)
    return "; ".join(sorted(set(limits))) or None


def seeds_of(dataset: Any) -> list[list[str]]:
    """The random states that decide the order of each stream. They are plain values, to save or to compare."""
    found = []
    for stream in streams_in(dataset):
        from . import seeds

        found.append(seeds.seeds_of(stream))
    return found


def is_unseeded(dataset: Any) -> bool:
    """Whether the operating system has chosen some stream's order, so that every process has another."""
    found = streams_in(dataset)
    if not found:
        return False
    from . import seeds

    return any(map(seeds.is_unseeded, found))


def with_seeds(dataset: Any, saved: list[list[str]]) -> bool:
    """Give unseeded streams the order of the run that `saved` came from. Returns whether all have that order now.

    Call it before the dataset is split by file, and before workers take their copies of it.
    """
    streams = streams_in(dataset)
    if len(streams) != len(saved):
        return False
    outcomes = []
    for stream, own in zip(streams, saved, strict=True):
        from . import seeds

        outcomes.append(seeds.with_seeds(stream, own))
    return all(outcomes)


def load_state_once(dataset: Any, state: Any) -> None:
    """Load a state that holds for the next pass only."""
    dataset.load_state_dict(state)
    for stream in streams_in(dataset):
        _holding_our_state.add(stream)
        if get_worker_info() is not None and hasattr(stream, "_prepare_ex_iterable_for_iteration"):
            stream._prepare_ex_iterable_for_iteration = partial(_prepare_without_state, stream)


def _prepare_without_state(stream: Any, *args: Any, **kwargs: Any) -> Any:
    """A worker's state fits only its shard of the pipeline, but `datasets` first loads it into the whole."""
    state = stream._starting_state_dict
    stream._starting_state_dict = None
    try:
        return type(stream)._prepare_ex_iterable_for_iteration(stream, *args, **kwargs)
    finally:
        stream._starting_state_dict = state
