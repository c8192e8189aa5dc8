"""The adapters for LitData's own `StreamingDataLoader`, and for a LitData dataset in a plain `DataLoader`.

LitData keeps a loaded state until a pass gets to its end, and so would resume there again after every `break`. Both
adapters therefore follow which phase the loader is in, and clear a state that has been used.
"""

from collections.abc import Iterator
from copy import deepcopy
from enum import Enum, auto
from itertools import chain
from typing import Any

from ...messages import warn_once
from ...sources.adapted.adapter import LoaderAdapter
from ...sources.iterators import started
from ...sources.workers import drop_persistent_workers
from ...state import rng
from ...state.walk import derives_from
from . import mix
from .datasets import dataset_state_after, is_single, parts_in, sparing_loaded_states

_MIX_SNAPSHOT_EVERY = 16


class _LoadPhase(Enum):
    BETWEEN = auto()  # The next pass starts from the top.
    LOADED = auto()  # The next pass starts inside an epoch.
    READING = auto()  # The latest pass started from the top, and has not got to its end.
    RESUMED = auto()  # The latest pass started inside an epoch, and has not got to its end.


class _LitDataBase(LoaderAdapter):
    counts_epochs = True
    state_may_hold_samples = False

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._offset = 0  # samples before the present pass's first batch
        self._phase = _LoadPhase.BETWEEN

    def is_sharded(self) -> bool:
        return True

    def iterate(self) -> Iterator[Any]:
        holds_used_state = self._phase is _LoadPhase.RESUMED
        if holds_used_state:
            self.restore(self.state_between_epochs())
        resumes = self._phase is _LoadPhase.LOADED
        if not resumes:
            self._offset = 0
        batches = self._begin()
        self._phase = _LoadPhase.RESUMED if resumes else _LoadPhase.READING
        if holds_used_state and self.loader.persistent_workers:
            # A run that never stopped would have kept its workers, and drawn no seed.
            with rng.Timeline(rng.capture()).active():
                batches = started(batches)
        # This calls `_end` after the last batch, and unlike a generator it costs no Python per batch.
        calls_end: Iterator[Any] = iter(self._end, None)
        return chain(batches, calls_end)

    def _begin(self) -> Iterator[Any]:
        return chain(self.loader)  # which calls `iter` only at the first batch

    def _end(self) -> None:
        if self._phase is not _LoadPhase.LOADED:  # A loop may run on after a load.
            self._phase = _LoadPhase.BETWEEN

    def _start_next_pass_at(self, samples: int) -> None:
        self._offset = samples
        self._phase = _LoadPhase.LOADED

    def restore(self, state: Any) -> None:
        loader = self.loader
        loader.dataset.reset_state_dict()
        drop_persistent_workers(loader)  # They have their own copies of the dataset.
        self._offset = 0
        self._phase = _LoadPhase.BETWEEN
        if loader.persistent_workers and not mix.ends_all_parts(loader.dataset):
            warn_once(
                "The parts of this LitData dataset count their epochs inside the persistent workers, so after a resume "
                "they may be shuffled as in another epoch. Turn persistent_workers off."
            )
        for part, epoch in zip(parts_in(loader.dataset), state.get("epochs", ()), strict=False):
            part.set_epoch(epoch)

    def _epochs_of_parts(self) -> dict[str, Any]:
        return {"epochs": [part.current_epoch for part in parts_in(self.loader.dataset)]}


class LitDataAdapter(_LitDataBase):
    """`StreamingDataLoader`.

    No one form of state suits all of its datasets, so there are four. `restore` tells them apart by their keys:

        one dataset, in mid-epoch       LitData's own state, which has the key "dataset"
        a combined mix, in mid-epoch    {"current_epoch", "skip"}
        between epochs                  {"current_epoch"}
        a mix that cycles               {"epochs", "cycling"}
    """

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
        is_in_epoch = self._phase in (_LoadPhase.READING, _LoadPhase.RESUMED)
        if is_in_epoch and self.loader.persistent_workers:
            return self.loader.current_epoch - 1
        return self.loader.current_epoch

    def _begin(self) -> Iterator[Any]:
        self.loader.current_epoch = self._epochs_counted()
        if self._phase is not _LoadPhase.LOADED:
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


class LitDatasetAdapter(_LitDataBase):
    """A LitData dataset in a plain `DataLoader`, which is how Trainer reads it.

    LitData's own loader tells the dataset its batch size and workers, and counts its epochs. A plain one does neither,
    so this adapter does. Its state is the dataset's own in mid-epoch, and `{"epochs"}` between epochs.
    """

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
