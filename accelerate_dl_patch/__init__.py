"""Exact, constant-time resume for the data loaders of Hugging Face Accelerate and Trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import CheckpointError, PatchError, PatchWarning, RankError

if TYPE_CHECKING:
    from .cli.verify.loader import verify
    from .loaders.shard import StatefulDataLoaderShard
    from .patching.registry import apply, revert, status
    from .preparing.sharding import already_sharded, shard
    from .ranks.preemption import preempted
    from .sampler import FeistelSampler
    from .saving.latest import latest_checkpoint
    from .sources.adapted.adapter import LoaderAdapter, register_adapter

__all__ = [
    "CheckpointError",
    "FeistelSampler",
    "LoaderAdapter",
    "PatchError",
    "PatchWarning",
    "RankError",
    "StatefulDataLoaderShard",
    "already_sharded",
    "apply",
    "latest_checkpoint",
    "preempted",
    "register_adapter",
    "revert",
    "shard",
    "status",
    "verify",
]

# These import torch, which `run` does not need for a command. Most import Accelerate too, and `apply()` is the one to
# say so if that does not fit.
_LAZY = {
    "FeistelSampler": ".sampler",
    "LoaderAdapter": ".sources.adapted.adapter",
    "StatefulDataLoaderShard": ".loaders.shard",
    "already_sharded": ".preparing.sharding",
    "apply": ".patching.registry",
    "latest_checkpoint": ".saving.latest",
    "preempted": ".ranks.preemption",
    "register_adapter": ".sources.adapted.adapter",
    "revert": ".patching.registry",
    "shard": ".preparing.sharding",
    "status": ".patching.registry",
    "verify": ".cli.verify.loader",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("StatefulDataLoaderShard", "shard"):  # They read data, also without `apply()`.
        import_module(".integrations", __name__)
    return getattr(import_module(_LAZY[name], __name__), name)
