"""The one line that says that the patch is active.

It comes with the first loader that is prepared. When `apply()` runs, the process does not know its rank yet, and may be
a launcher that never trains.
"""

import functools
import multiprocessing
from dataclasses import asdict
from typing import Any

import accelerate
from accelerate import Accelerator
from torch.utils.data import get_worker_info

from ..messages import inform
from ..patches import Function
from ..settings import Settings, settings


def announcing(prepare_data_loader: Function) -> Function:
    @functools.wraps(prepare_data_loader)
    def method(self: Accelerator, *args: Any, **kwargs: Any) -> Any:
        if self.is_main_process and not _is_worker():
            _announce_once()
        return prepare_data_loader(self, *args, **kwargs)

    return method


def _is_worker() -> bool:
    # A spawned worker runs the top level of the script again, before torch tells it what it is.
    is_importing_the_script = getattr(multiprocessing.current_process(), "_inheriting", False)
    return is_importing_the_script or get_worker_info() is not None


@functools.cache
def _announce_once() -> None:
    defaults = asdict(Settings())
    chosen = [f", {name}={value!r}" for name, value in asdict(settings).items() if value != defaults[name]]
    inform(f"The patch is active (accelerate {accelerate.__version__}{''.join(chosen)}).")
