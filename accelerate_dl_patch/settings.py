"""What `apply()` was asked for."""

from dataclasses import dataclass


@dataclass
class Settings:
    stateful: bool = False
    timeout: float | None = None  # seconds; None follows the default process group


settings = Settings()
