"""The one table of replaced names.

Each row also says what the patch relies on in the original. All rows of a group are checked before any is installed,
so a release that does not fit is never left half patched.
"""

import inspect
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from ..backends import dcp, deepspeed, ulysses, xla
from ..loaders.dispatcher import DataLoaderDispatcher
from ..loaders.joining import patched_join_uneven_inputs
from ..loaders.prepare import patched_prepare
from ..loaders.shard import DataLoaderShard
from ..loaders.skip import patched_skip
from ..ranks.progress import counted_as
from ..saving import accelerator_state
from ..sources.stream.datasets import tables
from ..trainer.hooks import patched_train
from . import accelerator, collectives
from .announcement import announcing


class Place(NamedTuple):
    """Where a name is defined."""

    owner: Any  # a module or a class
    attribute: str

    def get(self) -> Any:
        # `getattr` would give a C++ class's method in a form that cannot be put back.
        get = inspect.getattr_static if inspect.isclass(self.owner) else getattr
        return get(self.owner, self.attribute)

    def set(self, value: Any) -> None:
        setattr(self.owner, self.attribute, value)


class Row(NamedTuple):
    """One replaced name."""

    module: str
    name: str  # a global, or `Class.method`
    replace: Callable[[Any], Any]  # from the original to its replacement
    parameters: tuple[str, ...]  # that the original must have

    @property
    def is_method(self) -> bool:
        return "." in self.name

    def place(self) -> Place:
        module = import_module(self.module)
        if not self.is_method:
            return Place(module, self.name)
        class_name, method_name = self.name.split(".")
        return Place(getattr(module, class_name), method_name)

    def misfit(self) -> str | None:
        """Why the original cannot be replaced. A parameter that it has gained is no reason."""
        try:
            original = self.place().get()
            if inspect.isclass(original):
                original = original.__init__
            found = inspect.signature(original).parameters if self.parameters else ()  # A C++ method has none.
        except (ImportError, AttributeError, TypeError, ValueError):
            return f"{self.module}.{self.name} is missing"
        for parameter in self.parameters:
            if parameter not in found:
                return f"{self.module}.{self.name} has no parameter {parameter!r}"
        return None


def misfits(rows: tuple[Row, ...]) -> list[str]:
    """The reasons why these rows cannot be installed. Empty if they can."""
    reasons = [row.misfit() for row in rows]
    return [reason for reason in reasons if reason is not None]


def _prepare(stock: Any) -> Any:
    return xla.placing(patched_prepare(stock))


def _prepare_method(stock: Any) -> Any:
    return announcing(accelerator_state.patched_prepare_data_loader(stock))


def _skip(stock: Any) -> Any:
    return patched_skip(stock, wrappers=(xla.skip, ulysses.skip))


def _save_state(stock: Any) -> Any:
    return accelerator.warning_of_back_ends(accelerator_state.patched_save_state(stock))


_PREPARE = ("dataloader", "device", "num_processes", "process_index", "split_batches", "put_on_device")
_LOADERS = "accelerate.data_loader"
_ACCELERATOR = "accelerate.accelerator"
_OPERATIONS = "accelerate.utils.operations"

ACCELERATE = (
    Row(_LOADERS, "DataLoaderShard", lambda _: DataLoaderShard, ("dataset", "device", "rng_types")),
    Row(_LOADERS, "DataLoaderDispatcher", lambda _: DataLoaderDispatcher, ("dataset", "split_batches")),
    Row(_LOADERS, "prepare_data_loader", _prepare, (*_PREPARE, "dispatch_batches", "even_batches")),
    Row(_LOADERS, "skip_first_batches", _skip, ("dataloader", "num_batches")),
    Row(_ACCELERATOR, "Accelerator._prepare_one", accelerator.patched_prepare_one, ("first_pass", "device_placement")),
    Row(_ACCELERATOR, "Accelerator.save_state", _save_state, ("output_dir",)),
    Row(_ACCELERATOR, "Accelerator.load_state", accelerator_state.patched_load_state, ("input_dir",)),
    Row(_ACCELERATOR, "Accelerator.gather_for_metrics", accelerator.patched_gather_for_metrics, ()),
    Row(_ACCELERATOR, "Accelerator.prepare_data_loader", _prepare_method, ()),
    Row(_ACCELERATOR, "Accelerator.backward", accelerator.noting_backward, ()),
    Row("accelerate.optimizer", "AcceleratedOptimizer.step", accelerator.noting_step, ()),
    Row(_ACCELERATOR, "Accelerator.join_uneven_inputs", patched_join_uneven_inputs, ("even_batches",)),
    Row(_ACCELERATOR, "Accelerator.prepare_model", collectives.after_wrapping, ("model",)),
    Row("accelerate.state", "PartialState.__init__", collectives.opening_the_board, ()),
    Row("accelerate.state", "PartialState.wait_for_everyone", collectives.counting, ()),
    *(Row(_OPERATIONS, name, collectives.counting, ()) for name in ("gather", "gather_object", "reduce")),
)
TRANSFORMERS = (Row("transformers.trainer", "Trainer.train", patched_train, ("resume_from_checkpoint",)),)


class Backend(NamedTuple):
    """Rows that go in together once `module` has been imported. If they do not fit, only this back end is affected."""

    module: str
    rows: tuple[Row, ...]
    otherwise: str  # what the user is told then


_DCP = "torch.distributed.checkpoint"
_XLA = "torch_xla.distributed.parallel_loader"

_C10D = "torch.distributed.distributed_c10d"
_POINT_TO_POINT = ("send", "recv", "recv_anysource", "_start_coalescing")

BACKENDS = (
    Backend(
        _C10D,
        (
            Row("torch.distributed", "destroy_process_group", collectives.closing_the_board, ("group",)),
            Row(_C10D, "ProcessGroup.monitored_barrier", partial(counted_as, 1), ()),
            *(Row(_C10D, f"ProcessGroup.{name}", partial(counted_as, 0), ()) for name in _POINT_TO_POINT),
        ),
        "ranks that send each other messages of their own may not find each other in a loop over unequal shards",
    ),
    Backend(
        _ACCELERATOR,
        (Row(_ACCELERATOR, "Accelerator._prepare_deepspeed", deepspeed.patched_prepare_deepspeed, ()),),
        "under DeepSpeed, prepare a loader that is no DataLoader with accelerator.prepare_data_loader",
    ),
    Backend(
        "datasets",
        (
            Row("datasets", "Dataset.shard", tables.noting_shards, ("num_shards",)),
            Row("datasets", "Dataset.shuffle", tables.noting_shuffles, ("seed", "generator")),
            Row("datasets", "IterableDataset.shard", tables.noting_shards, ("num_shards",)),
        ),
        "declare a dataset that you have split with shard() by accelerate_dl_patch.already_sharded(loader)",
    ),
    Backend(
        _DCP,
        (
            Row(f"{_DCP}.state_dict_saver", "_stateful_to_state_dict", dcp.patched_collect, ()),
            Row(f"{_DCP}.state_dict_saver", "_save_state_dict", dcp.patched_write, ("state_dict",)),
            Row(f"{_DCP}.state_dict_loader", "_load_state_dict", dcp.patched_read, ("state_dict", "storage_reader")),
        ),
        f"{_DCP} cannot save a loader. Use accelerator.save_state",
    ),
    Backend(
        _XLA,
        (
            Row(_XLA, "MpDeviceLoader.__iter__", xla.patched_iter, ()),
            Row(_XLA, "ParallelLoader.__init__", xla.patched_parallel_loader, ()),
        ),
        "a loader that you wrap for XLA yourself saves a position that is ahead of the training",
    ),
)
