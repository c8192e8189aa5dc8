"""Running a command in a fresh interpreter."""

import os
import subprocess
import sys

from tests.support.paths import ROOT


def command(*arguments, cwd):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True, timeout=200
    )
