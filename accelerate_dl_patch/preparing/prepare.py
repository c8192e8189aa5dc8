"""`prepare_data_loader`: stock decides how to shard what it understands, and is kept from harming the rest.

Calling stock's own function keeps each Accelerate version's order of samples. It builds the patch's loader classes,
since those have taken the place of its own. Data that is split by rank already, and other libraries' loaders, would be
split again or rebuilt by it, and so go around it.
"""

import functools
import inspect
from dataclasses import replace
from typing import Any

from accelerate.data_loader import IterableDatasetShard
from accelerate.state import PartialState
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ..loaders import new_options
from ..loaders.base import Loader, read_from
from ..loaders.dispatcher import DataLoaderDispatcher, replicas_in
from ..loaders.shard import DataLoaderShard, StatefulDataLoaderShard
from ..loaders.spread import EachReads
from ..messages import inform, warn_once
from ..patches import Function
from ..process import process_count
from ..ranks.identity import LoaderIdentity
from ..sources.adapted.adapter import LoaderAdapter, adapter_for
from ..sources.contract import Sharding
from ..sources.epochs import samplers_of
from ..sources.indexed.order import OneByOne
from ..sources.stream.kind import OwnSplit
from ..state.generators import noting_drawn
from ..state.walk import derives_from
from . import one_order
from .library import Certainty, split_sign
from .own_split import FoundSplit, Rank, find_split
from .sharding import is_declared_sharded, settings_of, sharded_by

_BEHAVIOUR = ("__iter__", "__len__", "_get_iterator")
_KNOWN_OPTIONS = (
    *("device", "num_processes", "process_index", "split_batches", "put_on_device", "rng_types", "dispatch_batches"),
    *("even_batches", "slice_fn_for_dispatch", "use_seedable_sampler", "data_seed", "non_blocking"),
    *("use_stateful_dataloader", "torch_device_mesh"),
)


def is_foreign_loader(thing: Any) -> bool:
    """Whether `accelerator.prepare` should take this for a loader although it is no `DataLoader`."""
    return isinstance(thing, Loader) or is_declared_sharded(thing) or adapter_for(thing) is not None


