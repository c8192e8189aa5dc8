"""The contract between a loader's loop and the ways of spreading batches, and the way that needs no other rank.

The others are in `dispatch.py` and `balance.py`. A step is a plain tuple, because one is made and sent for each batch.
"""

from typing import Any

from ..checkpoint.position import Padding
from ..messages import replaying, warn_once
from ..sources.contract import REPLAY_ADVICE
from .lookahead import Lookahead
from .transport import Transport

# The batch, its `Item.keep`, whether it is the last, and the real samples of all ranks in a last step, if known.
Step = tuple[Any, float | None, bool, int | None]


class Feed:
    """Hands out this rank's own batches, one read behind, which is how it knows the last one."""

    reads = True
    per_step = 1  # batches that this rank reads for one step
    read_ahead = 2
    traded = False  # whether some rank has run out in this epoch, so that others feed it

    def __init__(self, lookahead: Lookahead, waiting_room: Transport | None = None) -> None:
        self.lookahead = lookahead
        self._waiting_room = waiting_room

    def needs_others(self) -> bool:
        """`Position.needs_others`, as of now."""
        return False

    def padding(self) -> Padding | None:
        return None

    def restore_padding(self, padding: Padding) -> None:
        pass

    def skip(self, steps: int, seeks: bool) -> None:
        """Pass over steps: by index if the source can, else by reading them."""
        if not self.reads:
            return
        has_jumped = self.jump(steps)
        if has_jumped:
            return
        if not seeks:
            warn_once(REPLAY_ADVICE)
        for _ in replaying(steps, "step"):
            if not self.discard():
                break

    def replay_alone(self, steps: int) -> None:
        """The same, to get to where the other ranks are already."""
        if not self.reads:
            return
        has_jumped = Feed.jump(self, steps)
        if has_jumped:
            return
        for _ in replaying(steps * self.per_step, "batch"):
            if not Feed.discard(self):
                break

    def jump(self, steps: int) -> bool:
        return self.lookahead.jump(steps * self.per_step)

    def discard(self) -> bool:
        """Pass over one step. False at the end."""
        self.lookahead.fill(1)
        if not self.lookahead.items:
            return False
        self.lookahead.take()
        return True

    def ready(self) -> None:
        """Called once this rank has reached its place."""
        if self._waiting_room is not None:  # so that no rank runs into the model's timeout while another replays
            self.lookahead.fill(1)
            self._waiting_room.share_error(self.lookahead.error)

    def step(self) -> Step | None:
        lookahead = self.lookahead
        lookahead.fill(2)
        if not lookahead.items:
            if lookahead.error is not None:
                raise lookahead.error
            return None
        item = lookahead.take()
        return item.batch, item.keep, not lookahead.items and lookahead.error is None, None

    def close(self) -> None:
        """The script has left the loop."""
