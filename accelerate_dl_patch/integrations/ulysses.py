"""DeepSpeed's adapter for sequence parallelism (Ulysses), which turns each batch into several micro-batches.

The adapter is its own iterator. It calls `iter()` on the loader in its constructor and again whenever that runs out,
and it keeps the micro-batches that it has yet to hand out in a list. The loader counts batches and the script counts
micro-batches, so this file converts between the two. It knows the adapter by its attributes, without importing it.
"""

import functools
from collections.abc import Iterator
from itertools import islice
from typing import Any
from weakref import WeakSet

from ..loaders.base import Loader, starting_at
from ..loaders.core import LoaderCore
from ..messages import warn_inexact, warn_once
from ..patches import Function, Patch, PatchGroup

_adapters: "WeakSet[Any]" = WeakSet()  # that are in use
_resumed_by_trainer: "WeakSet[LoaderCore]" = WeakSet()  # and have yet to be asked to skip


def is_adapter(thing: Any) -> bool:
    attributes = getattr(thing, "__dict__", {})
    return isinstance(attributes.get("dl"), Loader) and {"iter", "micro_batches"} <= attributes.keys()


def note(thing: Any) -> None:
    """Remember `thing` if it is an adapter, to look into it at a save."""
    if is_adapter(thing):
        _adapters.add(thing)


def parts_left(loader: Any) -> int:
    """The micro-batches that the script has yet to get of the last batch that `loader` handed out."""
    return sum(len(adapter.micro_batches) for adapter in _adapters if adapter.dl is loader)


# In a script's own loop


def _warning(stock: Function) -> Function:
    """A loader that is not stateful needs no warning: the script's skip says which micro-batch is next."""

    @functools.wraps(stock)
    def save_state(*args: Any, **kwargs: Any) -> Any:
        if any(adapter.micro_batches and adapter.dl.use_stateful_dataloader for adapter in _adapters):
            warn_once(
                "This checkpoint lies in the middle of a batch that sequence parallelism has cut into micro-batches. A "
                "stateful loader goes on with the next batch, so the rest of this one is lost. Save after a multiple "
                "of sp_size steps, or resume with skip_first_batches."
            )
        return stock(*args, **kwargs)

    return save_state


PATCHES = PatchGroup(
    "accelerate",
    (Patch("accelerate.accelerator", "Accelerator.save_state", _warning),),
    "a save does not warn if it lies in the middle of a batch that sequence parallelism has cut",
)


def skip(adapter: Any, micro_batches: int) -> Any:
    """`skip_first_batches`. It moves the adapter itself, which is also the iterator of all later epochs.

    Returns None if `adapter` is something else.
    """
    if not is_adapter(adapter):
        return None
    loader = adapter.dl
    core = loader.patch_core
    if core in _resumed_by_trainer:  # It goes on at its position by itself.
        _resumed_by_trainer.discard(core)
        return adapter
    parts = getattr(adapter, "sp_world_size", None) or len(adapter) // len(loader)
    batches, rest = divmod(micro_batches, parts)
    loaded = core.resumer.loaded
    if rest and loaded is not None and loaded.position.step == batches + 1:
        # The position's last batch has to be read again, even if it ended its epoch, and that is no repetition.
        loader.iteration = loaded.position.epoch
        core.override_step(loaded.position.step)
    adapter.iter = iter(starting_at(loader, batches))
    adapter.micro_batches.clear()
    for _ in islice(adapter, rest):
        pass
    return adapter


# Under Trainer, for which this module is the `BatchCutter`


def parts_under(trainer: Any) -> int:
    """Into how many micro-batches each batch will be cut."""
    return trainer.get_sp_size() if hasattr(trainer, "get_sp_size") else 1


def on_trainer_resume(loader: Loader, lost_parts: int) -> None:
    _resumed_by_trainer.add(loader.patch_core)
    if lost_parts:
        warn_inexact(
            "This checkpoint lies in the middle of a batch that sequence parallelism has cut into micro-batches. The "
            f"run goes on with the next batch, and leaves out the last {lost_parts} of this one. To resume exactly, "
            "make save_steps times gradient_accumulation_steps a multiple of sp_size."
        )


def before_window(iterator: Iterator[Any]) -> None:
    """Let the adapter find the end of an epoch whose last batch is used up.

    Trainer takes as many micro-batches as an epoch has and never asks for one more. So the adapter would report that
    end at the start of the next epoch, which costs Trainer a step, and its epochs would drift away from the loader's.
    """
    adapter: Any = iterator
    if not is_adapter(adapter):
        return
    note(adapter)
    progress = adapter.dl.patch_core.progress
    current = progress.latest
    if current in progress.open and current.finished and not adapter.micro_batches:
        next(adapter, None)
