"""Which pipelines we know, and what each of their stages is for.

A known dataset has this shape, with stages that treat one item at a time anywhere after the tar reader:

    a list of shards -> stages that split or shuffle it -> the tar reader -> shuffles -> at most one `batched`

Anything else gets no plan, and is replayed. The other files rely on how the library's stages buffer and draw, which
it does not promise, so other versions of it get no plan either.
"""

import inspect
import os
import random
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch.utils.data import DataLoader

_KNOWN_VERSIONS = ("1.0.2",)
_COMPRESSED = (".gz", ".tgz", ".bz2", ".tbz", ".tbz2", ".xz", ".txz")

_SHARD_LISTS = ("SimpleShardList", "ResampledShards")
_SHARD_FILTERS = ("split_by_node", "split_by_worker", "single_node_only", "non_empty")
_SHUFFLES = ("_shuffle", "detshuffle")
# These yield at most one item for each that they take, and do so before they take the next.
_ONE_AT_A_TIME = (
    *("_map", "_map_dict", "_map_tuple", "_decode", "_xdecode", "_select", "_rsample", "_associate"),
    *("_to_tuple", "_rename", "_rename_keys", "_extract_keys", "check_empty"),
)
_ITERATION_METHODS = ("__iter__", "iterator", "iterator1", "invoke")

Handler = Callable[[Exception], bool]  # WebDataset's: it raises the error, or says whether to go on


def name_of(stage: Any) -> str | None:
    """The name of the library's function or class behind a stage. None if the stage is not the library's."""
    definition = stage if inspect.isfunction(stage) else type(stage)
    if not _is_the_librarys(definition):
        return None
    if definition.__name__ == "FilterFunction":
        return name_of(stage.f)
    return definition.__name__


def _is_the_librarys(definition: Any) -> bool:
    return (getattr(definition, "__module__", None) or "").startswith("webdataset.")


def arguments_of(stage: Any) -> dict[str, Any]:
    """What a stage such as `shuffle(1000)` will call its function with, by name and with the defaults."""
    bound = inspect.signature(stage.f).bind(None, *stage.args, **stage.kw)
    bound.apply_defaults()
    return bound.arguments


def is_shuffle(stage: Any) -> bool:
    return name_of(stage) in _SHUFFLES


def given_generator(stage: Any) -> Any:
    """The generator of a `shuffle(rng=...)`."""
    return arguments_of(stage)["rng"] if name_of(stage) == "_shuffle" else None


@dataclass(frozen=True)
class TarSettings:
    """What the library's stages from shard names to samples were given."""

    open_shards: Callable[..., Any]
    select_files: Callable[[str], bool] | None
    rename_files: Callable[[str], str] | None
    handler: Handler
    grouping: dict[str, Any]  # the keyword arguments of `group_by_keys`


@dataclass(frozen=True)
class PipelinePlan:
    dataset: Any
    shard_stages: list[Any]  # The first is the list of shards.
    tar: TarSettings
    sample_stages: list[Any]  # up to `batched`
    batcher: Any | None
    batch_stages: list[Any]

    @property
    def urls(self) -> list[str]:
        return self.shard_stages[0].urls

    @cached_property
    def shard_indices(self) -> dict[str, int]:
        return {url: index for index, url in enumerate(self.urls)}

    @cached_property
    def epoch_counters(self) -> list[Any]:
        """The stages whose `epoch` rises with every sweep."""
        stages = self.shard_stages + self.sample_stages
        return [stage for stage in stages if name_of(stage) in ("detshuffle", "ResampledShards")]

    @cached_property
    def given_generators(self) -> list[random.Random]:
        return [generator for generator in map(given_generator, self.sample_stages) if generator is not None]

    @cached_property
    def shard_list(self) -> str:
        """Tells one list of shards from another, wherever the files lie."""
        file_names = "\n".join(map(os.path.basename, self.urls))
        return f"{len(self.urls)} shards named {zlib.crc32(os.fsencode(file_names)):08x}"

    @cached_property
    def summary(self) -> str:
        """All that a state depends on, in words for an error message."""
        words = [self.shard_list]
        words += [str(name_of(stage)) for stage in self.shard_stages]
        words.append("samples")
        words += [str(name_of(stage)) for stage in self.sample_stages if is_shuffle(stage)]
        if self.batcher is not None:
            words.append("batched")
        return ", ".join(word.lstrip("_") for word in words)


