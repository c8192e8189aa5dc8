"""Which of an `Accelerator`'s loaders a checkpoint has to hold.

Accelerate keeps every loader that it has ever prepared. A script that prepares one for each evaluation has let go of
nearly all of them, and can never iterate over those again. They would make each checkpoint larger than the one before.
"""

import gc
import weakref
from typing import Any

from ..loaders.base import Loader

_FEW = 4  # loaders, for which finding out is not worth a collection of garbage


def loaders_to_save(prepared: list[Any]) -> dict[int, Loader]:
    """By their places among the patch's loaders. `prepared` is the accelerator's own list."""
    in_use = [place for place, loader in enumerate(prepared) if _is_in_use(loader)]
    # A resumed script must not be given the position of a loader that it had finished with.
    trained = [place for place in in_use if prepared[place].patch_core.progress.observer.trains]
    is_any_over = any(not prepared[place].patch_core.progress.open for place in trained)
    if len(in_use) > _FEW or (len(trained) > 1 and is_any_over):
        _mark_the_abandoned(prepared, in_use)
    ours = [loader for loader in prepared if isinstance(loader, Loader)]
    # A script may save just after the function that has trained on a loader has returned.
    last = max(ours, key=_recency, default=None)
    return {place: loader for place, loader in enumerate(ours) if _is_in_use(loader) or loader is last}


def _recency(loader: Loader) -> tuple[bool, bool, int]:
    progress = loader.patch_core.progress
    may_be_trained_on = bool(progress.observer.trains) or not progress.is_training_visible
    return may_be_trained_on, bool(progress.open), progress.closed_at


def _is_in_use(loader: Any) -> bool:
    return isinstance(loader, Loader) and not loader.patch_core.is_abandoned


def _mark_the_abandoned(prepared: list[Any], places: list[int]) -> None:
    """Take them out of the list for a moment, and see which ones nothing else can reach. Twins stand in for those."""
    references = {place: weakref.ref(prepared[place]) for place in places}
    for place in places:
        prepared[place] = _twin(prepared[place])
    gc.collect()  # so that the result does not depend on when the collector has last run
    for place, reference in references.items():
        loader = reference()
        if loader is None:
            prepared[place].patch_core.is_abandoned = True
        else:
            prepared[place] = loader


def _twin(loader: Loader) -> Loader:
    twin = object.__new__(type(loader))
    vars(twin).update(vars(loader))
    return twin
