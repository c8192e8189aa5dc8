"""Data that is split by rank before it reaches Accelerate: recognising it, declaring it, and making it.

Stock would split such data a second time, and so lose all but a part of it.
"""

from dataclasses import replace
from typing import Any, TypeVar

from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ..loaders.base import Loader
from ..loaders.shard import StatefulDataLoaderShard
from ..sources import epochs
from ..sources.contract import Sharding
from ..sources.stream.kind import OwnSplit, kind_of, split_shown_by

L = TypeVar("L")
_DECLARED = "_accelerate_dl_patch_already_sharded"
_SETTINGS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers", "in_order"),
)


def already_sharded(loader: L) -> L:
    """Tell `accelerator.prepare` that `loader` gives each rank its own data, and return it.

    The prepared loader neither splits nor dispatches it, and still places, resumes and ends epochs together.

    Args:
        loader: A `DataLoader`, or an iterable of batches of your own class, that has not been prepared yet.

    Raises:
        TypeError: It is a dataset, or no iterable.
        ValueError: It has been prepared already.
    """
    if isinstance(loader, Loader) and not is_declared_sharded(loader):
        raise ValueError("This loader is prepared already. Call already_sharded(loader) before accelerator.prepare.")
    is_iterable_object = hasattr(loader, "__iter__") and hasattr(loader, "__dict__")
    if isinstance(loader, IterableDataset) or not is_iterable_object:
        raise TypeError(
            f"already_sharded takes a loader, not a {type(loader).__name__}. Wrap a dataset in a DataLoader."
        )
    setattr(loader, _DECLARED, True)
    return loader


def is_declared_sharded(loader: Any) -> bool:
    return getattr(loader, "__dict__", {}).get(_DECLARED, False)


def sharded_by(loader: DataLoader) -> OwnSplit | None:
    """What has split the loader's data by rank, and over how many ranks if that shows."""
    for sampler in epochs.samplers_of(loader):
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            return OwnSplit(type(sampler).__name__, sampler.num_replicas)
    if isinstance(loader.dataset, IterableDataset) and (split := split_shown_by(loader.dataset)):
        return split
    return OwnSplit("already_sharded", None) if is_declared_sharded(loader) else None


def settings_of(loader: DataLoader) -> dict[str, Any]:
    """The constructor arguments that do not decide which samples make a batch."""
    return {name: getattr(loader, name) for name in _SETTINGS if hasattr(loader, name)}


def shard(loader: DataLoader, rank: int, world_size: int) -> StatefulDataLoaderShard:
    """One rank's part of a stream, for trainers that build their own loaders. It uses no `len()` and no collective.

    A `datasets` stream with a file for every rank is split by file, so ranks may get different numbers of batches.
    Any other is read by all ranks, which each keep their stride of it and pad the last step.
    The result has `set_epoch`, `state_dict` and `load_state_dict`.

    Args:
        loader: An unprepared `DataLoader` over an `IterableDataset` that is not split by rank yet.
        rank: Which part to read, from 0.
        world_size: How many parts there are.

    Raises:
        TypeError: The loader is of another kind.
        ValueError: It is split already, or `rank` is out of range.
    """
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1, but rank={rank} and world_size={world_size}.")
    if (
        isinstance(loader, Loader)
        or not isinstance(loader, DataLoader)
        or not isinstance(loader.dataset, IterableDataset)
    ):
        raise TypeError(
            "shard takes an unprepared DataLoader over an IterableDataset. Other data takes a DistributedSampler."
        )
    if found := sharded_by(loader):
        raise ValueError(
            f"This loader is split by rank already ({found.cause}); splitting it again would lose samples."
        )
    dataset: Any = loader.dataset
    sharding = Sharding(may_dispatch=False, measures=False)
    part = kind_of(dataset).resizer.cut_by_file(dataset, rank, world_size) if world_size > 1 else None
    if part is not None:
        sharding = replace(sharding, own_part=(rank, world_size), whole=dataset)
        dataset = part
    elif world_size > 1:
        dataset = IterableDatasetShard(dataset, loader.batch_size or 1, loader.drop_last, world_size, rank)
    result = StatefulDataLoaderShard(
        dataset,
        batch_size=loader.batch_size,
        drop_last=loader.drop_last,
        _drop_last=loader.drop_last,
        _sharding=sharding,
        **settings_of(loader),
    )
    setattr(result, _DECLARED, True)
    return result
