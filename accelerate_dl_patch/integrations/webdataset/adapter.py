"""What the rest of the patch sees of a WebDataset loader.

States only shorten a replay here (`may_replay`). A position without one is still good, whether it comes from a
pipeline that we do not know or from a release that stored only the batch count.

Whether a pipeline gives each rank its own shards is told by its stages' names, so that this works with any version of
the library, and without importing it. Splitting such data again would lose samples.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from ...checkpoint.layout import WORKERS
from ...checkpoint.remainder import Remainder
from ...checkpoint.stored import as_plain, as_record
from ...errors import CheckpointError, IncompatibleError
from ...preparing.library import Certainty, DatasetLibrary, SplitSign
from ...sources.adapted.resizable import RemainderLater, ResizableAdapter
from ...state.declared import declares_state
from ...state.walk import derives_from, parts_from
from . import resizing
from .loading import LoaderPass, PipelineWorkers
from .plan import PipelinePlan, plan_for, torch_loader_of
from .state import LoaderState
from .worker import state_between_epochs

# Classes that only take turns among their `datasets`. What another class does with its parts cannot be told.
_MIXES = {
    ("webdataset.mix", "RandomMix"),
    ("webdataset.mix", "RoundRobin"),
    ("torch.utils.data.dataset", "ChainDataset"),
}


class WebDatasetAdapter(ResizableAdapter):
    counts_epochs = True
    can_be_reopened = True

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._has_own_state = declares_state(loader)  # as torchdata's loader has
        if not self._has_own_state:
            self.may_replay = True
            self.state_may_hold_samples = False
            self.snapshot_every = 1  # The workers set the pace, and `state` is None in between.
            # Persistent workers that were cut off in mid-data have read ahead, and only reading on repeats that.
            self.retraces = getattr(torch_loader_of(loader), "persistent_workers", False)
        self._workers: PipelineWorkers | None = None
        self._restored: LoaderState | None = None  # for the next pass
        self._latest_pass: LoaderPass | None = None  # the one that gave the latest batch; loops may be nested
        self._first_epochs = self._counted_epochs()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_workers": None, "_latest_pass": None}

    @classmethod
    def matches(cls, loader: Any) -> bool:
        if derives_from(loader, "torch.utils.data", "DataLoader"):
            return derives_from(loader.dataset, "webdataset", "DataPipeline")
        return derives_from(loader, "webdataset", "WebLoader")

    def is_sharded(self) -> bool:
        return _resamples(self.loader) or _splits_by_node(self.loader)

    @property
    def _torch_loader(self) -> Any:
        """A `WebLoader` begins with a `DataLoader`, unless the script has replaced that."""
        return self.loader if isinstance(self.loader, DataLoader) else self.loader.pipeline[0]

    def loader_to_compare(self) -> DataLoader | None:
        """Each rank may have been given a list of shards of its own."""
        return self._torch_loader if isinstance(self._torch_loader, DataLoader) else None

    def pipeline_settings(self) -> dict[str, Any]:
        loaders = parts_from(self.loader, "torch.utils.data", "DataLoader")
        batch_sizes = [loader.batch_size for loader in loaders]
        for stage in _stages_in(self.loader):
            function = getattr(stage, "f", None)
            if getattr(function, "__name__", None) == "_batched":
                batch_sizes.append(stage.args[0] if stage.args else stage.kw.get("batchsize"))
        return {"batch sizes": batch_sizes, WORKERS: [loader.num_workers for loader in loaders]}

    def _plan(self) -> PipelinePlan | None:
        """None unless we know the whole pipeline. The script may change that between passes."""
        torch_loader = torch_loader_of(self.loader)
        if torch_loader is None:
            return None
        if torch_loader._iterator is not None:  # Persistent workers from before `prepare` have a past of their own.
            return None
        return plan_for(torch_loader.dataset)

    def _counted_epochs(self) -> list[int]:
        plan = self._plan()
        return [] if plan is None else [stage.epoch for stage in plan.epoch_counters]

    def has_state(self) -> bool:
        return self._has_own_state or self._plan() is not None

    def iterate(self) -> Iterator[Any]:
        saved = self._restored
        self._restored = None
        self._latest_pass = None
        plan = self._plan()
        if plan is None:
            return self._replayed_to(saved)
        if self._workers is None or self._workers.loader is not self._torch_loader:
            self._workers = PipelineWorkers(self._torch_loader)
        return self._batches_of(LoaderPass(self.loader, plan, self._workers, saved))

    def _replayed_to(self, saved: LoaderState | None) -> Iterator[Any]:
        """The pipeline or the library may have become one that we do not know since the state was taken."""
        if saved is None or saved.repeat is None:
            return iter(self.loader)
        return islice(self.loader, saved.repeat.items, None)

    def _batches_of(self, loader_pass: LoaderPass) -> Iterator[Any]:
        for batch in loader_pass.batches():
            self._latest_pass = loader_pass
            yield batch

    def state(self, batches: int) -> Any:
        if self._has_own_state:
            return super().state(batches)
        state = self._latest_pass and self._latest_pass.state()
        return state and as_plain(state)

    def state_between_epochs(self) -> Any:
        plan = self._plan()
        if plan is None:
            return None
        if not self._torch_loader.num_workers:
            return as_plain(LoaderState((state_between_epochs(plan),), seeding=None, repeat=None))
        state = self._workers and self._workers.state_between_epochs()
        return state and as_plain(state)

    def restore(self, state: Any) -> None:
        if self._has_own_state:
            super().restore(state)
            return
        try:
            self._restored = as_record(state, LoaderState)
        except TypeError as error:
            raise CheckpointError(
                "WebDataset has no state of its own, so load_state_dict takes only what the prepared loader's "
                "state_dict() returned."
            ) from error

    def stop_workers(self) -> None:
        self._workers = None

    def remainder_later(self) -> RemainderLater:
        if self._latest_pass is None:
            return lambda: Remainder("", incompatibility=resizing.UNKNOWN)
        return self._latest_pass.consumed.remainder_later()

    def check(self, remainder: Remainder) -> None:
        plan = self._plan()
        if plan is None:
            raise IncompatibleError(resizing.UNKNOWN)
        if plan.shard_list != remainder.shard_list:
            raise IncompatibleError(f"the WebDataset had {remainder.shard_list} and has {plan.shard_list}")
        resizing.check_resizable(self.loader, plan)

    def state_for(self, remainder: Remainder, epoch: int, seed: str) -> Any:
        plan = self._plan_after_load()
        workers = max(self._torch_loader.num_workers, 1)
        return as_plain(resizing.state_for(remainder, plan, workers, self._fresh_epochs(plan, epoch), seed))

    def refitted(self, state: Any, epoch: int) -> Any:
        plan = self._plan_after_load()
        return as_plain(resizing.refitted(as_record(state, LoaderState), plan, self._fresh_epochs(plan, epoch)))

    def _plan_after_load(self) -> PipelinePlan:
        plan = self._plan()
        if plan is None:
            raise CheckpointError(f"The loader has changed since the checkpoint was loaded: {resizing.UNKNOWN}.")
        return plan

    def _fresh_epochs(self, plan: PipelinePlan, epoch: int) -> list[int]:
        """What the stages have counted during `epoch`, in a run that has had this hardware all along."""
        first_epochs = self._first_epochs
        if len(first_epochs) != len(plan.epoch_counters):  # The script has added a stage since `prepare`.
            first_epochs = self._counted_epochs()
        return [first + epoch + 1 for first in first_epochs]


def _stages_in(whole: Any) -> list[Any]:
    """The stages of all the pipelines that a loader or a stream is made of."""
    return [stage for pipeline in parts_from(whole, "webdataset", "DataPipeline") for stage in pipeline.pipeline]


def _splits_by_node(whole: Any) -> bool:
    return any(getattr(stage, "__name__", None) == "split_by_node" for stage in _stages_in(whole))


def _resamples(whole: Any) -> bool:
    """Whether it draws shards at random, which each rank does for itself."""
    return any(type(stage).__name__.startswith("ResampledShard") for stage in _stages_in(whole))


def _is_split_mix(dataset: Any) -> bool:
    """Whether it only takes turns among pipelines that each split by rank."""
    kind = type(dataset)
    if (kind.__module__, kind.__name__) not in _MIXES:
        return False
    if not isinstance(dataset.datasets, (list, tuple)):
        return False  # Looking at an iterator would use it up.
    return all(_is_split(part) for part in dataset.datasets)


def _is_split(part: Any) -> bool:
    if derives_from(part, "webdataset", "DataPipeline"):
        return _splits_by_node(part)
    return _is_split_mix(part)


class WebDatasetLibrary(DatasetLibrary):
    """For pipelines inside a mix, or inside a dataset of the script's own."""

    def split_sign(self, loader: DataLoader, world: int) -> SplitSign | None:
        if _is_split_mix(loader.dataset):
            return SplitSign("split_by_node", Certainty.CERTAIN)
        return SplitSign("split_by_node", Certainty.INSIDE) if _splits_by_node(loader.dataset) else None
