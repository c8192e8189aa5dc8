"""Megatron-Energon.

A savable loader has `save_state_rank` and `restore_state_rank`. Most of this file is about when to call the first,
because a state is costly, and some states restore to other batches than the saved run went on to:

- one from the middle of a round of workers shifts their turns in every later epoch;
- one in which a worker, or a dataset below a buffer, has run out restarts that part in its next epoch.

Such states are passed over, and a resume reads on from the last good one. A loader from `get_loader` has no state at
all. Its state between epochs is their number, and a resume replays them.
"""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import CheckpointError
from ..messages import replaying, warn_once
from ..sources.adapted.adapter import LoaderAdapter
from ..state.walk import derives_from

_STATES_PER_CHECKPOINT = 10  # the most that we ask for in one `checkpoint_every_sec`


class EnergonAdapter(LoaderAdapter):
    snapshot_every: int = 48  # A state is a round trip to every worker.
    continues = True
    state_may_hold_samples = False  # Its buffers are saved as keys, by which the samples are read again.
    state_methods = (
        "save_state",
        "save_state_rank",
        "save_state_global",
        "restore_state",
        "restore_state_rank",
        "restore_state_global",
    )

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._iterated = False
        self._epochs_ended = 0
        self._counts_at_state: list[int] = []  # how much each worker had given when the latest state was taken
        # No new state is worth asking for before both of these.
        self._due_batch = 0
        self._due_time = 0.0

    @classmethod
    def matches(cls, loader: Any) -> bool:
        return derives_from(loader, "megatron.energon.savable_loader")

    def is_sharded(self) -> bool:
        return self.loader.worker_config.world_size > 1

    def pipeline_settings(self) -> dict[str, Any]:
        return {"batch sizes": _batch_sizes(self.loader.dataset)}

    def iterate(self) -> Iterator[Any]:
        self._iterated = True
        self._due_batch = 0
        return iter(self.loader)

    def has_state(self) -> bool:
        return hasattr(self.loader, "save_state_rank")

    @property
    def _first_worker(self) -> int:
        """Whose turn begins every epoch. A restored state sets it for good."""
        return getattr(self.loader.dataset, "_worker_offset", 0)

    @property
    def _workers_are_running(self) -> bool:
        return getattr(self.loader, "_has_workers", False)

    def _worker_counts(self) -> list[int]:
        return list(getattr(self.loader, "_worker_sample_counters", ()))

    def state(self, batches: int) -> Any:
        is_mid_round = getattr(self.loader, "_next_worker_id", 0) != self._first_worker
        if is_mid_round:
            return None
        now = time.monotonic()
        if batches < self._due_batch or now < self._due_time:
            return None
        # A worker answers with its own latest checkpoint and a count to skip, so until it has made another, a newer
        # state would save no reading.
        checkpoint_period = getattr(self.loader.dataset, "checkpoint_every_sec", 0)
        self._due_time = now + checkpoint_period / _STATES_PER_CHECKPOINT
        self._due_batch = batches + self.snapshot_every
        self._counts_at_state = self._worker_counts()
        state = self.loader.save_state_rank()
        if any(_has_spent_part(pipeline) for pipeline in _pipelines(state)):
            return None
        return state

    def can_rely_on_state(self) -> bool:
        # A worker that had nothing left would be restored into its next epoch. Only another batch from it shows that
        # it had something left.
        return all(now > then for now, then in zip(self._worker_counts(), self._counts_at_state, strict=True))

    def state_between_epochs(self) -> Any:
        self._epochs_ended += 1
        if not self.has_state():
            return self._epochs_ended
        state = self.loader.save_state_rank()
        state.next_worker_id = self._first_worker  # The epoch may have ended in mid-round, but the next starts afresh.
        return state

    def loaded_state(self) -> Any:
        if not self.has_state() or self._workers_are_running:
            return None
        # Without workers, a count shows whether the loader has moved. With workers nothing does, so we always ask.
        may_have_moved = self.loader.num_workers or getattr(self.loader.dataset, "_sample_index", 0)
        return self.loader.save_state_rank() if may_have_moved else None

    def restore(self, state: Any) -> None:
        if self._workers_are_running or self._iterated:
            raise CheckpointError("Energon cannot restore a loader that has been iterated. Build a new loader.")
        if self.has_state():
            self.loader.restore_state_rank(state)
        else:
            self._replay(epochs=state)

    def _replay(self, epochs: int) -> None:
        warn_once("Energon's get_loader has no state, so earlier epochs are replayed too. Use get_savable_loader.")
        for _ in replaying(epochs, "epoch"):
            deque(self.iterate(), maxlen=0)  # reads to the end, and keeps nothing
        self._epochs_ended = epochs


def _batch_sizes(dataset: Any) -> list[int]:
    """Of the outermost batching datasets. A wrapper holds its parts in `datasets` or in `dataset`."""
    if derives_from(dataset, "megatron.energon", "BatchDataset"):
        return [dataset.batch_size]
    if getattr(dataset, "datasets", None):
        return [size for part in dataset.datasets for size in _batch_sizes(part)]
    if hasattr(dataset, "dataset"):
        return _batch_sizes(dataset.dataset)
    return []


def _pipelines(state: Any) -> Iterator[Mapping[str, Any]]:
    """The state of each worker's datasets."""
    for worker in state.worker_states:
        if isinstance(worker, Mapping):  # A loader without workers stores it directly.
            yield worker
        elif worker.state is not None and worker.state.dataset_state is not None:
            yield worker.state.dataset_state


def _has_spent_part(state: Mapping[str, Any]) -> bool:
    """Whether a dataset has run out while a later one goes on, as a buffer does. A restore would start it anew."""
    # A dataset at its end looks like one that has yet to begin, apart from its count of samples.
    reader_rests = "_pending_slices_offset" in state and state["_pending_slices_offset"] is None
    repeater_rests = "_repetition" in state and not state["_index"]
    if (reader_rests or repeater_rests) and _has_read(state):
        return True
    parts = state.get("datasets", ())
    # A blend remembers which of its parts have run out, and does not start those anew.
    remembered = state.get("exhausted", [False] * len(parts))
    return any(_has_spent_part(part) for part, is_known in zip(parts, remembered, strict=True) if not is_known)


def _has_read(state: Mapping[str, Any]) -> bool:
    if state.get("_sample_count"):
        return True
    return any(_has_read(part) for part in state.get("datasets", ()))
