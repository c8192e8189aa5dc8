"""The replaced methods of `Accelerator`."""

import functools
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object

from .. import batches
from ..checkpoint import files
from ..errors import CheckpointError
from ..loaders.base import Loader
from ..loaders.prepare import is_foreign_loader
from ..loaders.saving import read_positions
from ..messages import warn_once
from ..ranks.channel import process_count
from ..ranks.metrics import RealRows, gather_real

Method = Callable[..., Any]
_SERIAL = "_accelerate_dl_patch_saves"


def patched_prepare_one(stock: Method) -> Method:
    @functools.wraps(stock)
    def _prepare_one(self: Any, obj: Any, first_pass: bool = False, device_placement: Any = None) -> Any:
        if first_pass and is_foreign_loader(obj):
            return self.prepare_data_loader(obj, device_placement=device_placement)
        return stock(self, obj, first_pass, device_placement)

    return _prepare_one


def patched_gather_for_metrics(stock: Method) -> Method:
    @functools.wraps(stock)
    def gather_for_metrics(self: Any, *args: Any, **kwargs: Any) -> Any:
        loader = self.gradient_state.active_dataloader
        ours = isinstance(loader, Loader) and loader._source.knows_padding and loader._progress.latest is not None
        if (loader is not None and not ours) or self.num_processes != process_count():
            return stock(self, *args, **kwargs)
        real_rows = loader._real_rows() if ours else RealRows()
        data, as_objects = _arguments(*args, **kwargs)
        if as_objects or not all(isinstance(leaf, torch.Tensor) for _, leaf in batches.leaves(data)):
            if real_rows != RealRows() and isinstance(data, (list, tuple, np.ndarray, torch.Tensor)):
                data = data[: real_rows(len(data))]
            return gather_object(data)
        if self.num_processes == 1:
            return batches.map_leaves(lambda tensor: tensor[: real_rows(len(tensor))] if tensor.ndim else tensor, data)
        return gather_real(data, real_rows, self.gather)

    return gather_for_metrics


def _arguments(input_data: Any = None, use_gather_object: bool = False, tensor: Any = None) -> tuple[Any, bool]:
    return (input_data if tensor is None else tensor), use_gather_object  # The first was once called `tensor`.


def _our_loaders(accelerator: Any) -> list[Loader]:
    if not all(isinstance(loader, Loader) for loader in accelerator._dataloaders):
        warn_once(
            "A loader was prepared before accelerate_dl_patch.apply(), or is wrapped for XLA, so its position is "
            "not in the checkpoint. Call apply() first; on XLA, save the state of accelerate_dl_patch.shard()."
        )
    return [loader for loader in accelerator._dataloaders if isinstance(loader, Loader)]


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _hiding_our_loaders(accelerator: Any) -> Any:
    """Stock would write the states of all ranks to one file."""
    blank = SimpleNamespace(dataset=None)
    return _replaced(
        accelerator, "_dataloaders", [blank if isinstance(x, Loader) else x for x in accelerator._dataloaders]
    )


def _numbered(accelerator: Any) -> list[Path]:
    return files.numbered(Path(accelerator.project_dir, "checkpoints"), "checkpoint_")


def patched_save_state(stock: Method) -> Method:
    @functools.wraps(stock)
    def save_state(self: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        loaders, project, rank = _our_loaders(self), self.project_configuration, self.process_index
        if not loaders:
            return stock(self, output_dir, *args, **kwargs)
        setattr(self, _SERIAL, getattr(self, _SERIAL, 0) + 1)
        run = {"serial": getattr(self, _SERIAL), "accumulation_step": self.step}
        contents = files.serialise([loader.state_dict() for loader in loaders], self.num_processes, run)
        automatic = project.automatic_checkpoint_naming
        folder = (
            Path(self.project_dir, "checkpoints", f"checkpoint_{self.save_iteration}")
            if automatic
            else Path(output_dir)
        )
        if automatic:
            taken = folder.exists() and not files.is_torn(folder)
            self.wait_for_everyone()
            if taken:
                raise ValueError(f"{folder} exists already. Set project_configuration.iteration to an unused number.")
            if self.is_main_process:
                shutil.rmtree(folder, ignore_errors=True)  # what a killed save left
            self.wait_for_everyone()
        files.begin_save(folder, rank)
        # With automatic names, stock deletes old checkpoints before the new one is written.
        with _hiding_our_loaders(self), _replaced(project, "automatic_checkpoint_naming", False):
            result = stock(self, str(folder), *args, **kwargs)
        files.finish_save(folder, rank, self.num_processes, contents)
        if automatic and project.total_limit is not None:
            self.wait_for_everyone()
            older = [path for path in _numbered(self) if path != folder] if self.is_main_process else []
            for path in older[: max(len(older) + 1 - project.total_limit, 0)]:
                files.begin_save(path, rank)  # Half of it must not load.
                shutil.rmtree(path)
        return result

    return save_state


def _numpy_arrays_allowed() -> Any:
    """Accelerate before 1.1 cannot read its own random states on a torch that defaults to `weights_only`."""
    needed = [np.ndarray, np.dtype, type(np.dtype(np.uint32)), np.empty(0).__reduce__()[0]]
    allowed = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([each for each in needed if each not in allowed])  # type: ignore[misc]


def _check_random_state(folder: Path, rank: int) -> None:
    """Stock passes over a file that it cannot read."""
    path = folder / f"random_states_{rank}.pkl"
    if not path.exists():
        if any(saved == rank for _, saved in files.present(folder)):
            warn_once(f"{path} is missing, so random draws will differ from the saved run's.", any_rank=True)
        return
    try:
        with _numpy_arrays_allowed():
            torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise CheckpointError(f"{path} is damaged. Use an earlier checkpoint, or delete the file.") from error


def patched_load_state(stock: Method) -> Method:
    @functools.wraps(stock)
    def load_state(self: Any, input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        if input_dir is None and self.project_configuration.automatic_checkpoint_naming:
            input_dir = files.newest_whole(_numbered(self))
        if input_dir is None or not (folder := Path(os.path.expanduser(input_dir))).is_dir():
            return stock(self, input_dir, *args, **kwargs)
        loaders, rank = _our_loaders(self), self.process_index
        if not loaders:
            if files.present(folder):
                warn_once("The checkpoint holds data positions, but no loader is prepared yet to take them.")
            return stock(self, str(folder), *args, **kwargs)
        positions, run = read_positions(
            folder, loaders, rank, self.num_processes, lambda: _check_random_state(folder, rank)
        )
        with _hiding_our_loaders(self), _numpy_arrays_allowed():
            result = stock(self, str(folder), *args, **kwargs)
        for loader, position in zip(loaders, positions, strict=True):
            if position is not None:
                loader._adopt(position, continues=loader.use_stateful_dataloader)
        if run is not None:
            setattr(self, _SERIAL, run["serial"])
            self.step = run.get("accumulation_step", self.step)  # A rank that is new has no file of stock's for it.
        return result

    return load_state
