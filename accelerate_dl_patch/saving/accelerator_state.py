"""`Accelerator.save_state` and `load_state`, with the loaders' positions around what stock saves.

Stock still saves and loads everything else, with our loaders hidden from it. A save needs no other rank, because many
scripts call it on the main process alone.
"""

import functools
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from accelerate import Accelerator

from ..checkpoint import files, stored
from ..checkpoint.files import RECORD_NAME
from ..checkpoint.samples import without_samples
from ..checkpoint.stock import check_random_states, numpy_arrays_allowed
from ..errors import CheckpointError
from ..loaders.base import Loader
from ..loaders.core import LoaderCore
from ..loaders.observer import activity
from ..messages import script_line, warn_inexact, warn_once
from ..patches import Function
from ..process import is_distributed
from ..ranks import loads
from ..ranks.group import Group
from ..ranks.rendezvous import Call
from ..settings import settings
from ..state import rng
from ..state.rng import RngState
from .alive import loaders_to_save
from .latest import group_to_look, newest_complete, numbered
from .loading import Loading, LoadTarget
from .survey import is_one_machine, listing, own_disk_suffices, survey

_PREFIX = "checkpoint_"


@dataclass(frozen=True)
class _AcceleratorRun:
    """What is saved beside the positions."""

    serial: int
    accumulation_step: int | None = None
    rng: RngState | None = None  # Stock's file with it stays on its node, and the rank may not.
    is_before_stocks_files: bool = False  # whether those two are from before a batch that was given back


@dataclass
class _Notes:
    """What the patch remembers of one `Accelerator`."""

    saves: int = 0
    loading: Loading | None = None  # while some of its positions wait for their loaders


def _notes(accelerator: Accelerator) -> _Notes:
    return vars(accelerator).setdefault("_accelerate_dl_patch", _Notes())


def _our_loaders(accelerator: Accelerator) -> list[Loader]:
    if not all(isinstance(loader, Loader) for loader in accelerator._dataloaders):
        warn_once(
            "A loader was prepared before accelerate_dl_patch.apply(), so its position is not in the checkpoint. "
            "Call apply() first."
        )
    return [loader for loader in accelerator._dataloaders if isinstance(loader, Loader)]


def _target(loader: Loader) -> LoadTarget:
    return LoadTarget(loader.patch_core, is_stateful=loader.use_stateful_dataloader)


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


