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
    if len(in_use) > _FEW:
        _mark_the_abandoned(prepared, in_use)
    ours = [loader for loader in prepared if isinstance(loader, Loader)]
    abandoned = [loader for loader in ours if loader.patch_core.is_abandoned]
    # A script may save just after the function that has trained on a loader has returned.
    trained = [loader for loader in abandoned if loader.patch_core.rules.may_be_trained_on]
    last = max(trained or abandoned, key=lambda loader: loader.patch_core.rules.closed_at, default=None)
    return {place: loader for place, loader in enumerate(ours) if _is_in_use(loader) or loader is last}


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
