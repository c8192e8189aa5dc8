"""`apply`, `revert` and `status`, and the one record of the originals that have been replaced.

Importing the package must not import Accelerate, so `table.py` is imported only when the patch is applied.
"""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple, get_args

from ..errors import PatchError
from ..messages import warn_once
from ..patches import Patch, PatchGroup
from ..settings import OnMismatch, Settings, settings
from . import versions
from .imports import AfterImport


class _Swap(NamedTuple):
    patch: Patch
    old: Any
    new: Any


_installed: dict[str, _Swap] = {}  # by the full name
# Our own references to the originals stay. The rest are many modules that cannot have imported Accelerate.
_NOT_REBOUND = frozenset({"accelerate_dl_patch", "torch", "numpy", "sympy", "pandas", "pyarrow", "scipy"})
_waiting: list[AfterImport] = []


@dataclass(frozen=True)
class Status:
    """What `status()` returns."""

    applied: bool
    stateful: bool
    patched: tuple[str, ...]  # Trainer and the back ends appear once they have been imported.
    versions: dict[str, str | None]


def apply(
    *,
    stateful: bool | None = None,
    timeout: float | None = None,
    on_mismatch: OnMismatch | None = None,
    trust_checkpoint: bool | None = None,
    skip_errors: int | None = None,
) -> None:
    """Patch Accelerate, and `transformers.Trainer` if and when it is imported. Calling it again only sets options.

    Args:
        stateful: Turn `use_stateful_dataloader` on for every loader that is prepared from now on. Then any loop after a
            load begins at the position, and not only the training loop.
        timeout: Seconds to wait for another rank before raising. The default is the process group's timeout.
        on_mismatch: What a load does if a loader would continue in mid-epoch, but its data no longer fits the
            position. "raise", the default, raises `CheckpointError`; "restart" starts that epoch again; "continue"
            skips as many steps of the new data as stock does.
        trust_checkpoint: Make the first `skip_first_batches` after a load go to the position, whatever its count.
        skip_errors: Leave out up to this many unreadable samples in the run, and log each. The default is none.

    Raises:
        PatchError: The installed Accelerate does not fit. Nothing has been changed.
    """
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout is a positive number of seconds, not {timeout!r}.")
    if on_mismatch not in (None, *get_args(OnMismatch)):
        raise ValueError(f'on_mismatch is "raise", "restart" or "continue", not {on_mismatch!r}.')
    if skip_errors is not None and (type(skip_errors) is not int or skip_errors < 0):
        raise ValueError(
            f"skip_errors is the number of samples that may be left out, such as 100, not {skip_errors!r}."
        )
    # This comes first, because in a child of `run` the import itself applies the patch, with the options of `run`.
    accelerate = import_module("accelerate")
    if not _installed:
        _patch_accelerate(accelerate.__version__)
        try:
            _patch_the_rest_when_imported()
        except BaseException:  # a warning that the user has turned into an error
            revert()
            raise
    if stateful is not None:
        settings.stateful = stateful
    if timeout is not None:
        settings.timeout = timeout
    if on_mismatch is not None:
        settings.on_mismatch = on_mismatch
    if trust_checkpoint is not None:
        settings.trust_checkpoint = trust_checkpoint
    if skip_errors is not None:
        settings.skip_errors = skip_errors


def _patch_accelerate(version: str) -> None:
    try:
        from . import table

        _check(table.ACCELERATE)
    except (PatchError, ImportError, AttributeError) as error:  # Our own modules import names from Accelerate.
        oldest, newest = versions.tested_range("accelerate")
        raise PatchError(f"Cannot patch accelerate {version}: {error}. Install {oldest} to {newest}.") from error
    versions.warn_if_untested("accelerate", version)
    versions.warn_if_untested("torch", import_module("torch").__version__)
    _install(table.ACCELERATE)
    from ..ranks.board import current_board

    current_board()  # The process group may be up already.


def _patch_the_rest_when_imported() -> None:
    from . import table

    _waiting.append(AfterImport("transformers.trainer", _patch_trainer))
    for group in table.OPTIONAL:
        _waiting.append(AfterImport(group.module, partial(_patch_group, group)))


def _patch_trainer() -> None:
    from ..trainer import hooks
    from . import table

    version = sys.modules["transformers"].__version__
    try:
        table.TRAINER.check()
        hooks.check(sys.modules["transformers.trainer"].Trainer)
    except PatchError as error:
        oldest, newest = versions.tested_range("transformers")
        warn_once(
            f"Trainer of transformers {version} is left as it is ({error}), so its checkpoints hold no data "
            f"position. Install {oldest} to {newest}."
        )
    else:
        versions.warn_if_untested("transformers", version)
        _install([table.TRAINER])


def _patch_group(group: PatchGroup) -> None:
    try:
        _check(group.patches)
    except PatchError as error:
        warn_once(f"{error}, so {group.otherwise}.")
    else:
        _install(group.patches)


def _check(patches: Iterable[Patch]) -> None:
    for patch in patches:
        patch.check()


def _install(patches: Iterable[Patch]) -> None:
    swaps = [_Swap(patch, old=patch.get(), new=patch.replace(patch.get())) for patch in patches]
    _carry_out(swaps)
    for swap in swaps:
        first = _installed.get(swap.patch.full_name, swap)
        _installed[swap.patch.full_name] = first._replace(new=swap.new)


def _carry_out(swaps: list[_Swap]) -> None:
    """Replace each name where it is defined, and in the modules that have imported it by name."""
    new_by_identity = {}
    for patch, old, new in swaps:
        patch.set(new)
        if not patch.is_method:
            new_by_identity[id(old)] = new
    if not new_by_identity:
        return
    for names in _globals_of_other_modules():
        for name, value in list(names.items()):
            if id(value) in new_by_identity:
                names[name] = new_by_identity[id(value)]


def _globals_of_other_modules() -> Iterator[dict[str, Any]]:
    # A lazy module loads on any ordinary access, which includes `isinstance` and `vars`.
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        if issubclass(type(module), ModuleType) and package not in _NOT_REBOUND:
            yield object.__getattribute__(module, "__dict__")


def revert() -> None:
    """Restore every name that `apply()` replaced. Loaders that were prepared in between go on working."""
    while _waiting:
        _waiting.pop().cancel()
    _carry_out([swap._replace(old=swap.new, new=swap.old) for swap in _installed.values()])
    _installed.clear()
    vars(settings).update(vars(Settings()))


def status() -> Status:
    """What is patched, and on which versions."""
    return Status(
        applied=bool(_installed),
        stateful=settings.stateful,
        patched=tuple(_installed),
        versions={name: versions.installed(name) for name in versions.LIBRARIES},
    )
