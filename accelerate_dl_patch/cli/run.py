"""`run`: someone else's program, with the patch applied.

The program runs in this process, under the name `__main__`. So a launcher such as torchrun treats it as it would treat
the program itself, and its signals and its exit status need no passing on.
"""

import importlib.util
import os
import runpy
import sys
from dataclasses import dataclass

from ..patching.registry import apply
from ..settings import OnMismatch


@dataclass(frozen=True)
class Program:
    """A script or a module, its arguments, and the options of `apply` to run it under."""

    command: tuple[str, ...]
    is_module: bool = False
    stateful: bool = False
    trust_checkpoint: bool = False
    on_mismatch: OnMismatch | None = None

    def check(self) -> None:
        """Raises `ValueError` if there is no such program. None of its code is run."""
        if not self.command:
            raise ValueError("This command needs a script, or -m and a module.")
        name = self.command[0]
        if not self.is_module:
            if not os.path.exists(name):
                raise ValueError(f"There is no script {name}. For a module, put -m before its name.")
            return
        # Finding a submodule would import its package before the patch is applied.
        package = name.partition(".")[0]
        if not package or importlib.util.find_spec(package) is None:
            raise ValueError(f"There is no module {name}. Install it, or start from the folder that holds it.")


def run(program: Program) -> None:
    name = program.command[0]
    sys.argv = list(program.command)
    apply(stateful=program.stateful, trust_checkpoint=program.trust_checkpoint, on_mismatch=program.on_mismatch)
    if not program.is_module:
        sys.path.insert(0, os.path.dirname(os.path.realpath(name)))  # as `python script.py` does
        runpy.run_path(name, run_name="__main__")
        return
    sys.path.insert(0, os.getcwd())
    if importlib.util.find_spec(name) is None:
        print(f"There is no module {name}. Check the part after the package's name.", file=sys.stderr)
        raise SystemExit(2)
    runpy.run_module(name, run_name="__main__", alter_sys=True)
