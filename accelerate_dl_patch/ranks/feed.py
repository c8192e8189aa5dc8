"""Feeding a loader's loop: the batches that are read ahead, and the feed that needs no other rank.

A loader reads ahead to know which batch is its last. The position must not, so the cursor of the last batch that was
taken out is kept too. The other feeds are in `dispatch.py` and `split.py`.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch.autograd import profiler

from ..checkpoint.position import Padding
from ..messages import replaying, warn_once
from ..process import process_rank
from ..sources.contract import Item, JumpingReader, Reader
from ..sources.faults import add_note, may_pass
from ..sources.replay import REPLAY_ADVICE
from .retries import Retries
from .transport import Transport


class Lookahead:
    """An error is kept rather than raised, so that all ranks can raise it at the same step."""

    def __init__(self) -> None:
        self.reader: Reader | None = None
        self.items: deque[Item] = deque()
        self._taken_cursor: Any = None
        self.exhausted = True  # nothing more will come
        self.error: Exception | None = None
        self.detach: Callable[[Any], Any] | None = None  # copies a batch whose memory the next read may write over

    def open(self, opener: Callable[[], Reader | None]) -> None:
        try:
            self.reader = opener()
            self.exhausted = self.reader is None
        except Exception as error:
            self.error = error

    @property
    def cursor(self) -> Any:
        assert self.reader is not None
        return self.reader.cursor if self._taken_cursor is None else self._taken_cursor

    @property
    def has_taken(self) -> bool:
        return self._taken_cursor is not None

    @property
    def reads(self) -> int:
        """How far it is beyond the cursor. Finding the end is a read too."""
        return len(self.items) + (self.exhausted and self.error is None)

    def fill(self, count: int) -> None:
        while len(self.items) < count and not self.exhausted:
            try:
                item = self._read()
            except Exception as error:
                item = self._read_again(error)
            if item is None:
                self.exhausted = True
            else:
                item.batch = item.batch if self.detach is None else self.detach(item.batch)
                self.items.append(item)

    def _read(self) -> Item | None:
        assert self.reader is not None
        if not profiler._is_profiler_enabled:  # noqa: SLF001  torch's. Asking is far quicker than recording.
            return next(self.reader.items, None)
        with profiler.record_function("enumerate(DataLoader)#accelerate_dl_patch"):
            return next(self.reader.items, None)

    def _read_again(self, original: Exception) -> Item | None:
        """If the fault does not pass, this keeps it and returns None."""
        assert self.reader is not None
        retries = Retries()
        error = original
        while may_pass(error) and self.reader.reopen(self._cursor_read) and retries.pause(error):
            try:
                return self._read()
            except Exception as again:
                error = again
        self.error = original if may_pass(error) else error
        add_note(self.error, f"Rank {process_rank()} has met this error in reading the data.")
        return None

    @property
    def _cursor_read(self) -> Any:
        return self.items[-1].cursor if self.items else self.cursor

    def take(self) -> Item:
        item = self.items.popleft()
        self._taken_cursor = item.cursor
        return item

    def jump(self, batches: int) -> bool:
        """False if they have to be read."""
        if self.items or not isinstance(self.reader, JumpingReader):
            return False
        self.reader.jump(batches)
        return True

    def close(self) -> None:
        if self.reader is not None:
            self.reader.items.close()


# A plain tuple, because one is made and sent for each batch.
# The batch, its `Item.valid_fraction`, whether it is the last, and the real samples of all ranks in a last step, if
# known.
Step = tuple[Any, float | None, bool, int | None]


class Feed:
    """Hands out this rank's own batches, one read behind, which is how it knows the last one."""

    reads = True
    reads_for_others = False
    per_step = 1  # batches that this rank reads for one step
    read_ahead = 2
    rebalanced = False  # whether some rank has run out in this epoch, so that others feed it

    def __init__(self, lookahead: Lookahead, waiting_room: Transport | None = None) -> None:
        self.lookahead = lookahead
        self._waiting_room = waiting_room
        self.window = 1  # the steps that the script takes at once, before it trains on them

    def needs_others(self) -> bool:
        """`Position.needs_others`, as of now."""
        return False

    def padding(self) -> Padding | None:
        return None

    def restore_padding(self, padding: Padding) -> None:
        pass

    def skip(self, steps: int, seeks: bool) -> None:
        """Pass over steps: by index if the source can, else by reading them."""
        if not self.reads or self.jump(steps):
            return
        if not seeks:
            warn_once(REPLAY_ADVICE)
        for _ in replaying(steps, "step"):
            if not self.discard():
                break

    def replay_alone(self, steps: int) -> None:
        """The same, to get to where the other ranks are already."""
        if not self.reads or Feed.jump(self, steps):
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
        return item.batch, item.valid_fraction, not lookahead.items and lookahead.error is None, None

    def close(self) -> None:
        """The script has left the loop."""