def patched_prepare(stock: Function) -> Function:
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def prepare_data_loader(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        return _Preparation(stock, dict(given.arguments)).run()

    return prepare_data_loader


class _Preparation:
    def __init__(self, stock: Function, options: dict[str, Any]) -> None:
        self._stock = stock
        self._loader = options.pop("dataloader")
        self._options = options  # the rest of stock's arguments, which differ from version to version
        state = PartialState()
        replicas = replicas_in(options.get("torch_device_mesh"))
        index = state.process_index if options["process_index"] is None else options["process_index"]
        count = state.num_processes if options["num_processes"] is None else options["num_processes"]
        self._rank = index // replicas
        self._world = max(count // replicas, 1)
        # A caller may pass the ranks of a smaller group, and the patch knows no way to meet only those.
        self._spans_all_ranks = self._world > 1 and count == process_count()
        self._found: FoundSplit | None = None

    def run(self) -> Any:
        loader = self._loader
        if isinstance(loader, DataLoaderShard) and is_declared_sharded(loader):  # from `shard()`
            loader.device = self._device()
            loader.patch_core.spread = EachReads(
                self._options["even_batches"], LoaderIdentity(loader.patch_core.layout.mode)
            )
            return loader
        adapter = adapter_for(loader)
        if adapter is not None:
            return self._as_it_is(adapter(loader))
        is_own_class = bool(_overrides(loader)) or not isinstance(loader, DataLoader)
        if is_own_class and is_declared_sharded(loader):
            unknown = LoaderAdapter(loader)
            unknown.retraces = True
            return self._as_it_is(unknown)
        return self._rebuilt()

    def _device(self) -> Any:
        return self._options["device"] if self._options["put_on_device"] else None

    def _spread(self, prepared: Loader) -> EachReads:
        talks = self._options["even_batches"] and self._world > 1
        lengths = None if self._found is None else self._found.lengths
        return EachReads(talks, LoaderIdentity(prepared.patch_core.layout.mode), lengths)

    def _announce(self, cause: str) -> None:
        if self._world > 1:
            inform(f"The data is already split by rank ({cause}), so it is neither sharded nor dispatched again.")

    def _as_it_is(self, adapter: LoaderAdapter) -> Loader:
        options = self._options
        loader = self._loader
        new_options.warn_if_used(self._stock, options, _KNOWN_OPTIONS)
        shared = {
            "use_stateful_dataloader": options.get("use_stateful_dataloader", False),
            "_drop_last": bool(getattr(loader, "drop_last", False)),
            "_non_blocking": options.get("non_blocking", False),
            "torch_device_mesh": options.get("torch_device_mesh"),
        }
        is_sharded = is_declared_sharded(loader) or adapter.is_sharded()
        if not is_sharded and self._has_own_shards(adapter):
            is_sharded = True
        dispatches = options["dispatch_batches"] if is_sharded is None else not is_sharded
        if self._world > 1 and dispatches:
            slice_fn = options.get("slice_fn_for_dispatch")
            return DataLoaderDispatcher(adapter, options["split_batches"], slice_fn=slice_fn, **shared)
        self._announce(type(loader).__name__)
        sharding = Sharding(own_part=(self._rank, self._world))
        prepared = DataLoaderShard(adapter, self._device(), _sharding=sharding, **shared)
        prepared.patch_core.spread = self._spread(prepared)
        return prepared

    def _has_own_shards(self, adapter: LoaderAdapter) -> bool:
        inner = adapter.loader_to_compare()
        if inner is None or not self._spans_all_ranks:
            return False
        return find_split(inner, Rank(self._rank, self._world)) is not None

    def _rebuilt(self) -> Any:
        loader = self._loader
        if dropped := _overrides(loader):
            warn_once(
                f"accelerator.prepare rebuilds a {type(loader).__name__} as a plain DataLoader, without its own "
                f"{', '.join(dropped)}. To keep them, split the data by rank yourself and prepare "
                "accelerate_dl_patch.already_sharded(loader), or register a LoaderAdapter."
            )
        options = dict(self._options)
        is_split = self._is_split_already()
        if is_split:
            options.update(num_processes=1, process_index=0, dispatch_batches=False, split_batches=False)
            if "torch_device_mesh" in options:
                options["torch_device_mesh"] = None
        if self._needs_one_order(is_split):
            one_order.share_shuffles(loader, is_split)
        had_generator = one_order.has_own_generator(loader)
        stand_in = _with_batch_sampler(loader)
        with noting_drawn(samplers_of(stand_in)):
            result = self._stock(stand_in, **options)
        prepared = vars(result).get("_loader", result)  # XLA wraps it
        if isinstance(prepared, DataLoaderShard) and self._spans_all_ranks and not is_split:
            one_order.share_sampler_seed(prepared, options.get("data_seed"), had_generator)
        if isinstance(prepared, Loader):
            self._finish(prepared, stand_in, is_split)
        return result

    def _needs_one_order(self, is_split: bool) -> bool:
        """Whether each rank may take its share of data that it has put in order itself."""
        if not self._spans_all_ranks:
            return False
        if is_split:
            return True
        dispatches = self._options["dispatch_batches"]
        if dispatches is None:
            dispatches = self._options["put_on_device"] and isinstance(self._loader.dataset, IterableDataset)
        return not dispatches

    def _is_split_already(self) -> bool:
        dataset = self._loader.dataset
        split = sharded_by(self._loader)
        sign = split_sign(self._loader, self._world) if split is None and self._world > 1 else None
        if sign is not None and sign.certainty is Certainty.CERTAIN:
            split = OwnSplit(sign.cause, None)
        if split is None and self._spans_all_ranks:
            self._found = find_split(self._loader, Rank(self._rank, self._world))
            split = None if self._found is None else OwnSplit(self._found.cause, None)
        if split is not None:
            cause, ranks = split
            self._announce(cause)
            if ranks not in (None, self._world):
                warn_once(f"{cause} splits the data {ranks} ways, but there are {self._world} data-parallel ranks.")
        elif sign is not None and sign.certainty is not Certainty.CALLED and isinstance(dataset, IterableDataset):
            warn_once(
                f"This {type(dataset).__name__} holds a dataset that gives each rank only its own "
                "part. If it iterates over that, splitting it again loses samples or hangs: prepare "
                "accelerate_dl_patch.already_sharded(loader)."
            )
        return split is not None

    def _finish(self, prepared: Loader, stand_in: DataLoader, is_split: bool) -> None:
        """Tell the loader what stock has done to it since its constructor ran, and what stock does not pass on."""
        loader = self._loader
        base = prepared.base_dataloader
        if stand_in is not loader and isinstance(loader.sampler, BatchSampler):
            base = DataLoader(base.dataset, loader.batch_size, sampler=base.batch_sampler, **settings_of(base))
        if derives_from(loader, "torchdata", "StatefulDataLoader"):
            prepared.use_stateful_dataloader = True
            vars(base)["snapshot_every_n_steps"] = loader.snapshot_every_n_steps
        if loader.drop_last:
            vars(prepared)["_drop_last"] = True  # Old versions do not pass it on.
        is_by_file = base.dataset is not loader.dataset and not isinstance(base.dataset, IterableDatasetShard)
        sharding = Sharding(
            own_part=(self._rank, self._world) if (is_split or is_by_file) and self._world > 1 else None,
            whole=loader.dataset if is_by_file else None,
            is_declared=is_declared_sharded(loader) or self._found is not None,
            may_dispatch=self._options["dispatch_batches"] is not False and self._options["put_on_device"],
        )
        has_all_the_data = not is_split or (self._found is not None and self._found.is_by_sampler)
        if isinstance(prepared, DataLoaderShard) and self._spans_all_ranks and has_all_the_data:
            sharding = replace(sharding, relays=one_order.relays_for(base, is_split))
        read_from(prepared, base, sharding)
        if isinstance(prepared, DataLoaderShard):
            prepared.patch_core.spread = self._spread(prepared)
            if prepared.use_stateful_dataloader and type(prepared) is DataLoaderShard:
                object.__dict__["__class__"].__set__(prepared, StatefulDataLoaderShard)  # past the facade's property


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
    is_usual = loader.batch_sampler is not None and not in_sampler
    if is_usual or isinstance(loader.dataset, IterableDataset):
        return loader
    batches: Any = loader.sampler if in_sampler else OneByOne(loader.sampler)
    return DataLoader(loader.dataset, batch_sampler=batches, **settings_of(loader))
