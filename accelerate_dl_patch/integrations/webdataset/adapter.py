"""What the rest of the patch sees of a WebDataset loader.

States only shorten a replay here (`may_replay`). A position without one is still good, whether it comes from a
pipeline that we do not know or from a release that stored only the batch count.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from ...checkpoint.layout import WORKERS
from ...checkpoint.remainder import Remainder
from ...errors import CheckpointError, IncompatibleError
from ...sources.adapted.adapter import derives_from, parts_from
from ...sources.adapted.resizable import RemainderLater, ResizableAdapter
from ...state.declared import declares_state
from . import resizing
from .guests import has_guests
from .ledger import Ledger
from .loading import LoaderPass, Workers
from .plan import Plan, plan_for, torch_loader_of
from .splitting import resamples, splits_by_node, stages_in
from .state import LoaderState
from .worker import state_between_epochs


class WebDatasetAdapter(ResizableAdapter):
    counts_epochs = True

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._has_own_state = declares_state(loader)  # as torchdata's loader has
        if not self._has_own_state:
            self.may_replay = True
            self.state_may_hold_samples = False
            self.snapshot_every = 1  # The workers set the pace, and `state` is None in between.
            # Persistent workers that were cut off in mid-data have read ahead, and only reading on repeats that.
            self.retraces = getattr(torch_loader_of(loader), "persistent_workers", False)
        self._workers = Workers()
        self._restored: LoaderState | None = None  # for the next pass
        self._latest_pass: LoaderPass | None = None  # the one that gave the latest batch; loops may be nested
        self._first_epochs = self._counted_epochs()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest_pass": None}

    @classmethod
    def matches(cls, loader: Any) -> bool:
        if derives_from(loader, "torch.utils.data", "DataLoader"):
            return derives_from(loader.dataset, "webdataset", "DataPipeline")
        return derives_from(loader, "webdataset", "WebLoader")

    def is_sharded(self) -> bool:
        return resamples(self.loader) or splits_by_node(self.loader)

    def loader_to_compare(self) -> DataLoader | None:
        """Each rank may have been given a list of shards of its own. A `WebLoader` begins with a `DataLoader`."""
        inner = self.loader if isinstance(self.loader, DataLoader) else self.loader.pipeline[0]
        return inner if isinstance(inner, DataLoader) else None

    def pipeline_settings(self) -> dict[str, Any]:
        loaders = parts_from(self.loader, "torch.utils.data", "DataLoader")
        batch_sizes = [loader.batch_size for loader in loaders]
        for stage in stages_in(self.loader):
            function = getattr(stage, "f", None)
            if getattr(function, "__name__", None) == "_batched":
                batch_sizes.append(stage.args[0] if stage.args else stage.kw.get("batchsize"))
        return {"batch sizes": batch_sizes, WORKERS: [loader.num_workers for loader in loaders]}

    def _known(self) -> tuple[DataLoader, Plan] | None:
        """The torch loader and its plan, if we know the whole pipeline. The script may change that between passes."""
        torch_loader = torch_loader_of(self.loader)
        if torch_loader is None:
            return None
        if torch_loader._iterator is not None:  # Persistent workers from before `prepare` have a past of their own.
            return None
        plan = plan_for(torch_loader.dataset)
        return None if plan is None else (torch_loader, plan)

    def _counted_epochs(self) -> list[int]:
        known = self._known()
        if known is None:
            return []
        _, plan = known
        return [stage.epoch for stage in plan.epoch_counters]

    def has_state(self) -> bool:
        return self._has_own_state or self._known() is not None

    def iterate(self) -> Iterator[Any]:
        saved = self._restored
        self._restored = None
        self._latest_pass = None
        known = self._known()
        if known is None:
            return self._replayed_to(saved)
        torch_loader, plan = known
        workers = max(torch_loader.num_workers, 1)
        if saved is not None and has_guests(saved, torch_loader.num_workers):
            workers = len(saved.workers)
        elif saved is not None and len(saved.workers) != workers:
            saved = None  # It is from an earlier epoch, and new workers inherit nothing.
        obstacle = resizing.obstacle_in(self.loader, torch_loader, plan)
        ledger = Ledger(plan, workers, saved, obstacle)
        return self._batches_of(LoaderPass(self.loader, torch_loader, self._workers, saved, ledger))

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
        if self._latest_pass is None:
            return None
        state = self._latest_pass.state()
        return None if state is None else state.to_dict()

    def state_between_epochs(self) -> Any:
        known = self._known()
        if known is None:
            return None
        torch_loader, plan = known
        if not torch_loader.num_workers:
            return LoaderState([state_between_epochs(plan)], seeding=None, repeat=None).to_dict()
        states = self._workers.final_states()
        if states is None:
            return None
        return LoaderState(states, self._workers.seeding, repeat=None).to_dict()

    def restore(self, state: Any) -> None:
        if self._has_own_state:
            super().restore(state)
            return
        try:
            self._restored = LoaderState.from_dict(state)
        except (KeyError, TypeError) as error:
            raise CheckpointError(
                "WebDataset has no state of its own, so load_state_dict takes only what the prepared loader's "
                "state_dict() returned."
            ) from error

    def stop_workers(self) -> None:
        self._workers = Workers()

    def remainder_later(self) -> RemainderLater:
        if self._latest_pass is None:
            return lambda: Remainder("", obstacle=resizing.UNKNOWN)
        return self._latest_pass.ledger.remainder_later()

    def check(self, remainder: Remainder) -> None:
        known = self._known()
        if known is None:
            raise IncompatibleError(resizing.UNKNOWN)
        torch_loader, plan = known
        if plan.shard_list != remainder.shard_list:
            raise IncompatibleError(f"the WebDataset had {remainder.shard_list} and has {plan.shard_list}")
        if obstacle := resizing.obstacle_in(self.loader, torch_loader, plan):
            raise IncompatibleError(obstacle)

    def state_for(self, remainder: Remainder, epoch: int, seed: str) -> Any:
        torch_loader, plan = self._still_known()
        workers = max(torch_loader.num_workers, 1)
        return resizing.state_for(remainder, plan, workers, self._fresh_epochs(plan, epoch), seed).to_dict()

    def refitted(self, state: Any, epoch: int) -> Any:
        _, plan = self._still_known()
        return resizing.refitted(LoaderState.from_dict(state), plan, self._fresh_epochs(plan, epoch)).to_dict()

    def _still_known(self) -> tuple[DataLoader, Plan]:
        known = self._known()
        if known is None:
            raise CheckpointError(f"The loader has changed since the checkpoint was loaded: {resizing.UNKNOWN}.")
        return known

    def _fresh_epochs(self, plan: Plan, epoch: int) -> list[int]:
        """What the stages have counted during `epoch`, in a run that has had this hardware all along."""
        first_epochs = self._first_epochs
        if len(first_epochs) != len(plan.epoch_counters):  # The script has added a stage since `prepare`.
            first_epochs = self._counted_epochs()
        return [first + epoch + 1 for first in first_epochs]
