"""The one table of replaced names."""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from .. import trainer
from ..loaders.dispatcher import DataLoaderDispatcher
from ..loaders.prepare import patched_prepare
from ..loaders.shard import DataLoaderShard
from ..loaders.skip import patched_skip
from . import accelerator


class Row(NamedTuple):
    module: str
    name: str  # a global, or `Class.method`
    replace: Callable[[Any], Any]  # from the original to its replacement
    parameters: tuple[str, ...]  # that the original must have

    def owner(self) -> tuple[Any, str]:
        *classes, attribute = self.name.split(".")
        module = import_module(self.module)
        return (getattr(module, classes[0]) if classes else module), attribute

    def misfit(self) -> str | None:
        """Why the original cannot be replaced."""
        try:
            original = getattr(*self.owner())
            found = set(inspect.signature(original.__init__ if inspect.isclass(original) else original).parameters)
        except (AttributeError, TypeError, ValueError):
            return f"{self.module}.{self.name} is missing"
        if missing := [name for name in self.parameters if name not in found]:
            return f"{self.module}.{self.name} has no parameter {missing[0]!r}"
        if inspect.isclass(original):
            known = inspect.signature(self.replace(original).__init__).parameters
            if extra := sorted(found - set(known)):
                return f"{self.module}.{self.name} has the unknown parameter {extra[0]!r}"
        return None


_PREPARE = ("dataloader", "device", "num_processes", "process_index", "split_batches", "put_on_device")
_LOADERS, _ACCELERATOR = "accelerate.data_loader", "accelerate.accelerator"

ACCELERATE = (
    Row(_LOADERS, "DataLoaderShard", lambda _: DataLoaderShard, ("dataset", "device", "rng_types")),
    Row(_LOADERS, "DataLoaderDispatcher", lambda _: DataLoaderDispatcher, ("dataset", "split_batches")),
    Row(_LOADERS, "prepare_data_loader", patched_prepare, (*_PREPARE, "dispatch_batches", "even_batches")),
    Row(_LOADERS, "skip_first_batches", patched_skip, ("dataloader", "num_batches")),
    Row(_ACCELERATOR, "Accelerator._prepare_one", accelerator.patched_prepare_one, ("first_pass", "device_placement")),
    Row(_ACCELERATOR, "Accelerator.save_state", accelerator.patched_save_state, ("output_dir",)),
    Row(_ACCELERATOR, "Accelerator.load_state", accelerator.patched_load_state, ("input_dir",)),
    Row(_ACCELERATOR, "Accelerator.gather_for_metrics", accelerator.patched_gather_for_metrics, ()),
)
TRANSFORMERS = (Row("transformers.trainer", "Trainer.train", trainer.patched_train, ("resume_from_checkpoint",)),)
