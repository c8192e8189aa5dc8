"""WebDataset, in a `WebLoader` or a plain `DataLoader`. It has no state, so it is replayed."""

from typing import Any

from ...state.nearby import nearby
from .adapter import LoaderAdapter, derives_from


class WebDatasetAdapter(LoaderAdapter):
    @classmethod
    def matches(cls, loader: Any) -> bool:
        if derives_from(loader, "torch.utils.data", "DataLoader"):
            return derives_from(loader.dataset, "webdataset", "DataPipeline")
        return derives_from(loader, "webdataset", "WebLoader")

    def is_sharded(self) -> bool:
        pipelines = [node for node in nearby(self.loader).values() if derives_from(node, "webdataset", "DataPipeline")]
        return any(_tells_ranks_apart(stage) for pipeline in pipelines for stage in pipeline.pipeline)


def _tells_ranks_apart(stage: Any) -> bool:
    resampled = type(stage).__name__.startswith("ResampledShard")  # each rank draws its own shards
    return resampled or getattr(stage, "__name__", None) == "split_by_node"
