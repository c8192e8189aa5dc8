"""`run`: someone else's program, with the patch applied there and in every interpreter that it starts.

A script or module runs in this process, under the name `__main__`, and a command takes this process over. So a launcher
or a scheduler treats it as it would treat the program itself, and its signals and its exit status need no passing on.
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

from ..settings import OnMismatch
from .children import patch_children

_CANNOT_EXECUTE = 126  # the exit status that a shell gives


@dataclass(frozen=True)
class Program:
    """A script, a module or a command, its arguments, and the options of `apply` to run it under."""

    command: tuple[str, ...]
    is_module: bool = False
    stateful: bool = False
    trust_checkpoint: bool = False
    on_mismatch: OnMismatch | None = None
    executable: str | None = None  # the file of a command; None for what this interpreter runs itself

    def options(self) -> dict[str, Any]:
        """Only those that were given, so that the options of an outer `run` stay."""
        options = {
            "stateful": self.stateful,
            "trust_checkpoint": self.trust_checkpoint,
            "on_mismatch": self.on_mismatch,
        }
        return {name: value for name, value in options.items() if value}

    def check(self) -> None:
        """Raises `ValueError` if there is no such program. None of its code is run."""
        if not self.command:
            raise ValueError("This command needs a script, a command, or -m and a module.")
        name = self.command[0]
        if self.is_module:
            # Finding a submodule would import its package before the patch is applied.
            package = name.partition(".")[0]
            if not package or importlib.util.find_spec(package) is None:
                raise ValueError(f"There is no module {name}. Install it, or start from the folder that holds it.")
        elif self.executable is None:
            if not os.path.exists(name):
                raise ValueError(f"There is no script or command {name}. For a module, put -m before its name.")
            if name.endswith(".sh"):
                raise ValueError(f"{name} is not executable. Put its shell before it, as in `bash {name}`.")


def find_executable(name: str) -> str | None:
    """The file to execute, if `name` is a command. A file in the current folder comes before one on the PATH."""
    if not os.path.isfile(name):
        return shutil.which(name)
    if name.endswith(".py"):
        return None
    return shutil.which(os.path.join(os.curdir, name))


def run(program: Program) -> None:
    patch_children(program.options())
    if program.executable is None:
        _run_here(program)
    else:
        _become(program.executable, program.command)


def _run_here(program: Program) -> None:
    from ..patching.registry import apply  # It imports torch, which a command should not have to wait for.

    name = program.command[0]
    sys.argv = list(program.command)
    apply(**program.options())
    if not program.is_module:
        sys.path.insert(0, os.path.dirname(os.path.realpath(name)))  # as `python script.py` does
        runpy.run_path(name, run_name="__main__")
        return
    sys.path.insert(0, os.getcwd())
    if importlib.util.find_spec(name) is None:
        print(f"There is no module {name}. Check the part after the package's name.", file=sys.stderr)
        raise SystemExit(2)
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _become(executable: str, command: tuple[str, ...]) -> NoReturn:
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
