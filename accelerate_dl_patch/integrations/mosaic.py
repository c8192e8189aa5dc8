"""MosaicML streaming: a `StreamingDataset` in its own loader or in any other.

Mosaic's state is an epoch and the number of samples that all ranks together have read in it. That follows from a count
of batches, so no state is taken while the loop runs, and one rank's state fits any other rank, world size or batch
size. We talk to the dataset and not to `StreamingDataLoader`, whose own count includes the batches read ahead.
"""

from typing import Any

from torch.utils.data import DataLoader

from ..preparing.library import Certainty, DatasetLibrary, SplitSign
from ..sources.adapted.adapter import LoaderAdapter
from ..state.walk import derives_from, parts_from

DATASET = ("streaming.base.dataset", "StreamingDataset")


class MosaicAdapter(LoaderAdapter):
    snapshot_every = None
    elastic = True
    counts_epochs = True
    state_may_hold_samples = False

    @classmethod
    def matches(cls, loader: Any) -> bool:
        return derives_from(loader, "torch.utils.data", "DataLoader") and derives_from(loader.dataset, *DATASET)

    def is_sharded(self) -> bool:
        return True

    def has_state(self) -> bool:
        # Without this private attribute we could not count the samples of all ranks, so we would replay.
        return hasattr(self.loader.dataset, "_parallel_rank_world")

    def state(self, batches: int) -> Any:
        dataset = self.loader.dataset
        batch_size = self.loader.batch_size or 1
        ranks = dataset._parallel_rank_world.num_ranks
        from_beginning = False  # Mosaic then adds the samples before the place that this pass was resumed at.
        return dataset.state_dict(batches * batch_size * ranks, from_beginning)

    def state_between_epochs(self) -> Any:
        from_beginning = True
        top_of_this_epoch = self.loader.dataset.state_dict(0, from_beginning)
        return {**top_of_this_epoch, "epoch": top_of_this_epoch["epoch"] + 1}

    def loaded_state(self) -> Any:
        dataset = self.loader.dataset
        if hasattr(dataset, "_resume_shm"):  # where `load_state_dict` puts a state
            loaded = self.state(0)
            is_still_ahead = loaded["epoch"] >= dataset.next_epoch
            if is_still_ahead:
                return loaded
        if dataset.next_epoch:  # The script has iterated it.
            return self.state_between_epochs()
        return None

    def restore(self, state: Any) -> None:
        dataset = self.loader.dataset
        dataset.load_state_dict(state)
        dataset.next_epoch = state["epoch"]  # Mosaic ignores a state from an epoch before its next one.


class MosaicLibrary(DatasetLibrary):
    """For a dataset inside one of the script's own, which might only index it. Reading it changes shared memory."""

    def split_sign(self, loader: DataLoader, world: int) -> SplitSign | None:
        return SplitSign("Mosaic", Certainty.UNTESTABLE) if parts_from(loader.dataset, *DATASET) else None
