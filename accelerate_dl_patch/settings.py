"""What `apply()` was asked for."""

from dataclasses import dataclass
from typing import Literal

OnMismatch = Literal["raise", "restart"]


@dataclass
class Settings:
    stateful: bool = False
    timeout: float | None = None  # seconds; None follows the default process group
    on_mismatch: OnMismatch = "raise"
    trust_checkpoint: bool = False


settings = Settings()
