"""Carrying the patch into the interpreters that a program starts, and into those that they start.

All that a child inherits, however it is started, is the environment. So PYTHONPATH gets the folder `startup/`, whose
`sitecustomize` Python imports by itself, and another variable gets the options. The folder holds nothing else that
could hide a user's module, not even an `__init__.py`.
"""

import os
from collections.abc import Mapping
from pathlib import Path

_STARTUP = str(Path(__file__).absolute().with_name("startup"))
_OPTIONS = "ACCELERATE_DL_PATCH_OPTIONS"


def patch_children(options: Mapping[str, object]) -> None:
    """From now on, a child that imports Accelerate calls `apply(**options)`."""
    folders = _split("PYTHONPATH", os.pathsep)
    others = [folder for folder in folders if folder != _STARTUP]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *others])

    # The words have no quotes or spaces, because launchers pass variables to other machines through a shell.
    words = _split(_OPTIONS, ",")  # those of an outer `run`
    for name, value in options.items():
        words.append(name if value is True else f"{name}={value}")
    os.environ[_OPTIONS] = ",".join(words)


def _split(variable: str, separator: str) -> list[str]:
    value = os.environ.get(variable)
    return value.split(separator) if value else []
