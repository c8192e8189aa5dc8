"""Run nox from a fresh clone. It needs only Python, and passes its arguments on to nox.

    python3 run_nox.py -s demo
    python3 run_nox.py -s tests

Many systems do not let pip install into their own Python (PEP 668). So nox gets a virtual environment under `.nox/`,
beside those that its sessions make. Nothing is installed anywhere else.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

NOX_VERSION = "2026.10.20"
OLDEST_PYTHON = (3, 10)

ROOT = Path(__file__).resolve().parent
RUNNER = ROOT / ".nox" / "runner"
PYTHON = RUNNER / "bin" / "python"


def nox_is_ready() -> bool:
    """False also after a set-up that was interrupted, or whose Python has been removed."""
    try:
        answer = subprocess.run([PYTHON, "-m", "nox", "--version"], capture_output=True, text=True)
    except OSError:
        return False
    return answer.stderr.strip() == NOX_VERSION  # That is where nox prints it.


def install_nox() -> None:
    # Debian and Ubuntu leave ensurepip out of their Python. The system's pip can still fill a virtual environment.
    has_ensurepip = importlib.util.find_spec("ensurepip") is not None
    if has_ensurepip:
        pip = [str(PYTHON), "-m", "pip"]
    elif importlib.util.find_spec("pip") is not None:
        pip = [sys.executable, "-m", "pip", "--python", str(PYTHON)]
    else:
        sys.exit("This Python has neither ensurepip nor pip. On Debian or Ubuntu, install the package python3-venv.")

    print(f"Installing nox {NOX_VERSION} in {RUNNER}", flush=True)
    shutil.rmtree(RUNNER, ignore_errors=True)
    venv.create(RUNNER, symlinks=True, with_pip=has_ensurepip)
    installed = subprocess.run([*pip, "install", "--quiet", "--disable-pip-version-check", f"nox=={NOX_VERSION}"])
    if installed.returncode != 0:
        sys.exit("pip could not install nox. Its output above says why.")


def main() -> None:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("This project needs Python {}.{} or newer.".format(*OLDEST_PYTHON))
    if not nox_is_ready():
        install_nox()
    os.chdir(ROOT)
    os.execv(PYTHON, [str(PYTHON), "-m", "nox", *sys.argv[1:]])


if __name__ == "__main__":
    main()
