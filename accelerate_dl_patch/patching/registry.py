"""`apply`, `revert` and `status`."""

import sys
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..errors import PatchError
from ..settings import settings
from . import versions
from .imports import AfterImport

if TYPE_CHECKING:
    from .table import Row

_installed: dict["Row", tuple[Any, Any]] = {}  # the original and its replacement
# Our own references to the originals stay. The rest are many modules that cannot have imported Accelerate.
_NOT_REBOUND = frozenset({"accelerate_dl_patch", "torch", "numpy", "sympy", "pandas", "pyarrow", "scipy"})
_waiting: list[AfterImport] = []


@dataclass(frozen=True)
class Status:
    """What `status()` returns."""

    applied: bool
    stateful: bool
    patched: tuple[str, ...]  # Trainer appears once `transformers.trainer` has been imported.
    versions: dict[str, str | None]


def apply(*, stateful: bool | None = None, timeout: float | None = None) -> None:
    """Patch Accelerate, and `transformers.Trainer` if and when it is imported. Calling it again only sets options.

    Args:
        stateful: Turn `use_stateful_dataloader` on for every loader that is prepared from now on.
        timeout: Seconds to wait for another rank before raising. The default is the process group's timeout.

    Raises:
        PatchError: The installed Accelerate does not fit. Nothing has been changed.
    """
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout is a positive number of seconds, not {timeout!r}.")
    if not _installed:
        version = import_module("accelerate").__version__
        try:
            from . import table

            misfits = [reason for row in table.ACCELERATE if (reason := row.misfit())]
        except (ImportError, AttributeError) as error:
            misfits = [str(error)]
        if misfits:
            oldest, newest = versions.tested_range("accelerate")
            raise PatchError(f"Cannot patch accelerate {version}: {'; '.join(misfits)}. Install {oldest} to {newest}.")
        versions.warn_if_untested("accelerate", version)
        versions.warn_if_untested("torch", import_module("torch").__version__)
        _install(table.ACCELERATE)
        try:
            _waiting.append(AfterImport("transformers.trainer", _patch_trainer))
        except BaseException:  # a warning that the user has turned into an error
            revert()
            raise
    settings.stateful = settings.stateful if stateful is None else stateful
    settings.timeout = timeout or settings.timeout


def _patch_trainer() -> None:
    from .. import trainer
    from ..messages import warn_once
    from . import table

    version = sys.modules["transformers"].__version__
    misfit = table.TRANSFORMERS[0].misfit() or trainer.misfit(sys.modules["transformers.trainer"].Trainer)
    if misfit:
        oldest, newest = versions.tested_range("transformers")
        warn_once(
            f"Trainer of transformers {version} is left as it is ({misfit}), so its checkpoints hold no data "
            f"position. Install {oldest} to {newest}."
        )
    else:
        versions.warn_if_untested("transformers", version)
        _install(table.TRANSFORMERS)


def _install(rows: tuple["Row", ...]) -> None:
    originals = {row: getattr(*row.owner()) for row in rows}
    pairs = {row: (original, row.replace(original)) for row, original in originals.items()}
    _rebind(pairs)
    _installed.update(pairs)


def _rebind(pairs: dict["Row", tuple[Any, Any]]) -> None:
    """Replace each first by its second, also in the modules that have imported it by name."""
    by_identity = {id(old): new for row, (old, new) in pairs.items() if "." not in row.name}
    for row, (_, new) in pairs.items():
        setattr(*row.owner(), new)
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name.partition(".")[0] not in _NOT_REBOUND:
            names = object.__getattribute__(module, "__dict__")  # Lazy modules load on any ordinary access.
            names.update(
                {key: by_identity[id(value)] for key, value in list(names.items()) if id(value) in by_identity}
            )


def revert() -> None:
    """Restore every name that `apply()` replaced. Loaders that were prepared in between go on working."""
    while _waiting:
        _waiting.pop().cancel()
    _rebind({row: (new, old) for row, (old, new) in _installed.items()})
    _installed.clear()
    settings.stateful, settings.timeout = False, None


def status() -> Status:
    """What is patched, and on which versions."""
    patched = tuple(f"{row.module}.{row.name}" for row in _installed)
    return Status(
        bool(patched), settings.stateful, patched, {name: versions.installed(name) for name in versions.LIBRARIES}
    )
