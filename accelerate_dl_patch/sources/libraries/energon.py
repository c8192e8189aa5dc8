"""Megatron-Energon."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from ...errors import CheckpointError
from ...messages import replaying, warn_once
from .adapter import LoaderAdapter, derives_from

_STATES_PER_CHECKPOINT = 10


class EnergonAdapter(LoaderAdapter):
    snapshot_every = 48  # A state is a round trip to every worker.
    continues = True

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._iterated, self._epochs = False, 0
        self._counts: list[int] = []
        self._worth_asking_at = 0.0

    @classmethod
    def matches(cls, loader: Any) -> bool:
        return derives_from(loader, "megatron.energon.savable_loader")

    def is_sharded(self) -> bool:
        return self.loader.worker_config.world_size > 1

    def iterate(self) -> Iterator[Any]:
        self._iterated = True
        return iter(self.loader)

    def has_state(self) -> bool:
        return hasattr(self.loader, "save_state_rank")

    def state(self, batches: int) -> Any:
        # A state from the middle of a round of workers would shift their turns in every later epoch too.
        if getattr(self.loader, "_next_worker_id", 0):
            return None
        # A worker answers with its own latest checkpoint and a count to skip, so until it has made another, a newer
        # state would save no reading.
        if (now := time.monotonic()) < self._worth_asking_at:
            return None
        self._worth_asking_at = now + getattr(self.loader.dataset, "checkpoint_every_sec", 0) / _STATES_PER_CHECKPOINT
        self._counts = list(getattr(self.loader, "_worker_sample_counters", ()))
        return self.loader.save_state_rank()

    def can_rely_on_state(self) -> bool:
        # A worker that had nothing left would be restored into its next epoch.
        counts = getattr(self.loader, "_worker_sample_counters", ())
        return all(now > then for now, then in zip(counts, self._counts, strict=True))

    def state_between_epochs(self) -> Any:
        self._epochs += 1
        return self.loader.save_state_rank() if self.has_state() else self._epochs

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
