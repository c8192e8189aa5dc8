"""A LitData dataset in a plain `DataLoader`, which is how Trainer reads it.

LitData's own loader tells the dataset its batch size and workers, and counts its epochs. A plain one does neither, so
this adapter does. Its state is the dataset's own in mid-epoch, and `{"epochs"}` between epochs.
"""

from typing import Any

from ...state.walk import derives_from
from .base import LitDataBase
from .datasets import dataset_state_after, is_single, parts_in


class LitDatasetAdapter(LitDataBase):
    """A LitData dataset in a plain `DataLoader`."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        # What its own loader would tell it. Without this it splits the data as if for batches of one.
        loader.dataset.set_batch_size(loader.batch_size or 1)
        loader.dataset.set_num_workers(loader.num_workers)

    @classmethod
    def matches(cls, loader: Any) -> bool:
        is_plain = derives_from(loader, "torch.utils.data", "DataLoader")
        return is_plain and derives_from(loader.dataset, "litdata.streaming")

    def has_state(self) -> bool:
        return is_single(self.loader.dataset)

    def _end(self) -> None:
        super()._end()
        # Workers see only to their own copies of the dataset, so ours is brought up to date here.
        dataset = self.loader.dataset
        dataset.reset_state_dict()
        if self.loader.persistent_workers:
            for part in parts_in(dataset):
                part.current_epoch += 1

    def state(self, batches: int) -> Any:
        is_mid_round = batches % max(self.loader.num_workers, 1) != 0
        if is_mid_round:  # A plain loader always starts with its first worker.
            return None
        samples = self._offset + batches * (self.loader.batch_size or 1)
        return dataset_state_after(self.loader, samples)

    def state_between_epochs(self) -> Any:
        return self._epochs_of_parts()

    def loaded_state(self) -> Any:
        state = getattr(self.loader.dataset, "_state_dict", None)
        if state:
            self._start_next_pass_at(state["num_samples_yielded"])
            return state
        has_moved_on = any(part.current_epoch != 1 for part in parts_in(self.loader.dataset))  # LitData counts from 1.
        return self._epochs_of_parts() if has_moved_on else None

    def restore(self, state: Any) -> None:
        super().restore(state)
        if "current_epoch" in state:
            self.loader.dataset.set_epoch(state["current_epoch"])
        samples = state.get("num_samples_yielded")
        if samples:
            self.loader.dataset.load_state_dict(state)
            self._start_next_pass_at(samples)
