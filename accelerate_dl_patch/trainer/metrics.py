"""The hook that adds the time waited for data to Trainer's training logs and final metrics."""

from typing import Any

from ..patches import Function
from .resuming import Resuming

KEY = "data_wait_seconds"


class Metrics:
    def __init__(self, resuming: Resuming) -> None:
        self._resuming = resuming

    def log(self, stock: Function, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        loader = self._resuming.loader
        if loader is not None and ("loss" in logs or "train_loss" in logs):
            logs.setdefault(KEY, round(loader.data_wait_seconds, 4))  # in place, because `train` returns that dict
        return stock(logs, *args, **kwargs)
