"""The names that `apply()` replaces in Accelerate, transformers and torch. Integrations bring their own."""

from functools import partial
from typing import Any

from .. import integrations
from ..integrations import ulysses
from ..loaders import observer
from ..loaders.dispatcher import DataLoaderDispatcher
from ..loaders.joining import patched_join_uneven_inputs
from ..loaders.shard import DataLoaderShard
from ..loaders.skip import patched_skip
from ..patches import Patch, PatchGroup
from ..preparing.prepare import patched_prepare
from ..ranks.progress import counted_as
from ..saving import accelerator_state
from ..trainer.hooks import patched_train
from . import accelerator, collectives
from .announcement import announcing


def _prepare_method(stock: Any) -> Any:
    return announcing(accelerator_state.patched_prepare_data_loader(stock))


_PREPARE = ("dataloader", "device", "num_processes", "process_index", "split_batches", "put_on_device")
_LOADERS = "accelerate.data_loader"
_ACCELERATOR = "accelerate.accelerator"
_OPERATIONS = "accelerate.utils.operations"

ACCELERATE = (
    Patch(_LOADERS, "DataLoaderShard", lambda _: DataLoaderShard, ("dataset", "device", "rng_types")),
    Patch(_LOADERS, "DataLoaderDispatcher", lambda _: DataLoaderDispatcher, ("dataset", "split_batches")),
    Patch(_LOADERS, "prepare_data_loader", patched_prepare, (*_PREPARE, "dispatch_batches", "even_batches")),
    Patch(_LOADERS, "skip_first_batches", patched_skip, ("dataloader", "num_batches")),
    Patch(
        _ACCELERATOR, "Accelerator._prepare_one", accelerator.patched_prepare_one, ("first_pass", "device_placement")
    ),
    Patch(_ACCELERATOR, "Accelerator.save_state", accelerator_state.patched_save_state, ("output_dir",)),
    Patch(_ACCELERATOR, "Accelerator.load_state", accelerator_state.patched_load_state, ("input_dir",)),
    Patch(_ACCELERATOR, "Accelerator.gather_for_metrics", accelerator.patched_gather_for_metrics),
    Patch(_ACCELERATOR, "Accelerator.prepare_data_loader", _prepare_method),
    Patch(_ACCELERATOR, "Accelerator.backward", observer.noting_backward),
    Patch("accelerate.optimizer", "AcceleratedOptimizer.step", observer.noting_step),
    Patch(_ACCELERATOR, "Accelerator.join_uneven_inputs", patched_join_uneven_inputs, ("even_batches",)),
    Patch(_ACCELERATOR, "Accelerator.prepare_model", collectives.after_wrapping, ("model",)),
    Patch("accelerate.state", "PartialState.__init__", collectives.opening_the_board),
    Patch("accelerate.state", "PartialState.wait_for_everyone", collectives.counting),
    *(Patch(_OPERATIONS, name, collectives.counting) for name in ("gather", "gather_object", "reduce")),
)
TRAINER = Patch(
    "transformers.trainer", "Trainer.train", partial(patched_train, cutter=ulysses), ("resume_from_checkpoint",)
)

_C10D = "torch.distributed.distributed_c10d"
_POINT_TO_POINT = ("send", "recv", "recv_anysource", "_start_coalescing")

_PROCESS_GROUPS = PatchGroup(
    _C10D,
    (
        Patch("torch.distributed", "destroy_process_group", collectives.closing_the_board, ("group",)),
        Patch(_C10D, "ProcessGroup.monitored_barrier", partial(counted_as, 1)),
        *(Patch(_C10D, f"ProcessGroup.{name}", partial(counted_as, 0)) for name in _POINT_TO_POINT),
    ),
    "ranks that send each other messages of their own may not find each other in a loop over unequal shards",
)

OPTIONAL = (_PROCESS_GROUPS, *integrations.PATCHES)
