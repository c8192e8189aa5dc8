"""LitData's own `StreamingDataLoader`.

No one form of state suits all of its datasets, so there are four. `restore` tells them apart by their keys:

    one dataset, in mid-epoch       LitData's own state, which has the key "dataset"
    a combined mix, in mid-epoch    {"current_epoch", "skip"}
    between epochs                  {"current_epoch"}
    a mix that cycles               {"epochs", "cycling"}
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from ...state.walk import derives_from
from . import mix
from .base import LitDataBase, Phase
from .datasets import dataset_state_after, is_single, parts_in, sparing_loaded_states

_MIX_SNAPSHOT_EVERY = 16


class LitDataAdapter(LitDataBase):
    """`StreamingDataLoader`."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        # Only a single dataset's state follows from a count, and LitData can deal it out to other ranks and workers.
        self.elastic = is_single(loader.dataset) and hasattr(loader, "_num_samples_yielded_streaming")
        self.snapshot_every = None if self.elastic else _MIX_SNAPSHOT_EVERY
        self._dropped: int | None = None  # samples of all ranks that were read before the epoch was dealt out anew

    @classmethod
    def matches(cls, loader: Any) -> bool:
        return derives_from(loader, "litdata.streaming", "StreamingDataLoader")

    def has_state(self) -> bool:
        return self.elastic or mix.can_skip(self.loader)

    def _epochs_counted(self) -> int:
        """The loader counts the epochs that it has begun, but persistent workers only those that they have ended."""
        is_in_epoch = self._phase in (Phase.READING, Phase.RESUMED)
        if is_in_epoch and self.loader.persistent_workers:
            return self.loader.current_epoch - 1
        return self.loader.current_epoch

    def _begin(self) -> Iterator[Any]:
        self.loader.current_epoch = self._epochs_counted()
        if self._phase is not Phase.LOADED:
            self._dropped = None
        to_skip = 0 if self.elastic else self._offset  # A single dataset seeks by itself.
        return mix.batches_after(self.loader, to_skip)

    def state(self, batches: int) -> Any:
        samples = self._offset + batches * self.loader.batch_size
        return self._state_of_single(samples) if self.elastic else self._state_of_mix(samples)

    def _state_of_mix(self, samples: int) -> dict[str, Any] | None:
        if not mix.is_even(self.loader, samples):
            return None
        # The resumed loader begins this epoch anew, and counts it then.
        return {"current_epoch": self.loader.current_epoch - 1, "skip": samples}

    def _state_of_single(self, samples: int) -> dict[str, Any]:
        """What the loader's `state_dict` would be if it had not read ahead."""
        loader = self.loader
        epoch = loader.current_epoch
        dataset_state = dataset_state_after(loader, samples) | {"current_epoch": epoch}
        if self._dropped is not None:  # Only the workers' copies would say so.
            dataset_state["resume_mode"] = "elastic"
            dataset_state["sample_in_epoch"] = self._dropped + samples * dataset_state["world_size"]
        latest_batch = samples // loader.batch_size - 1
        return {
            "dataset": dataset_state,
            "current_epoch": epoch,
            "num_samples_yielded": samples,
            "latest_worker_idx": latest_batch % max(loader.num_workers, 1),
        }

    def state_between_epochs(self) -> Any:
        if mix.cycles_on(self.loader.dataset):
            return self._epochs_of_parts() | {"cycling": deepcopy(self.loader.state_dict())}
        return {"current_epoch": self._epochs_counted()}

    def loaded_state(self) -> Any:
        loader = self.loader
        with sparing_loaded_states(loader.dataset):
            if not loader.restore:  # LitData's flag for a state that waits for the next pass
                return self.state_between_epochs() if loader.current_epoch else None
            state = loader.state_dict()
        self._note_load()
        # `state_dict` does not give back what was loaded, so two of its entries are put right.
        if is_single(loader.dataset):
            dataset_state = loader.dataset._state_dict
        else:
            dataset_state = {str(index): part._state_dict for index, part in enumerate(parts_in(loader.dataset))}
        latest_worker = loader._latest_worker_idx - 1  # Loading has added one.
        return state | {"dataset": dataset_state, "latest_worker_idx": latest_worker}

    def restore(self, state: Any) -> None:
        super().restore(state)
        loader = self.loader
        if "dataset" in state:
            self._load(state)
        elif "cycling" in state:
            loader.load_state_dict(state["cycling"])
            loader.restore = False  # The next pass is a new epoch, and not the rest of one.
        else:
            loader.current_epoch = state["current_epoch"]
            loader.restore = False
            if state.get("skip"):
                self._start_next_pass_at(state["skip"])

    def _load(self, state: dict[str, Any]) -> None:
        """Load a state in LitData's own form."""
        loader = self.loader
        saved = state["dataset"]
        if self._was_dealt_out_for_this_layout(saved):
            # LitData would deal such an epoch out once more, and lose count. So it gets the state as an ordinary one,
            # and is then told how many samples the first dealing had left out.
            loader.load_state_dict(state | {"dataset": saved | {"resume_mode": None}})
            read_since = saved["num_samples_yielded"] * saved["world_size"]
            loader.dataset._state_dict["resume_mode"] = "elastic"
            loader.dataset._elastic_drop_first = saved["sample_in_epoch"] - read_since
        else:
            loader.load_state_dict(state)
        self._note_load()

    def _was_dealt_out_for_this_layout(self, saved: dict[str, Any]) -> bool:
        """Whether an earlier resume has dealt this epoch out anew, to the ranks and workers that we have now."""
        loader = self.loader
        world_size = loader.dataset.distributed_env.world_size if self.elastic else None
        return (
            saved.get("resume_mode") == "elastic"
            and saved.get("world_size") == world_size
            and saved.get("num_workers") == (loader.num_workers or 1)
            and saved.get("batch_size") == loader.batch_size
        )

    def _note_load(self) -> None:
        self._start_next_pass_at(self.loader._num_samples_yielded_streaming)
        self._dropped = getattr(self.loader.dataset, "_elastic_drop_first", None)
