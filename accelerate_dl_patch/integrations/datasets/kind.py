"""Streams of the `datasets` library, on their own or inside a user's wrapper such as a packer.

How such a stream is split over ranks is plain to see, and can be done again for any rank. That is what lets it resume
in mid-epoch on other hardware.
"""

import copy
import zlib
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from ...checkpoint.layout import BY_FILE, Layout
from ...checkpoint.states import LogicalShard
from ...sources.stream.kind import Description, Edits, OwnSplit, PipeSetup, StreamKind, StreamTraits
from ...sources.stream.resizer import FileLimit, FileQueue, Resizer
from . import seeds, states, streams, tree
from .streams import streams_in

BY_NODE = "split_dataset_by_node"
_MOST_PARTS = 64


class DatasetsResizer(Resizer):
    def possible_splits(self, dataset: Any, may_dispatch: bool) -> tuple[str, ...]:
        is_by_node = any(stream._distributed for stream in streams_in(dataset))
        if not streams.is_hf_stream(dataset):
            return (BY_NODE,) if is_by_node else ()
        # Accelerate splits by file only where it may not dispatch.
        return (BY_NODE, BY_FILE) if is_by_node or may_dispatch else (BY_FILE, BY_NODE)

    def copy(self, dataset: Any) -> Any:
        # A stream's copy shares its functions and its data, which may be large or may not be copyable.
        return copy.deepcopy(dataset, {id(stream): _clone(stream) for stream in streams_in(dataset)})

    def copy_for(self, dataset: Any, shard: LogicalShard) -> Any:
        dataset = self.copy(dataset)
        if shard.order is not None:
            seeds.with_seeds(dataset, shard.order)
        for stream in streams_in(dataset):
            if stream._distributed or stream is dataset:
                stream._distributed = _node_split(stream, shard) if shard.split == BY_NODE else None
        if shard.split == BY_FILE:
            from . import files

            files.keep_shard(dataset, shard.world, shard.rank)
        return dataset

    def limit_files(self, dataset: Any, limit: FileLimit) -> None:
        if streams.is_hf_stream(dataset):  # What a wrapper makes of other files is not known.
            from . import files

            files.limit_files(dataset, limit)

    def file_queues(self, dataset: Any, state: Any) -> list[FileQueue] | None:
        if not streams.is_hf_stream(dataset):
            return None
        from . import files

        return files.file_queues(dataset, state)

    def cut_by_file(self, dataset: Any, rank: int, world: int) -> Any | None:
        has_enough_files = streams.is_hf_stream(dataset) and dataset.n_shards >= world
        return dataset.shard(num_shards=world, index=rank) if has_enough_files else None

    def order(self, dataset: Any) -> Any:
        states = seeds.seeds_of(dataset)
        return states if any(states) else None

    def restore_order(self, dataset: Any, whole: Any, part: tuple[int, int] | None, order: Any) -> None:
        if seeds.seeds_of(whole) == order or not seeds.with_seeds(whole, order):
            return
        if dataset is not whole and part is not None:  # Other files are this rank's now.
            index, count = part
            cut_anew = vars(whole.shard(num_shards=count, index=index))
            vars(dataset).update({name: cut_anew[name] for name in ("_ex_iterable", "_shuffling") if name in cut_anew})


class DatasetsKind(StreamKind):
    resizer = DatasetsResizer()

    def matches(self, dataset: Any) -> bool:
        return bool(streams_in(dataset))

    def traits(self, dataset: Any) -> StreamTraits:
        is_bare = streams.is_hf_stream(dataset)
        # A concatenation's state may have a part for each file, which is too much to take after every batch.
        has_many_parts = is_bare and any(map(_has_many_parts, tree.walk(dataset._ex_iterable)))
        return replace(
            super().traits(dataset), goes_on_from_its_end=not is_bare, follows_edits=is_bare and not has_many_parts
        )

    def describe(self, dataset: Any) -> Description:
        from .edits.checks import outlines_of
        from .pipeline import seek_limits

        pipelines = [stream._ex_iterable for stream in streams_in(dataset)]
        names = sorted(name for pipeline in pipelines for name in _file_names(pipeline))
        return Description(
            label=f"{type(dataset).__name__} {zlib.crc32(repr(names).encode()):x}",
            size=f"{tree.shards_of(dataset)} shards" if streams.is_hf_stream(dataset) else None,
            whole_size=" and ".join(f"{tree.shards_of(pipeline)} shards" for pipeline in pipelines),
            seeking_note=seek_limits(dataset),
            pipeline=outlines_of(pipelines),
        )

    def own_split(self, dataset: Any) -> OwnSplit | None:
        nodes = streams.node_count(dataset)
        return OwnSplit(BY_NODE, nodes) if nodes > 1 else None

    def begin_pass(self, dataset: Any, setup: PipeSetup | None) -> bool:
        from .pipeline import make_resumable

        return make_resumable(dataset)

    def reading(self, dataset: Any) -> AbstractContextManager[None]:
        from .running import Reading

        return Reading(streams_in(dataset))

    def state_to_keep(self, dataset: Any) -> Any:
        return states.kept(dataset)

    def edits(self, saved: Layout, layout: Layout) -> Edits:
        from .edits.checks import edits_between

        return edits_between(saved, layout, is_by_node=saved.split == BY_NODE)

    def load_state(self, dataset: Any, state: Any) -> None:
        from .pipeline import load_state_once

        load_state_once(dataset, state)


def _has_many_parts(step: Any) -> bool:
    is_concatenation = isinstance(step, streams.steps_module().VerticallyConcatenatedMultiSourcesExamplesIterable)
    return is_concatenation and tree.shards_of(step) > _MOST_PARTS


def _node_split(stream: Any, shard: LogicalShard) -> Any:
    if stream._distributed:  # It may have a strategy of the script's choosing.
        return replace(stream._distributed, rank=shard.rank, world_size=shard.world)
    return streams.steps_module().DistributedConfig(rank=shard.rank, world_size=shard.world)


def _clone(stream: Any) -> Any:
    """Each step of a pipeline keeps its state in itself, so the steps are copied too."""
    clone = streams.shallow_copy(stream)
    vars(clone).update(_ex_iterable=tree.rebuilt(stream._ex_iterable), _starting_state_dict=None)
    return clone


def _file_names(pipeline: Any) -> list[str]:
    """Without their folders, which may differ from node to node."""
    arguments = [value for source in tree.sources(pipeline) for value in getattr(source, "kwargs", {}).values()]
    entries = [entry for value in arguments if isinstance(value, list) for entry in value]
    return [entry.rpartition("/")[2] for entry in entries if isinstance(entry, str)]
