"""Whether WebDataset gives each rank its own shards. Splitting such data again would lose samples.

Stages are recognised by name, so that this works with any version of the library, and without importing it.
"""

from typing import Any

from torch.utils.data import DataLoader

from ...preparing.library import Certainty, DatasetLibrary, SplitSign
from ...sources.adapted.adapter import derives_from, parts_from

# Classes that only take turns among their `datasets`. What another class does with its parts cannot be told.
_MIXES = {
    ("webdataset.mix", "RandomMix"),
    ("webdataset.mix", "RoundRobin"),
    ("torch.utils.data.dataset", "ChainDataset"),
}


def stages_in(whole: Any) -> list[Any]:
    """The stages of all the pipelines that a loader or a stream is made of."""
    return [stage for pipeline in parts_from(whole, "webdataset", "DataPipeline") for stage in pipeline.pipeline]


def splits_by_node(whole: Any) -> bool:
    return any(getattr(stage, "__name__", None) == "split_by_node" for stage in stages_in(whole))


def resamples(whole: Any) -> bool:
    """Whether it draws shards at random, which each rank does for itself."""
    return any(type(stage).__name__.startswith("ResampledShard") for stage in stages_in(whole))


def is_split_mix(dataset: Any) -> bool:
    """Whether it only takes turns among pipelines that each split by rank."""
    kind = type(dataset)
    if (kind.__module__, kind.__name__) not in _MIXES:
        return False
    if not isinstance(dataset.datasets, (list, tuple)):
        return False  # Looking at an iterator would use it up.
    return all(_is_split(part) for part in dataset.datasets)


def _is_split(part: Any) -> bool:
    if derives_from(part, "webdataset", "DataPipeline"):
        return splits_by_node(part)
    return is_split_mix(part)


class WebDatasetLibrary(DatasetLibrary):
    """For pipelines inside a mix, or inside a dataset of the script's own."""

    def split_sign(self, loader: DataLoader, world: int) -> SplitSign | None:
        if is_split_mix(loader.dataset):
            return SplitSign("split_by_node", Certainty.CERTAIN)
        return SplitSign("split_by_node", Certainty.INSIDE) if splits_by_node(loader.dataset) else None
