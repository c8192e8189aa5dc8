"""LitData."""

from copy import deepcopy
from typing import Any

from .adapter import LoaderAdapter, derives_from


def _is_single_dataset(dataset: Any) -> bool:
    return derives_from(dataset, "litdata.streaming", "StreamingDataset")


class LitDataAdapter(LoaderAdapter):
    """`StreamingDataLoader`."""

    snapshot_every = None

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.elastic = self.has_state()
        self._offset = 0

    @classmethod
    def matches(cls, loader: Any) -> bool:
        return derives_from(loader, "litdata.streaming", "StreamingDataLoader")

    def is_sharded(self) -> bool:
        return True

    def has_state(self) -> bool:
        # With workers, a combined dataset's own state resumes to other batches than the saved run went on to.
        return _is_single_dataset(self.loader.dataset) and hasattr(self.loader, "_num_samples_yielded_streaming")

    def state(self, batches: int) -> Any:
        loader = self.loader
        samples = self._offset + batches * loader.batch_size
        return {
            "dataset": _dataset_state(loader, samples) | {"current_epoch": loader.current_epoch},
            "current_epoch": loader.current_epoch,
            "num_samples_yielded": samples,
            "latest_worker_idx": (samples // loader.batch_size - 1) % max(loader.num_workers, 1),
        }

    def state_between_epochs(self) -> Any:
        self._offset = 0
        return {"current_epoch": self.loader.current_epoch}

    def restore(self, state: Any) -> None:
        if "dataset" in state:
            self.loader.load_state_dict(state)
            self._offset = self.loader._num_samples_yielded_streaming
        else:
            self.loader.current_epoch, self.loader.restore, self._offset = state["current_epoch"], False, 0


class LitDatasetAdapter(LoaderAdapter):
    """A LitData dataset in a plain `DataLoader`."""

    snapshot_every = 32

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._offset = 0
        # What its own loader would tell it. Without this it splits the data as if for batches of one.
        loader.dataset.set_batch_size(loader.batch_size or 1)
        loader.dataset.set_num_workers(loader.num_workers)

    @classmethod
    def matches(cls, loader: Any) -> bool:
        return derives_from(loader, "torch.utils.data", "DataLoader") and derives_from(
            loader.dataset, "litdata.streaming"
        )

    def is_sharded(self) -> bool:
        return True

    def has_state(self) -> bool:
        return _is_single_dataset(self.loader.dataset)

    def state(self, batches: int) -> Any:
        if batches % max(self.loader.num_workers, 1):  # A plain loader always starts with its first worker.
            return None
        return _dataset_state(self.loader, self._offset + batches * (self.loader.batch_size or 1))

    def state_between_epochs(self) -> Any:
        dataset, self._offset = self.loader.dataset, 0
        dataset.reset_state_dict()  # Workers reset only their own copies.
        return {"current_epoch": dataset.current_epoch} if self.has_state() else None

    def restore(self, state: Any) -> None:
        dataset, self._offset = self.loader.dataset, state.get("num_samples_yielded", 0)
        dataset.reset_state_dict()
        dataset.set_epoch(state["current_epoch"])
        dataset.load_state_dict(state if self._offset else {})


def _dataset_state(loader: Any, samples: int) -> dict[str, Any]:
    dataset = loader.dataset
    loaded = deepcopy(dataset._state_dict)  # `state_dict` writes into it, and new workers would start from that.
    state = deepcopy(dataset.state_dict(samples, loader.num_workers, loader.batch_size or 1))
    dataset._state_dict = loaded
    return state
