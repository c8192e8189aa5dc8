"""Megatron-Energon."""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from ...errors import CheckpointError
from ...messages import replaying, warn_once
from .adapter import LoaderAdapter, derives_from

_STATES_PER_CHECKPOINT = 10


class EnergonAdapter(LoaderAdapter):
    snapshot_every: int = 48  # A state is a round trip to every worker.
    continues = True
    state_methods = tuple(f"{verb}_state{scope}" for verb in ("save", "restore") for scope in ("", "_rank", "_global"))

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._iterated, self._epochs = False, 0
        self._counts: list[int] = []
        self._due_batch, self._due_time = 0, 0.0  # before which no new state is worth asking for

    @classmethod
    def matches(cls, loader: Any) -> bool:
        return derives_from(loader, "megatron.energon.savable_loader")

    def is_sharded(self) -> bool:
        return self.loader.worker_config.world_size > 1

    def pipeline_settings(self) -> dict[str, Any]:
        return {"batch sizes": _batch_sizes(self.loader.dataset)}

    def iterate(self) -> Iterator[Any]:
        self._iterated, self._due_batch = True, 0
        return iter(self.loader)

    def has_state(self) -> bool:
        return hasattr(self.loader, "save_state_rank")

    @property
    def _first_worker(self) -> int:
        """Whose turn begins every epoch. A restored state sets it for good."""
        return getattr(self.loader.dataset, "_worker_offset", 0)

    def state(self, batches: int) -> Any:
        loader, now = self.loader, time.monotonic()
        # A state from the middle of a round of workers would shift their turns in every later epoch too.
        if getattr(loader, "_next_worker_id", 0) != self._first_worker:
            return None
        if batches < self._due_batch or now < self._due_time:
            return None
        # A worker answers with its own latest checkpoint and a count to skip, so until it has made another, a newer
        # state would save no reading.
        self._due_time = now + getattr(loader.dataset, "checkpoint_every_sec", 0) / _STATES_PER_CHECKPOINT
        self._due_batch = batches + self.snapshot_every
        self._counts = list(getattr(loader, "_worker_sample_counters", ()))
        state = loader.save_state_rank()
        return None if any(map(_has_spent_part, _pipelines(state))) else state

    def can_rely_on_state(self) -> bool:
        # A worker that had nothing left would be restored into its next epoch.
        counts = getattr(self.loader, "_worker_sample_counters", ())
        return all(now > then for now, then in zip(counts, self._counts, strict=True))

    def state_between_epochs(self) -> Any:
        self._epochs += 1
        if not self.has_state():
            return self._epochs
        state = self.loader.save_state_rank()
        state.next_worker_id = self._first_worker
        return state

    def loaded_state(self) -> Any:
        loader = self.loader
        if not self.has_state() or getattr(loader, "_has_workers", False):
            return None
        return loader.save_state_rank() if loader.num_workers or getattr(loader.dataset, "_sample_index", 0) else None

    def restore(self, state: Any) -> None:
        if getattr(self.loader, "_has_workers", False) or self._iterated:
            raise CheckpointError("Energon cannot restore a loader that has been iterated. Build a new loader.")
        if self.has_state():
            self.loader.restore_state_rank(state)
            return
        warn_once("Energon's get_loader has no state, so earlier epochs are replayed too. Use get_savable_loader.")
        for _ in replaying(state, "epoch"):
            deque(self.iterate(), maxlen=0)
        self._epochs = state


def _batch_sizes(dataset: Any) -> list[int]:
    if derives_from(dataset, "megatron.energon", "BatchDataset"):
        return [dataset.batch_size]
    parts = getattr(dataset, "datasets", None) or ([dataset.dataset] if hasattr(dataset, "dataset") else [])
    return [size for part in parts for size in _batch_sizes(part)]


def _pipelines(state: Any) -> Iterator[Mapping[str, Any]]:
    """The state of each worker's datasets."""
    for worker in state.worker_states:
        if isinstance(worker, Mapping):
            yield worker
        elif worker.state is not None and worker.state.dataset_state is not None:
            yield worker.state.dataset_state


def _has_spent_part(state: Mapping[str, Any]) -> bool:
    """Whether a dataset has run out while a later one goes on, as a buffer does. A restore would start it anew."""
    reader_rests = "_pending_slices_offset" in state and state["_pending_slices_offset"] is None
    repeater_rests = "_repetition" in state and not state["_index"]
    if (reader_rests or repeater_rests) and _has_read(state):
        return True
    parts = state.get("datasets", ())
    left_out = state.get("exhausted", [False] * len(parts))  # A blend remembers those.
    return any(_has_spent_part(part) for part, is_left_out in zip(parts, left_out, strict=True) if not is_left_out)


def _has_read(state: Mapping[str, Any]) -> bool:
    return bool(state.get("_sample_count")) or any(map(_has_read, state.get("datasets", ())))
