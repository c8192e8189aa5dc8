"""LitData."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from enum import Enum, auto
from itertools import chain
from typing import Any

from ...messages import warn_once
from ...state import rng
from ..base import started
from . import litdata_mix
from .adapter import LoaderAdapter, derives_from

DATASET = ("litdata.streaming", "StreamingDataset")


def _is_single(dataset: Any) -> bool:
    return derives_from(dataset, *DATASET)


def _parts(dataset: Any) -> list[Any]:
    """The datasets that read. Each counts its own epochs."""
    return getattr(dataset, "_datasets", [dataset])


@contextmanager
def _sparing_loaded_states(dataset: Any) -> Iterator[None]:
    """`state_dict` writes into them, and new workers would start from that."""
    loaded = [(part, part._state_dict) for part in _parts(dataset) if getattr(part, "_state_dict", None)]
    for part, state in loaded:
        part._state_dict = copy(state)
    try:
        yield
    finally:
        for part, state in loaded:
            part._state_dict = state


def _dataset_state(loader: Any, samples: int) -> dict[str, Any]:
    with _sparing_loaded_states(loader.dataset):
        return loader.dataset.state_dict(samples, loader.num_workers, loader.batch_size or 1)


class _Phase(Enum):
    BETWEEN = auto()  # The next pass starts from the top.
    LOADED = auto()  # It starts inside an epoch.
    READING = auto()  # The latest pass has not got to its end.
    RESUMED = auto()  # The same, and it has started inside an epoch.


class _LitData(LoaderAdapter):
    """LitData keeps a loaded state until a pass gets to its end, and so would resume there after every `break`."""

    counts_epochs = True

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._offset = 0  # samples before the present pass's first batch
        self._phase = _Phase.BETWEEN

    def is_sharded(self) -> bool:
        return True

    def iterate(self) -> Iterator[Any]:
        holds_old_state = self._phase is _Phase.RESUMED
        if holds_old_state:
            self.restore(self.state_between_epochs())
        resumes = self._phase is _Phase.LOADED
        self._offset = self._offset if resumes else 0
        batches = self._begin()
        self._phase = _Phase.RESUMED if resumes else _Phase.READING
        if holds_old_state and self.loader.persistent_workers:
            # A run that never stopped would have kept its workers, and drawn no seed.
            with rng.Rerun(rng.capture()).active():
                batches = started(batches)
        return chain(batches, iter(self._end, None))

    def _begin(self) -> Iterator[Any]:
        return chain(self.loader)  # which calls `iter` only at the first batch

    def _end(self) -> None:
        if self._phase is not _Phase.LOADED:  # A loop may run on after a load.
            self._phase = _Phase.BETWEEN

    def restore(self, state: Any) -> None:
        self.loader.dataset.reset_state_dict()
        self.loader._iterator = None  # Persistent workers have their own copies.
        self._offset, self._phase = 0, _Phase.BETWEEN
        if self.loader.persistent_workers and not litdata_mix.ends_all_parts(self.loader.dataset):
            warn_once(
                "The parts of this LitData dataset count their epochs inside the persistent workers, so after a resume "
                "they may be shuffled as in another epoch. Turn persistent_workers off."
            )
        for part, epoch in zip(_parts(self.loader.dataset), state.get("epochs", ()), strict=False):
            part.set_epoch(epoch)

    def _epochs(self) -> dict[str, Any]:
        return {"epochs": [part.current_epoch for part in _parts(self.loader.dataset)]}


class LitDataAdapter(_LitData):
    """`StreamingDataLoader`."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.elastic = _is_single(loader.dataset) and hasattr(loader, "_num_samples_yielded_streaming")
        self.snapshot_every = None if self.elastic else 16
        self._dropped: int | None = None  # samples of all ranks that were read before the epoch was dealt out anew

    @classmethod
    def matches(cls, loader: Any) -> bool:
        return derives_from(loader, "litdata.streaming", "StreamingDataLoader")

    def has_state(self) -> bool:
        return self.elastic or litdata_mix.can_skip(self.loader)

    def _epochs_counted(self) -> int:
        """The loader counts the epochs that it has begun, but persistent workers only those that they have ended."""
        is_open = self._phase in (_Phase.READING, _Phase.RESUMED)
        return self.loader.current_epoch - (is_open and self.loader.persistent_workers)

    def _begin(self) -> Iterator[Any]:
        self.loader.current_epoch = self._epochs_counted()
        if self._phase is not _Phase.LOADED:
            self._dropped = None
        return litdata_mix.batches_after(self.loader, 0 if self.elastic else self._offset)

    def state(self, batches: int) -> Any:
        loader = self.loader
        samples, epoch = self._offset + batches * loader.batch_size, loader.current_epoch
        if not self.elastic:
            return {"current_epoch": epoch - 1, "skip": samples} if litdata_mix.is_even(loader, samples) else None
        dataset = _dataset_state(loader, samples) | {"current_epoch": epoch}
        if self._dropped is not None:  # Only the workers' copies would say so.
            dataset.update(resume_mode="elastic", sample_in_epoch=self._dropped + samples * dataset["world_size"])
        turn = (samples // loader.batch_size - 1) % max(loader.num_workers, 1)
        return {"dataset": dataset, "current_epoch": epoch, "num_samples_yielded": samples, "latest_worker_idx": turn}

    def state_between_epochs(self) -> Any:
        loader = self.loader
        if litdata_mix.cycles_on(loader.dataset):
            return self._epochs() | {"cycling": deepcopy(loader.state_dict())}
        return {"current_epoch": self._epochs_counted()}

    def loaded_state(self) -> Any:
        loader, dataset = self.loader, self.loader.dataset
        with _sparing_loaded_states(dataset):
            if not loader.restore:
                return self.state_between_epochs() if loader.current_epoch else None
            state = loader.state_dict()
        self._note_load()
        loaded = {str(place): part._state_dict for place, part in enumerate(_parts(dataset))}
        turn = loader._latest_worker_idx - 1  # Loading has added one.
        return state | {"dataset": loaded["0"] if _is_single(dataset) else loaded, "latest_worker_idx": turn}

    def restore(self, state: Any) -> None:
        super().restore(state)
        loader = self.loader
        if "dataset" in state:
            self._load(state)
        elif "cycling" in state:
            loader.load_state_dict(state["cycling"])
            loader.restore = False
        else:
            loader.current_epoch, loader.restore, self._offset = state["current_epoch"], False, state.get("skip", 0)
            self._phase = _Phase.LOADED if self._offset else _Phase.BETWEEN

    def _load(self, state: dict[str, Any]) -> None:
        loader, saved = self.loader, state["dataset"]
        world = loader.dataset.distributed_env.world_size if self.elastic else None
        layout = (saved.get("world_size"), saved.get("num_workers"), saved.get("batch_size"))
        # LitData would take an epoch that it has dealt out anew once for one to deal out again, and lose count.
        dealt = saved.get("resume_mode") == "elastic" and layout == (world, loader.num_workers or 1, loader.batch_size)
        loader.load_state_dict(state | {"dataset": saved | {"resume_mode": None}} if dealt else state)
        if dealt:
            loader.dataset._state_dict["resume_mode"] = "elastic"
            loader.dataset._elastic_drop_first = saved["sample_in_epoch"] - saved["num_samples_yielded"] * world
        self._note_load()

    def _note_load(self) -> None:
        self._offset, self._phase = self.loader._num_samples_yielded_streaming, _Phase.LOADED
        self._dropped = getattr(self.loader.dataset, "_elastic_drop_first", None)


class LitDatasetAdapter(_LitData):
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
        return _is_single(self.loader.dataset)

    def _end(self) -> None:
        super()._end()
        dataset = self.loader.dataset
        dataset.reset_state_dict()  # Workers see only to their own copies.
        for part in _parts(dataset) if self.loader.persistent_workers else ():
            part.current_epoch += 1

    def state(self, batches: int) -> Any:
        if batches % max(self.loader.num_workers, 1):  # A plain loader always starts with its first worker.
            return None
        return _dataset_state(self.loader, self._offset + batches * (self.loader.batch_size or 1))

    def state_between_epochs(self) -> Any:
        return self._epochs()

    def loaded_state(self) -> Any:
        if state := getattr(self.loader.dataset, "_state_dict", None):
            self._offset, self._phase = state["num_samples_yielded"], _Phase.LOADED
            return state
        return self._epochs() if any(part.current_epoch != 1 for part in _parts(self.loader.dataset)) else None

    def restore(self, state: Any) -> None:
        super().restore(state)
        if "current_epoch" in state:
            self.loader.dataset.set_epoch(state["current_epoch"])
        if samples := state.get("num_samples_yielded"):
            self.loader.dataset.load_state_dict(state)
            self._offset, self._phase = samples, _Phase.LOADED