def plan_for(dataset: Any) -> PipelinePlan | None:
    if not _iterates_as_the_library_does(dataset):
        return None
    stages = list(dataset.pipeline)
    if not stages or not _is_shard_list(stages[0]):
        return None
    shard_stages = [stages.pop(0)]
    shard_stages += _take_while(_orders_shards, stages)
    tar = _take_tar_reader(stages)
    if tar is None or not _are_plain_files(shard_stages[0].urls, tar):
        return None
    sample_stages = _take_while(_passes_samples, stages)
    batcher = None
    if stages and name_of(stages[0]) == "_batched":
        batcher = stages.pop(0)
    batch_stages = _take_while(_is_one_at_a_time, stages)
    if stages:
        return None
    return PipelinePlan(dataset, shard_stages, tar, sample_stages, batcher, batch_stages)


def torch_loader_of(loader: Any) -> DataLoader | None:
    """The `DataLoader` that `loader` is or has inside, if we know all that `loader` does with its batches."""
    if _iterates_as_the_library_does(loader):  # a `WebLoader`
        if not all(map(_is_one_at_a_time, loader.pipeline[1:])):
            return None
        loader = loader.pipeline[0]
    if type(loader) is DataLoader and getattr(loader, "in_order", True):
        return loader
    return None


def _iterates_as_the_library_does(pipeline: Any) -> bool:
    if getattr(sys.modules.get("webdataset"), "__version__", None) not in _KNOWN_VERSIONS:
        return False
    methods = [getattr(pipeline, name, None) for name in _ITERATION_METHODS]
    return all(getattr(method, "__module__", None) == "webdataset.pipeline" for method in methods)


def _take_while(accepts: Callable[[Any], bool], stages: list[Any]) -> list[Any]:
    taken = []
    while stages and accepts(stages[0]):
        taken.append(stages.pop(0))
    return taken


def _is_shard_list(stage: Any) -> bool:
    if name_of(stage) == "ResampledShards" and not _is_the_librarys(stage.worker_seed):
        return False
    return name_of(stage) in _SHARD_LISTS


def _orders_shards(stage: Any) -> bool:
    if is_shuffle(stage):
        return given_generator(stage) is None  # A resume orders the shards again, from seeds.
    return name_of(stage) in _SHARD_FILTERS


def _is_one_at_a_time(stage: Any) -> bool:
    return name_of(stage) in _ONE_AT_A_TIME


def _passes_samples(stage: Any) -> bool:
    if is_shuffle(stage):
        generator = given_generator(stage)
        return generator is None or type(generator) is random.Random
    return _is_one_at_a_time(stage)


def _take_tar_reader(stages: list[Any]) -> TarSettings | None:
    """It is one stage in a hand-built `DataPipeline`, and three in a `WebDataset`."""
    from webdataset.tariterators import url_opener

    names = [name_of(stage) for stage in stages[:3]]
    if names[:1] == ["tarfile_samples"] and not inspect.isfunction(stages[0]):
        reading = arguments_of(stages.pop(0))
        opener = partial(url_opener, handler=reading["handler"])
        grouping = {"handler": reading["handler"]}
    elif names[1:] == ["tar_file_expander", "group_by_keys"] and names[0] in ("StreamingOpen", "FileCache"):
        if any(map(inspect.isfunction, stages[:3])):
            return None
        opener = stages.pop(0)
        reading = arguments_of(stages.pop(0))
        grouping = arguments_of(stages.pop(0))
        del grouping["data"]
        if reading["eof_value"] != {}:  # Samples could then reach across shards.
            return None
    else:
        return None
    return TarSettings(opener, reading["select_files"], reading["rename_files"], reading["handler"], grouping)


def _are_plain_files(urls: list[str], tar: TarSettings) -> bool:
    """As far as the names tell. The tar reader copes with a shard that turns out otherwise."""
    from webdataset.cache import islocal

    if not all(isinstance(url, str) and url != "-" and not url.endswith(_COMPRESSED) for url in urls):
        return False
    if name_of(tar.open_shards) == "FileCache":  # It reads from its own copies.
        return True
    return all(islocal(url) for url in urls if ":" in url)
