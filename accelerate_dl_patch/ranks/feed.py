"""The contract between a loader's loop and the ways of spreading batches, and the way that needs no other rank."""

from typing import Any

from ..messages import replaying, warn_once
from ..sources.base import REPLAY_ADVICE
from .channel import Channel
from .lookahead import Lookahead

# The batch, its `Item.keep`, whether it is the last, and the real samples of all ranks in a last step, if known.
Step = tuple[Any, float | None, bool, int | None]


class Feed:
    """Hands out this rank's own batches, one read behind, which is how it knows the last one."""

    reads = True
    per_step = 1  # batches that this rank reads for one step
    read_ahead = 2

    def __init__(self, lookahead: Lookahead, waiting_room: Channel | None = None) -> None:
        self.lookahead, self._waiting_room = lookahead, waiting_room

    def state(self) -> Any:
        return None

    def restore(self, state: Any) -> None:
        """Take back what `state` returned."""

    def skip(self, steps: int, seekable: bool) -> None:
        """Pass over steps: by index if the source can, else by reading them."""
        if not self.reads or self.jump(steps):
            return
        if not seekable:
            warn_once(REPLAY_ADVICE)
        for _ in replaying(steps, "step"):
            if not self.discard():
                break

    def jump(self, steps: int) -> bool:
        return self.lookahead.jump(steps * self.per_step)

    def discard(self) -> bool:
        self.lookahead.fill(1)
        return bool(self.lookahead.items and self.lookahead.take())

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
