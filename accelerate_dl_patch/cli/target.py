"""The user's function that makes a loader, and a fresh start with it.

Starting a process costs seconds, so each rank of `verify` makes several runs. Every one of them gets a new
`Accelerator`, the same seeds and a new loader, which is as near to a new process as it can come.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import accelerate
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch.utils.data import DataLoader, IterableDataset

from ..errors import PatchWarning
from ..loaders.base import Loader
from ..patching.registry import apply, revert
from ..preparing.prepare import is_foreign_loader
from ..state.declared import declares_state

Target = str | Callable[[], Any]


class NoLoaderError(Exception):
    """The target has returned something else."""


def resolve(target: Target) -> Callable[[], Any]:
    function = target if callable(target) else _import(target)
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise ValueError(f"{target} must be a function that takes no argument and returns a DataLoader.") from error
    return function


def _import(target: str) -> Any:
    module, _, name = str(target).partition(":")
    if not module or not name:
        raise ValueError(f"The target has the form MODULE:FUNCTION, such as data:make_loader, not {target!r}.")
    try:
        return getattr(import_module(module), name)
    except Exception as error:
        raise ValueError(f"Cannot import {target}: {type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class Prepared:
    """The prepared loader of one run, and what a training loop does with it."""

    accelerator: Any
    loader: Any

    def epoch(self, number: int, skipped: int = 0) -> Any:
        """What to iterate for the rest of an epoch."""
        if hasattr(self.loader, "set_epoch"):
            self.loader.set_epoch(number)
        if skipped and not getattr(self.loader, "use_stateful_dataloader", False):
            return self.accelerator.skip_first_batches(self.loader, skipped)
        return self.loader

    @property
    def is_at_last_batch(self) -> bool:
        return self.accelerator.gradient_state.end_of_dataloader

    def has_replayed(self, skipped: int) -> bool:
        """Whether the loop that is running got to its first batch by reading the epoch again."""
        if isinstance(self.loader, Loader):
            reader = self.loader.patch_core.progress.open[-1].reader
            return reader is not None and reader.facts.replays
        dataset = getattr(self.loader, "dataset", None)
        return skipped > 0 and isinstance(dataset, IterableDataset) and not declares_state(dataset)


@contextmanager
def fresh_start(target: Target, stock: bool, heard: list[str]) -> Iterator[Prepared]:
    """The patch's warnings are added to `heard`."""
    accelerator = _new_accelerator(stock)
    accelerate.utils.set_seed(0)
    loader = resolve(target)()
    if not (isinstance(loader, DataLoader) or is_foreign_loader(loader)):
        raise NoLoaderError(f"{target} returned a {type(loader).__name__}, not a DataLoader.")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PatchWarning)
        yield Prepared(accelerator, accelerator.prepare(loader))
    messages = [str(each.message) for each in caught if each.category is PatchWarning]
    # Advice to run `verify` is of no use in its own report.
    heard += [message for message in messages if "verify`" not in message]


def _new_accelerator(stock: bool) -> Any:
    for state in (AcceleratorState, GradientState, PartialState):
        state._reset_state()
    if not stock:
        apply(stateful=True)
        return accelerate.Accelerator(cpu=True)
    revert()
    # Stock gets its best chance: its own stateful loader, in the versions that have one.
    configuration: Any = getattr(accelerate.utils, "DataLoaderConfiguration", None)
    if hasattr(configuration, "use_stateful_dataloader"):
        return accelerate.Accelerator(cpu=True, dataloader_config=configuration(use_stateful_dataloader=True))
    return accelerate.Accelerator(cpu=True)
