"""Telling what a sampler or a stream owns from what it shares with the script.

A sampler may point to the script's `args`, to a counter of its progress, or to a tensor that the training loop
updates. The script looks after those itself, and would count twice if a load changed them too. Python knows how many
names refer to an object, so this is observed at `prepare` rather than guessed from types.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from .walk import Owners

_STAGE_METHODS = ("__iter__", "__next__", "__getitem__", "__call__")
_SETTINGS = frozenset({"PreTrainedTokenizerBase", "ProcessorMixin"})  # They change only by filling caches.


def _references(holder: Mapping[Any, Any], key: Any) -> int:
    return sys.getrefcount(holder[key])


_WITH_ONE_HOLDER = _references({"probe": object()}, "probe")


def is_shared_attribute(owner: Any, name: str) -> bool:
    return _references(vars(owner), name) > _WITH_ONE_HOLDER


def shared_paths(owners: Owners) -> set[str]:
    """The objects that are the script's, and all below them."""
    shared: set[str] = set()
    for path in owners:
        is_below_shared = any(path.startswith((f"{above}.", f"{above}[")) for above in shared)
        has_other_holders = _references(owners, path) > _WITH_ONE_HOLDER + 1  # `owners` is one.
        if is_below_shared or _is_setting(owners[path]) or (has_other_holders and not _is_stage(owners[path])):
            shared.add(path)
    return shared


def _is_stage(value: Any) -> bool:
    """Whether it works as a sampler, dataset or transform. The script has names for those, but the loader runs them."""
    works = any(name in vars(kind) for kind in type(value).__mro__ for name in _STAGE_METHODS)
    return works and not isinstance(value, (Mapping, torch.nn.Module))


def _is_setting(value: Any) -> bool:
    kind = type(value)
    return kind.__module__.startswith("datasets.") or any(base.__name__ in _SETTINGS for base in kind.__mro__)
