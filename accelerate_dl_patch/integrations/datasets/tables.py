"""What a script has done to its `datasets` objects that leaves no mark on them, and the row order of map-style ones."""

import functools
import inspect
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...patches import Function, Patch, PatchGroup

_LIBRARIES = ("datasets", "accelerate", "accelerate_dl_patch")  # They cut data into shards for their own ends.


@dataclass
class _Calls:
    shard_counts: set[int] = field(default_factory=set)
    has_shuffled_without_seed: bool = False


_calls = _Calls()


def noting_shards(stock: Function) -> Function:
    """For `shard`."""

    @functools.wraps(stock)
    def shard(self: Any, num_shards: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(self, num_shards, *args, **kwargs)
        caller = sys._getframe(1)
        is_scripts = caller.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
        if is_scripts or "split_by_node" in caller.f_code.co_name:
            _calls.shard_counts.add(int(num_shards))
        return result

    return shard


def noting_shuffles(stock: Function) -> Function:
    """For a map-style dataset's `shuffle`."""
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def shuffle(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        if given.get("seed") is None and given.get("generator") is None:
            _calls.has_shuffled_without_seed = True
        return result

    return shuffle


def has_cut_into(parts: int) -> bool:
    """Whether the script has taken one of so many shards of any dataset."""
    return parts in _calls.shard_counts


def is_hf_table(dataset: Any) -> bool:
    module = sys.modules.get("datasets.arrow_dataset")
    return module is not None and isinstance(dataset, module.Dataset)


def may_be_unseeded(dataset: Any) -> bool:
    return _calls.has_shuffled_without_seed and is_hf_table(dataset) and dataset._indices is not None


def row_order(table: Any) -> np.ndarray:
    return table._indices.column(0).to_numpy()


def reorder(table: Any, order: np.ndarray) -> None:
    """Put its rows in `order`, if that names the same rows."""
    own = row_order(table)
    if np.array_equal(own, order) or not np.array_equal(np.sort(own), np.sort(order)):
        return
    by_row = np.argsort(own)
    reordered = table.select(by_row[np.searchsorted(own, order, sorter=by_row)], keep_in_memory=True)
    table._indices = reordered._indices
    table._fingerprint = reordered._fingerprint  # It names the cache files of what is made from the table.


PATCHES = PatchGroup(
    "datasets",
    (
        Patch("datasets", "Dataset.shard", noting_shards, ("num_shards",)),
        Patch("datasets", "Dataset.shuffle", noting_shuffles, ("seed", "generator")),
        Patch("datasets", "IterableDataset.shard", noting_shards, ("num_shards",)),
    ),
    "declare a dataset that you have split with shard() by accelerate_dl_patch.already_sharded(loader)",
)
