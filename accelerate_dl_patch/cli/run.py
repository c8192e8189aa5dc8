"""`run`: someone else's program, with the patch applied."""

import importlib.util
import os
import runpy
import sys

from ..patching.registry import apply


def run(command: list[str], is_module: bool, stateful: bool) -> str | None:
    """Returns what is wrong with the command, if it cannot be started."""
    if not command:
        return "run needs a script, or -m and a module"
    program = command[0]
    if not is_module and not os.path.exists(program):
        return f"there is no script {program}"
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(program)))
    sys.argv = command
    apply(stateful=stateful)
    if not is_module:
        runpy.run_path(program, run_name="__main__")
    elif importlib.util.find_spec(program.partition(".")[0]) and importlib.util.find_spec(program):
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        return f"there is no module {program}"
    return None
