"""`run`: someone else's program, with the patch applied there and in every interpreter that it starts.

A script or module runs in this process, under the name `__main__`, and a command takes this process over. So a launcher
or a scheduler treats it as it would treat the program itself, and its signals and its exit status need no passing on.

All that a child inherits, however it is started, is the environment. So PYTHONPATH gets the folder `startup/`, whose
`sitecustomize` Python imports by itself, and another variable gets the options. The folder holds nothing else that
could hide a user's module, not even an `__init__.py`.
"""

import importlib.util
import os
import runpy
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from typing import Any, NoReturn

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_OPTIONS = "ACCELERATE_DL_PATCH_OPTIONS"
_CANNOT_EXECUTE = 126  # the exit status that a shell gives


@dataclass(frozen=True)
class Program:
    """A script, a module or a command. Making one raises `ValueError` if there is none, and runs none of its code."""

    command: list[str]  # its name and its arguments
    is_module: bool
    options: dict[str, Any]  # of `apply`; only those that were given, so that the options of an outer `run` stay

    def __post_init__(self) -> None:
        if not self.command:
            raise ValueError("This command needs a script, a command, or -m and a module.")
        if self.is_module:
            # Finding a submodule would import its package before the patch is applied.
            package = self.name.partition(".")[0]
            if not package or importlib.util.find_spec(package) is None:
                raise ValueError(f"There is no module {self.name}. Install it, or start from the folder that holds it.")
        elif self.executable is None:
            if not os.path.exists(self.name):
                raise ValueError(f"There is no script or command {self.name}. For a module, put -m before its name.")
            if self.name.endswith(".sh"):
                raise ValueError(f"{self.name} is not executable. Put its shell before it, as in `bash {self.name}`.")

    @property
    def name(self) -> str:
        return self.command[0]

    @property
    def executable(self) -> str | None:
        """The file to execute, if this is a command. A file in the current folder comes before one on the PATH."""
        if self.is_module:
            return None
        if not os.path.isfile(self.name):
            return shutil.which(self.name)
        return None if self.name.endswith(".py") else shutil.which(os.path.join(os.curdir, self.name))


def run(program: Program) -> None:
    if executable := program.executable:
        _patch_children(program.options)
        become(executable, program.command)
    run_here(program)


def run_here(program: Program) -> None:
    _patch_children(program.options)
    from ..patching.registry import apply  # It imports torch, which a command should not have to wait for.

    name = program.name
    sys.argv = list(program.command)
    apply(**program.options)
    if not program.is_module:
        sys.path.insert(0, os.path.dirname(os.path.realpath(name)))  # as `python script.py` does
        runpy.run_path(name, run_name="__main__")
        return
    sys.path.insert(0, os.getcwd())
    if importlib.util.find_spec(name) is None:
        print(f"There is no module {name}. Check the part after the package's name.", file=sys.stderr)
        raise SystemExit(2)
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def become(executable: str, command: list[str]) -> NoReturn:
    try:
        if os.name == "nt":  # Windows cannot replace a process.
            raise SystemExit(subprocess.call([executable, *command[1:]]))
        # Python ignores these two, and the command would inherit that.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        os.execv(executable, command)
    except OSError as error:
        print(f"Cannot execute {executable}: {error.strerror}. A script needs a valid #! line.", file=sys.stderr)
        raise SystemExit(_CANNOT_EXECUTE) from error


def _patch_children(options: dict[str, Any]) -> None:
    """From now on, a child that imports Accelerate calls `apply(**options)`."""
    others = [folder for folder in _split("PYTHONPATH", os.pathsep) if folder != _STARTUP]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *others])
    # The words have no quotes or spaces, because launchers pass variables to other machines through a shell.
    words = [name if value is True else f"{name}={value}" for name, value in options.items()]
    os.environ[_OPTIONS] = ",".join(_split(_OPTIONS, ",") + words)  # after those of an outer `run`


def _split(variable: str, separator: str) -> list[str]:
    value = os.environ.get(variable)
    return value.split(separator) if value else []
