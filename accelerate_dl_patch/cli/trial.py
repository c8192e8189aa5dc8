"""What each rank does for `verify`: a short run that saves, and its resumes."""

import inspect
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch.utils.data import DataLoader, IterableDataset

from .. import batches
from ..errors import PatchWarning
from ..loaders.base import Loader
from ..loaders.prepare import is_foreign_loader
from ..patching.registry import apply, revert
from ..state.declared import declares_state

Cut = tuple[int, int, int]  # steps done in all, the epoch to go on with, and steps done in it
DRAW, END = "the model's random draws", "end_of_dataloader"


@dataclass
class Run:
    steps: list[dict[str, int]] = field(default_factory=list)  # a checksum for each field
    cuts: list[Cut] = field(default_factory=list)
    seconds: float = 0.0  # from `load_state` to the first batch
    replayed: bool = False
    warnings: list[str] = field(default_factory=list)


def resolve(target: str | Callable[[], Any]) -> Callable[[], Any]:
    if callable(target):
        function = target
    else:
        module, _, name = str(target).partition(":")
        if not module or not name:
            raise ValueError(f"The target has the form MODULE:FUNCTION, such as data:make_loader, not {target!r}.")
        try:
            function = getattr(import_module(module), name)
        except Exception as error:
            raise ValueError(f"Cannot import {target}: {type(error).__name__}: {error}") from error
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise ValueError(f"{target} must be a function that takes no argument and returns a DataLoader.") from error
    return function


def _checksums(node: Any, path: str = "batch", depth: int = 3) -> Iterator[tuple[str, int]]:
    for name, leaf in batches.leaves(node, path):
        if isinstance(leaf, torch.Tensor):
            yield name, batches.checksum(leaf.to_dense().as_subclass(torch.Tensor))
        elif hasattr(leaf, "tobytes"):
            yield (
                name,
                batches.checksum(leaf.tolist().__repr__() if getattr(leaf, "dtype", 0) == "O" else leaf.tobytes()),
            )
        elif depth and getattr(leaf, "__dict__", None):
            yield from _checksums(vars(leaf), name, depth - 1)
        else:
            yield name, batches.checksum(leaf)


@dataclass
class Trial:
    target: str | Callable[[], Any]
    steps: int
    stock: bool
    folder: Path

    def _accelerator(self) -> Any:
        for state in (AcceleratorState, GradientState, PartialState):
            state._reset_state()
        revert() if self.stock else apply(stateful=True)
        settings = getattr(accelerate.utils, "DataLoaderConfiguration", None)
        if self.stock and hasattr(settings, "use_stateful_dataloader"):
            return accelerate.Accelerator(cpu=True, dataloader_config=settings(use_stateful_dataloader=True))  # type: ignore[misc]
        return accelerate.Accelerator(cpu=True)

    def record(self) -> Run | str:
        """Returns text if the target is no loader."""
        return self._run(None, saves=True)

    def resume(self, cuts: list[Cut]) -> list[Run | str]:
        """A run from each cut, and last one from the start."""
        return [self._run(cut, saves=False) for cut in [*cuts, None]]

    def _run(self, cut: Cut | None, saves: bool) -> Run | str:
        accelerator, run = self._accelerator(), Run()
        accelerate.utils.set_seed(0)
        loader = resolve(self.target)()
        if not (isinstance(loader, DataLoader) or is_foreign_loader(loader)):
            return f"{self.target} returned a {type(loader).__name__}, not a DataLoader."
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", PatchWarning)
            self._train(accelerator, accelerator.prepare(loader), run, cut, saves)
        run.warnings = [str(each.message) for each in caught if each.category is PatchWarning]
        return run

    def _train(self, accelerator: Any, loader: Any, run: Run, cut: Cut | None, saves: bool) -> None:
        began = time.perf_counter()
        done, first_epoch, skipped = cut or (0, 0, 0)
        if cut is not None:
            accelerator.load_state(str(self.folder / str(done)))
        for epoch in count(first_epoch):
            if hasattr(loader, "set_epoch"):
                loader.set_epoch(epoch)
            by_skip = skipped and not getattr(loader, "use_stateful_dataloader", False)
            step = skipped
            for batch in accelerator.skip_first_batches(loader, skipped) if by_skip else loader:
                if not run.steps:
                    run.seconds, run.replayed = time.perf_counter() - began, _replayed(loader, skipped)
                done, step, last = done + 1, step + 1, accelerator.gradient_state.end_of_dataloader
                run.steps.append({**dict(_checksums(batch)), END: last, DRAW: int(torch.randint(2**31, ()))})
                if done == self.steps:
                    return
                if saves and (done in (min(3, self.steps // 2), self.steps // 2) or (last and epoch == 0)):
                    accelerator.save_state(str(self.folder / str(done)))
                    run.cuts.append((done, epoch + 1, 0) if last else (done, epoch, step))
            if step == 0:
                return
            skipped = 0


def _replayed(loader: Any, skipped: int) -> bool:
    if not isinstance(loader, Loader):
        dataset = getattr(loader, "dataset", None)
        return skipped > 0 and isinstance(dataset, IterableDataset) and not declares_state(dataset)
    cursor = loader._progress.open[-1].feed.lookahead.cursor
    return cursor is not None and cursor.replays
