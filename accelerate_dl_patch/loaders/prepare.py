"""`prepare_data_loader`: stock decides how to shard what it understands, and is kept from harming the rest."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from accelerate.data_loader import IterableDatasetShard
from accelerate.state import PartialState
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ..messages import inform, warn_once
from ..sources.dealer import OneByOne
from ..sources.libraries import LoaderAdapter, adapter_for, holds_sharded_dataset
from ..sources.libraries.adapter import derives_from
from ..sources.libraries.webdataset import is_split_mix
from .base import Loader
from .dispatcher import DataLoaderDispatcher, replicas_in
from .shard import DataLoaderShard, StatefulDataLoaderShard
from .sharding import is_declared_sharded, settings_of, sharded_by

_BEHAVIOUR = ("__iter__", "__len__", "_get_iterator")


def is_foreign_loader(thing: Any) -> bool:
    """Whether `accelerator.prepare` should take this for a loader although it is no `DataLoader`."""
    return isinstance(thing, Loader) or is_declared_sharded(thing) or adapter_for(thing) is not None


def patched_prepare(stock: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def prepare_data_loader(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        return _Preparation(stock, dict(given.arguments)).run()

    return prepare_data_loader


class _Preparation:
    def __init__(self, stock: Callable[..., Any], options: dict[str, Any]) -> None:
        self._stock, self._loader, self._options = stock, options.pop("dataloader"), options
        state, mesh = PartialState(), options.get("torch_device_mesh")
        index = state.process_index if options["process_index"] is None else options["process_index"]
        count = state.num_processes if options["num_processes"] is None else options["num_processes"]
        self._place = index // replicas_in(mesh), max(count // replicas_in(mesh), 1)

    def run(self) -> Any:
        loader = self._loader
        if isinstance(loader, DataLoaderShard) and is_declared_sharded(loader):  # from `shard()`
            loader.device, loader._talks = self._device(), self._options["even_batches"]
            return loader
        adapter = adapter_for(loader)
        if adapter is not None:
            return self._as_it_is(adapter(loader))
        if is_declared_sharded(loader) and (_overrides(loader) or not isinstance(loader, DataLoader)):
            unknown = LoaderAdapter(loader)
            unknown.retraces = True
            return self._as_it_is(unknown)
        return self._rebuilt()

    def _device(self) -> Any:
        return self._options["device"] if self._options["put_on_device"] else None

    def _announce(self, cause: str) -> None:
        if self._place[1] > 1:
            inform(f"The data is already split by rank ({cause}), so it is neither sharded nor dispatched again.")

    def _as_it_is(self, adapter: LoaderAdapter) -> Loader:
        options, loader = self._options, self._loader
        shared = {
            "use_stateful_dataloader": options.get("use_stateful_dataloader", False),
            "_drop_last": bool(getattr(loader, "drop_last", False)),
            "_non_blocking": options.get("non_blocking", False),
            "torch_device_mesh": options.get("torch_device_mesh"),
        }
        sharded = is_declared_sharded(loader) or adapter.is_sharded()
        if self._place[1] > 1 and (sharded is False or (sharded is None and options["dispatch_batches"])):
            slice_fn = options.get("slice_fn_for_dispatch")
            return DataLoaderDispatcher(adapter, options["split_batches"], slice_fn=slice_fn, **shared)
        self._announce(type(loader).__name__)
        prepared = DataLoaderShard(adapter, self._device(), **shared)
        prepared._own_shard, prepared._talks = self._place, options["even_batches"] and self._place[1] > 1
        return prepared

    def _rebuilt(self) -> Any:
        loader, options = self._loader, dict(self._options)
        if dropped := _overrides(loader):
            warn_once(
                f"accelerator.prepare rebuilds a {type(loader).__name__} as a plain DataLoader, without its own "
                f"{', '.join(dropped)}. To keep them, split the data by rank yourself and prepare "
                "accelerate_dl_patch.already_sharded(loader), or register a LoaderAdapter."
            )
        split, on_many = sharded_by(loader), self._place[1] > 1
        if split is None and on_many and is_split_mix(loader.dataset):
            split = "split_by_node", None
        if split is not None:
            self._announce(split[0])
            if split[1] not in (None, self._place[1]):
                warn_once(
                    f"{split[0]} splits the data {split[1]} ways, but there are {self._place[1]} data-parallel ranks."
                )
            options.update(num_processes=1, process_index=0, dispatch_batches=False, split_batches=False)
            options.update({"torch_device_mesh": None} if "torch_device_mesh" in options else {})
        elif on_many and isinstance(loader.dataset, IterableDataset) and holds_sharded_dataset(loader.dataset):
            warn_once(
                f"This {type(loader.dataset).__name__} holds a dataset that gives each rank only its own "
                "part. If it iterates over that, splitting it again loses samples or hangs: prepare "
                "accelerate_dl_patch.already_sharded(loader)."
            )
        stand_in = _with_batch_sampler(loader)
        result = self._stock(stand_in, **options)
        prepared = vars(result).get("_loader", result)  # XLA wraps it
        if not isinstance(prepared, Loader):
            return result

        base = prepared.base_dataloader
        if stand_in is not loader and isinstance(loader.sampler, BatchSampler):
            base = DataLoader(base.dataset, loader.batch_size, sampler=base.batch_sampler, **settings_of(base))
        if derives_from(loader, "torchdata", "StatefulDataLoader"):
            prepared.use_stateful_dataloader = True
            vars(base)["snapshot_every_n_steps"] = loader.snapshot_every_n_steps
        prepared._drop_last = prepared._drop_last or loader.drop_last  # Old versions do not pass it on.
        prepared._read_from(base)  # Stock has swapped samplers since the constructor ran.
        if isinstance(prepared, DataLoaderShard):
            by_file = base.dataset is not loader.dataset and not isinstance(base.dataset, IterableDatasetShard)
            prepared._own_shard = self._place if (split or by_file) and self._place[1] > 1 else None
            prepared._talks = options["even_batches"] and self._place[1] > 1
            if prepared.use_stateful_dataloader and type(prepared) is DataLoaderShard:
                object.__dict__["__class__"].__set__(prepared, StatefulDataLoaderShard)
        return result


def _overrides(loader: Any) -> list[str]:
    """The methods that the user's own subclasses of `DataLoader` define."""
    own = [kind for kind in type(loader).__mro__ if issubclass(kind, DataLoader) and kind is not DataLoader]
    own = [
        kind for kind in own if not kind.__module__.startswith(("torchdata.", "accelerate.", "accelerate_dl_patch."))
    ]
    names = {
        name for kind in own for name, value in vars(kind).items() if callable(value) or isinstance(value, property)
    }
    return sorted(name for name in names if name in _BEHAVIOUR or not name.startswith("_"))


def _with_batch_sampler(loader: DataLoader) -> DataLoader:
    """Stock loses the sampler of a map-style loader that has no batch sampler, or has one as its `sampler`."""
    in_sampler = isinstance(loader.sampler, BatchSampler)
    if isinstance(loader.dataset, IterableDataset) or (loader.batch_sampler is not None and not in_sampler):
        return loader
    batches: Any = loader.sampler if in_sampler else OneByOne(loader.sampler)
    return DataLoader(loader.dataset, batch_sampler=batches, **settings_of(loader))
