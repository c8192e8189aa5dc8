"""What `apply()` was asked for."""

from dataclasses import dataclass
from typing import Literal

OnMismatch = Literal["raise", "restart", "continue"]


@dataclass
class Settings:
    stateful: bool = False
    timeout: float | None = None  # seconds; None follows the default process group
    on_mismatch: OnMismatch = "raise"
    trust_checkpoint: bool = False
    skip_errors: int = 0


settings = Settings()