class _Registered:
    """Stands in for a loader that the script has also registered for checkpointing. Its file holds no samples."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def state_dict(self) -> dict[str, Any]:
        return stored.to_dict(without_samples(self._loader.patch_core.position(saves_model=True)))

    def load_state_dict(self, state: Any) -> None:
        """The position files have the same, and more."""


@contextmanager
def _hiding_our_loaders(accelerator: Accelerator, has_positions: bool = True) -> Iterator[None]:
    """Stock would write the states of all ranks to one file."""
    blank = SimpleNamespace(dataset=None)
    others = [blank if isinstance(loader, Loader) else loader for loader in accelerator._dataloaders]
    covered = {id(loader) for loader in accelerator._dataloaders if isinstance(loader, Loader) and has_positions}
    registered = [_Registered(each) if id(each) in covered else each for each in accelerator._custom_objects]
    with _replaced(accelerator, "_dataloaders", others), _replaced(accelerator, "_custom_objects", registered):
        yield


def _automatic_parent(accelerator: Accelerator) -> Path:
    return Path(accelerator.project_dir, "checkpoints")


# Saving


def patched_save_state(stock: Function) -> Function:
    @functools.wraps(stock)
    def save_state(self: Accelerator, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        has_loaders = bool(_our_loaders(self))
        project = self.project_configuration
        # With automatic names stock has all ranks take part. Otherwise this one may be the only one that saves.
        is_automatic = project.automatic_checkpoint_naming
        if not has_loaders or (output_dir is None and not is_automatic):
            return stock(self, output_dir, *args, **kwargs)
        notes = _notes(self)
        notes.saves += 1
        notes.loading = None
        folder = _automatic_parent(self) / f"{_PREFIX}{self.save_iteration}" if is_automatic else Path(output_dir)
        cores = {place: loader.patch_core for place, loader in loaders_to_save(self._dataloaders).items()}
        positions = {place: core.position(saves_model=True) for place, core in cores.items()}
        steps = [core.step_among_ranks(place, positions[place]) for place, core in cores.items()]
        run = _run_to_save(self, cores.values())
        save = files.Save(folder, self.process_index, self.num_processes, positions, run, steps)
        if is_automatic:
            _clear_the_way(self, folder)
        save.begin()
        # With automatic names, stock would delete old checkpoints before the new one is written.
        with _hiding_our_loaders(self), _replaced(project, "automatic_checkpoint_naming", False):
            result = stock(self, str(folder), *args, **kwargs)
        if is_automatic:
            self.wait_for_everyone()
        save.finish(all_finished=is_automatic)
        loads.note_save()
        if is_automatic and project.total_limit is not None:
            self.wait_for_everyone()
            _delete_oldest(self, folder)
        return result

    return save_state


def _run_to_save(accelerator: Accelerator, cores: Iterable[LoaderCore]) -> _AcceleratorRun:
    serial = _notes(accelerator).saves
    moment = min(filter(None, (core.moment_to_save() for core in cores)), key=attrgetter("number"), default=None)
    if moment is None:
        return _AcceleratorRun(serial, accelerator.step, rng.capture())
    step = accelerator.step if activity.accumulation_step is None else activity.accumulation_step
    return _AcceleratorRun(serial, step, moment.rng_state, is_before_stocks_files=True)


def _clear_the_way(accelerator: Accelerator, folder: Path) -> None:
    """Remove what a killed save has left. A complete checkpoint is never overwritten."""
    is_taken = survey(folder, Group.of_all("save the checkpoint")).contents.is_complete
    accelerator.wait_for_everyone()
    if is_taken:
        raise ValueError(f"{folder} exists already. Set project_configuration.iteration to an unused number.")
    if accelerator.is_local_main_process:
        shutil.rmtree(folder, ignore_errors=True)
    accelerator.wait_for_everyone()


def _delete_oldest(accelerator: Accelerator, newest: Path) -> None:
    project = accelerator.project_configuration
    on_each_node = getattr(project, "save_on_each_node", False)
    if not (accelerator.is_local_main_process if on_each_node else accelerator.is_main_process):
        return
    older = [newest.parent / name for name in numbered(newest.parent, _PREFIX) if name != newest.name]
    for folder in older[: max(len(older) + 1 - project.total_limit, 0)]:
        for name in filter(RECORD_NAME.fullmatch, listing(folder)):  # Half of it must not count as complete.
            with suppress(OSError):
                (folder / name).unlink()
        shutil.rmtree(folder, ignore_errors=True)  # On a shared disk, another node is at it too.


# Loading


def patched_load_state(stock: Function) -> Function:
    @functools.wraps(stock)
    def load_state(self: Accelerator, input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_automatic = self.project_configuration.automatic_checkpoint_naming
        if input_dir is None and not is_automatic:
            return stock(self, input_dir, *args, **kwargs)
        folder, group, newest = _locate(self, input_dir)
        if not group.combine(folder.is_dir(), any):
            if not group.everyone and not is_one_machine():  # Another node may have it.
                loads.note_load(folder.name, has_worked=False)
            return stock(self, str(folder), *args, **kwargs)  # for its own error

        targets = [_target(loader) for loader in _our_loaders(self)]
        random_state = folder / f"random_states_{self.process_index}.pkl"
        # Ranks that do not meet look at each other's files too, so that damage stops them all.
        ranks = [self.process_index] if group.everyone or not is_one_machine() else range(self.num_processes)
        check = functools.partial(check_random_states, folder, ranks, self.process_index)
        try:
            loading = Loading(folder, targets, self.process_index, self.num_processes, group, check)
        except CheckpointError:
            if not group.everyone:
                loads.note_load(folder.name, has_worked=False)
            raise
        if is_distributed():
            loads.note_load(folder.name, has_worked=True)
        with _hiding_our_loaders(self, loading.has_positions), numpy_arrays_allowed():
            result = stock(self, str(folder), *args, **kwargs)
        loading.carry_out(self._custom_objects)
        if loading.has_positions:
            _go_on_from(self, loading, random_state)
        elif targets and not any(loading.resumes):
            warn_inexact(
                f"{folder} was written without accelerate_dl_patch and holds no data position. As in stock, a shuffled "
                "epoch may get another order, and a stream is replayed. Checkpoints from now on are exact."
            )
        if newest is not None:
            project = self.project_configuration
            project.iteration = max(project.iteration, int(newest.name.removeprefix(_PREFIX)) + 1)
        return result

    return load_state


def _locate(accelerator: Accelerator, input_dir: Any) -> tuple[Path, Group, Path | None]:
    """The folder to load, who loads it, and the newest checkpoint after which automatic names have to go on."""
    parent = _automatic_parent(accelerator) if accelerator.project_configuration.automatic_checkpoint_naming else None
    # Whether one rank's part of the data has changed, so that none can go to its position, only that rank can tell.
    must_agree = is_distributed() and (settings.on_mismatch != "raise" or loads.may_others_be_saving())
    if input_dir is not None:
        folder = Path(os.path.expanduser(input_dir))
        call = Call(f"load at {os.path.basename(script_line())}", loads.LOAD_THE_CHECKPOINT)
        group = Group() if own_disk_suffices(folder) and not must_agree else Group.of_those_who_come(call)
        newest = None
        if parent is not None and folder.resolve().parent == parent.resolve():
            newest = newest_complete(parent, _PREFIX, group)
        return folder, group, newest
    assert parent is not None
    call = Call("load the newest", loads.LOAD_THE_CHECKPOINT)
    group = Group.of_those_who_come(call) if must_agree else group_to_look(call)
    newest = newest_complete(parent, _PREFIX, group)
    if newest is None:
        raise _NoCheckpointError(f"{parent} holds no complete checkpoint.")
    return newest, group, newest


class _NoCheckpointError(CheckpointError, FileNotFoundError, IndexError):
    """Scripts catch stock's errors for a missing or an empty folder, to start a new run."""


