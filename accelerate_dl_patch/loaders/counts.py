"""Which skip counts mean the saved position.

Scripts work out their place from a step number, and many get it wrong, as by forgetting that an epoch's last optimizer
step has fewer batches. So a count means the position if such a sum gives it from the checkpoint's own totals. Any other
count is the script's deliberate choice.
"""

import math
from typing import NamedTuple

from ..checkpoint.position import Position, Totals


class SkipClaim(NamedTuple):
    """Where a script believes that it is."""

    epoch: int
    skipped: int  # batches of that epoch


def converted(count: int, scale: float) -> set[int]:
    """After a resize, a script may keep its count, or convert it to steps that are 1 / `scale` times as large."""
    rounded = {math.floor(count * scale + 1e-9), math.ceil(count * scale - 1e-9)}
    return {count} | (rounded - {0})  # A skip of no steps means the top of the epoch.


def estimated_totals(position: Position, accumulation: int) -> Totals:
    """For a position that has none: those of a run with whole epochs."""
    layout = position.layout
    length = 0
    if layout is not None and isinstance(layout.length, int) and layout.samples_per_step:
        length = math.ceil(layout.length / layout.samples_per_step)
    epoch_updates = math.ceil(position.step / accumulation)
    updates = position.epoch * math.ceil(length / accumulation) + epoch_updates
    return Totals(position.epoch * length + position.step, updates, epoch_updates, accumulation, length)


def claims_for(position: Position, totals: Totals, accumulation: int, scale: float) -> set[SkipClaim]:
    """`accumulation` is this run's."""
    claims = {SkipClaim(position.epoch, count) for count in converted(position.step, scale)}
    # Then a count below the saved step may well be right, and must not be taken for a miscount.
    is_ahead_of_training = position.loop.lead > 0 or (position.finished and position.untrained > 0)
    if not totals.batches or is_ahead_of_training:
        return claims
    factors = {1, accumulation, totals.accumulation or 1} if totals.updates else set()
    lengths = converted(position.step if position.finished else totals.length, scale) - {0}
    of_this_epoch = {totals.epoch_updates * factor for factor in factors}
    of_all_epochs = {totals.batches, *(totals.updates * factor for factor in factors)}
    for number in of_this_epoch - {0} if position.step else ():
        claims |= {SkipClaim(position.epoch, count) for count in converted(number, scale)}
    for number in of_all_epochs:
        for count in converted(number, scale):
            if count not in lengths:  # That asks for the rest of an epoch that is over.
                claims.add(SkipClaim(position.next_epoch, count))
            claims |= {SkipClaim(*divmod(count, each)) for each in _rounded(lengths, factors)}
    return claims


def _rounded(lengths: set[int], factors: set[int]) -> set[int]:
    """What a script may take for the batches of an epoch: also its optimizer steps times the accumulation."""
    steps = {(length / factor, factor) for length in lengths for factor in {1, *factors}}
    return {whole(count) * factor for count, factor in steps for whole in (math.floor, math.ceil)} - {0}
