"""MosaicML streaming: a `StreamingDataset` in its own loader or in any other."""

from typing import Any

from .adapter import LoaderAdapter, derives_from

DATASET = ("streaming.base.dataset", "StreamingDataset")


class MosaicAdapter(LoaderAdapter):
    snapshot_every = None
    elastic = counts_epochs = True

    @classmethod
    def matches(cls, loader: Any) -> bool:
        return derives_from(loader, "torch.utils.data", "DataLoader") and derives_from(loader.dataset, *DATASET)

    def is_sharded(self) -> bool:
        return True

    def has_state(self) -> bool:
        return hasattr(self.loader.dataset, "_parallel_rank_world")

    def state(self, batches: int) -> Any:
        dataset = self.loader.dataset
        samples = batches * (self.loader.batch_size or 1) * dataset._parallel_rank_world.num_ranks
        return dataset.state_dict(samples, False)

    def state_between_epochs(self) -> Any:
        state = self.loader.dataset.state_dict(0, True)
        return {**state, "epoch": state["epoch"] + 1}

    def loaded_state(self) -> Any:
        dataset = self.loader.dataset
        if hasattr(dataset, "_resume_shm") and (state := self.state(0))["epoch"] >= dataset.next_epoch:
            return state
        return self.state_between_epochs() if dataset.next_epoch else None

    def restore(self, state: Any) -> None:
        dataset = self.loader.dataset
        dataset.load_state_dict(state)
        dataset.next_epoch = state["epoch"]  # It ignores a state from before that epoch.
