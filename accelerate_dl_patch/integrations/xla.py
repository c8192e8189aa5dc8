"""XLA, which is how TPUs and Trainium run.

There, `MpDeviceLoader` iterates over the loader in a thread, up to 29 batches ahead of the script. Everything that the
patch sees of a loop would then be early: the position, the end of the epoch, and the random draws of the reading, which
would race with the model's. So the patch's loaders are read in the script's own thread, and XLA's code does only the
rest: it sends each batch to the device and marks the steps. The loader's workers still read ahead.

This file decides when that applies. `xla_loader.py` does it, and is imported only once `torch_xla` has been.
"""

import functools
from typing import Any

from accelerate.state import PartialState

from ..loaders.base import Loader
from ..messages import warn_once
from ..patches import Function, Patch, PatchGroup


def placing(prepare: Function) -> Function:
    """For `prepare_data_loader`, whose result on XLA is a wrapper that hides the loader from checkpoints."""

    @functools.wraps(prepare)
    def prepare_data_loader(*args: Any, **kwargs: Any) -> Any:
        prepared = prepare(*args, **kwargs)
        state = PartialState()
        if state.distributed_type != "XLA":
            return prepared
        from . import xla_loader

        return xla_loader.placed(prepared, state.device)

    return prepare_data_loader


def patched_iter(stock: Function) -> Function:
    """For an `MpDeviceLoader` that the script or its framework has put around one of the patch's loaders."""

    @functools.wraps(stock)
    def __iter__(self: Any) -> Any:
        from . import xla_loader

        return xla_loader.iterate(self) if isinstance(xla_loader.inside(self), Loader) else stock(self)

    return __iter__


def patched_parallel_loader(stock: Function) -> Function:
    """A `ParallelLoader` starts its thread as it is made, and may serve several devices, so it is left as it is."""

    @functools.wraps(stock)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if any(isinstance(argument, Loader) for argument in (*args, *kwargs.values())):
            warn_once(
                "ParallelLoader reads ahead in a thread, so this loader's position is ahead of the training, and a "
                "resume loses batches. Iterate over the prepared loader itself, or wrap it in MpDeviceLoader."
            )
        stock(self, *args, **kwargs)

    return __init__


def skip(wrapper: Any, steps: int) -> Any:
    """`skip_first_batches` for such an `MpDeviceLoader`. None if `wrapper` is something else."""
    if not any(kind.__name__ == "MpDeviceLoader" for kind in type(wrapper).__mro__):
        return None
    from . import xla_loader

    return xla_loader.skipped(wrapper, steps) if isinstance(xla_loader.inside(wrapper), Loader) else None


_XLA = "torch_xla.distributed.parallel_loader"

PATCHES = PatchGroup(
    _XLA,
    (
        Patch(_XLA, "MpDeviceLoader.__iter__", patched_iter),
        Patch(_XLA, "ParallelLoader.__init__", patched_parallel_loader),
    ),
    "a loader that you wrap for XLA yourself saves a position that is ahead of the training",
)

PLACING = PatchGroup(
    "accelerate",
    (Patch("accelerate.data_loader", "prepare_data_loader", placing),),
    "a loader on XLA is in no checkpoint",
)
