"""WebDataset, in a `WebLoader` or a plain `DataLoader`. It has no state, so it is replayed."""

from typing import Any

from .adapter import LoaderAdapter, derives_from, parts_from

_MIXES = {
    ("webdataset.mix", "RandomMix"),
    ("webdataset.mix", "RoundRobin"),
    ("torch.utils.data.dataset", "ChainDataset"),
}


class WebDatasetAdapter(LoaderAdapter):
    @classmethod
    def matches(cls, loader: Any) -> bool:
        if derives_from(loader, "torch.utils.data", "DataLoader"):
            return derives_from(loader.dataset, "webdataset", "DataPipeline")
        return derives_from(loader, "webdataset", "WebLoader")

    def is_sharded(self) -> bool:
        resampled = any(type(stage).__name__.startswith("ResampledShard") for stage in _stages(self.loader))
        return resampled or splits_by_node(self.loader)  # With resampling, each rank draws its own shards.

    def pipeline_settings(self) -> dict[str, Any]:
        loaders = parts_from(self.loader, "torch.utils.data", "DataLoader")
        batchers = [stage for stage in _stages(self.loader) if _name(getattr(stage, "f", None)) == "_batched"]
        sizes = [stage.args[0] if stage.args else stage.kw.get("batchsize") for stage in batchers]
        return {
            "batch sizes": [loader.batch_size for loader in loaders] + sizes,
            "workers": [loader.num_workers for loader in loaders],
        }


def is_split_mix(dataset: Any) -> bool:
    """Whether it only takes turns among pipelines that each split by rank. What another class does cannot be told."""
    kind = type(dataset)
    return (
        (kind.__module__, kind.__name__) in _MIXES
        and isinstance(dataset.datasets, (list, tuple))
        and all(
            splits_by_node(part) if derives_from(part, "webdataset", "DataPipeline") else is_split_mix(part)
            for part in dataset.datasets
        )
    )


def splits_by_node(whole: Any) -> bool:
    return any(_name(stage) == "split_by_node" for stage in _stages(whole))


def _stages(whole: Any) -> list[Any]:
    return [stage for pipeline in parts_from(whole, "webdataset", "DataPipeline") for stage in pipeline.pipeline]


def _name(function: Any) -> str | None:
    return getattr(function, "__name__", None)
