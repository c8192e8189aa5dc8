"""Megatron-Energon."""

from typing import Any

from ...errors import CheckpointError
from .adapter import LoaderAdapter, derives_from


class EnergonAdapter(LoaderAdapter):
    snapshot_every = 48  # A state is a round trip to every worker.

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.continues = self.has_state()

    @classmethod
    def matches(cls, loader: Any) -> bool:
        return derives_from(loader, "megatron.energon.savable_loader")

    def is_sharded(self) -> bool:
        return self.loader.worker_config.world_size > 1

    def has_state(self) -> bool:
        return hasattr(self.loader, "save_state_rank")

    def state(self, batches: int) -> Any:
        return self.loader.save_state_rank()

    def state_between_epochs(self) -> Any:
        return self.loader.save_state_rank()

    def restore(self, state: Any) -> None:
        if getattr(self.loader, "_has_workers", False):
            raise CheckpointError("Energon cannot restore a loader whose workers have started. Build a new loader.")
        self.loader.restore_state_rank(state)
