"""Finding the `datasets` streams in a dataset. A script often wraps one, for example in a packer."""

import sys
from typing import Any

from ...state.walk import parts_of


def steps_module() -> Any:
    """None until the script has imported `datasets`, which is slow to import and may not be installed."""
    return sys.modules.get("datasets.iterable_dataset")


def is_hf_stream(dataset: Any) -> bool:
    module = steps_module()
    return module is not None and isinstance(dataset, module.IterableDataset)


def streams_in(dataset: Any) -> list[Any]:
    """The dataset itself, or those that a wrapper such as a packer reads from."""
    return [part for part in parts_of(dataset).values() if is_hf_stream(part)]


def node_count(dataset: Any) -> int:
    """Over how many nodes `split_dataset_by_node` has spread the dataset."""
    splits = (getattr(stream, "_distributed", None) for stream in streams_in(dataset))
    return max((split.world_size for split in splits if split), default=1)


def shallow_copy(stream: Any) -> Any:
    """`copy.copy` would give both streams the very same dict of attributes."""
    clone = object.__new__(type(stream))
    vars(clone).update(vars(stream))
    return clone