def _go_on_from(accelerator: Accelerator, loading: Loading, random_state: Path) -> None:
    run = stored.as_record(loading.run, _AcceleratorRun)
    notes = _notes(accelerator)
    notes.saves = run.serial
    notes.loading = loading if loading.is_waiting else None
    if run.accumulation_step is not None:
        accelerator.step = run.accumulation_step  # A rank that is new has no file of stock's for it.
    has_stocks_file = random_state.exists() and loading.has_own_files  # Or else an earlier save has left it.
    if has_stocks_file and not run.is_before_stocks_files:
        return
    if (rng_state := loading.rng_state(run.rng)) is not None:
        rng.restore(rng_state)
    elif loading.has_own_files:
        warn_once(f"{random_state} is missing, so random draws will differ from the saved run's.", any_rank=True)


def patched_prepare_data_loader(stock: Function) -> Function:
    @functools.wraps(stock)
    def prepare_data_loader(self: Accelerator, *args: Any, **kwargs: Any) -> Any:
        loading = _notes(self).loading
        if loading is None or not loading.is_waiting:
            return stock(self, *args, **kwargs)
        place = len(self._dataloaders)
        loaded_rng_state = rng.capture()
        loader = stock(self, *args, **kwargs)
        is_new = isinstance(loader, Loader) and len(self._dataloaders) > place
        if not is_new:
            return loader
        was_saved = loading.serve_late(_target(loader), self._custom_objects)
        if was_saved:
            rng.restore(loaded_rng_state)  # Stock has drawn a seed for the sampler, as it had before the save.
        return loader

    return prepare_data_loader
