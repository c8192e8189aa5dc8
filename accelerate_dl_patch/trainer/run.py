"""What a Trainer's checkpoint holds beside the train loader's position."""

from dataclasses import dataclass, field
from typing import Any

from ..state.rng import RngState


@dataclass(frozen=True)
class TrainerRun:
    serial: int
    global_step: int
    processes: int
    samples: int  # of the epoch so far, over all ranks
    epoch_end_is_due: bool  # whether it was saved on an epoch's last step, before what follows the epoch
    window_rng: RngState | None  # if it was saved inside an accumulation window: the draws at its start
    evaluation: dict[str, Any] = field(default_factory=dict)  # the states of the loaders that Trainer keeps, by name
    rng: RngState | None = None  # Stock's file with it stays on its node, and the rank may not.
    steps_per_epoch: int | None = None
    surplus: int = 0  # `Override.surplus`
    evaluation_is_due: bool = False  # as in a checkpoint on a notice, which does not wait for it
    parts_left: int = 0  # micro-batches of the position's last batch that were not trained on, with Ulysses
