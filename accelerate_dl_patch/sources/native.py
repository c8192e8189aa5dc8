"""A loader of another library, iterated as it is and positioned through its adapter."""

from collections.abc import Generator
from typing import Any

from ..errors import CheckpointError
from ..messages import replaying, warn_once
from ..state import rng
from ..state.drift import Drift
from ..state.frozen import Frozen
from . import epochs
from .base import REPLAY_ADVICE, TAPE_MEMORY, Cursor, Item, Source, State
from .libraries import LoaderAdapter


class NativeSource(Source):
    def __init__(self, adapter: LoaderAdapter) -> None:
        self.adapter, self.continues = adapter, adapter.continues
        self.between: Frozen | None = None  # the library's state after the latest finished pass
        self._inherited = False
        self._drift = None if adapter.has_state() else Drift(adapter.loader, limit=0)

    @property
    def seekable(self) -> bool:
        return self._drift is None

    def layout(self) -> State:
        loader = self.adapter.loader
        return {
            "kind": type(loader).__name__,
            "batch_size": getattr(loader, "batch_size", None),
            "workers": None if self.adapter.elastic else getattr(loader, "num_workers", None),
            "length": None,
            "elastic": self.adapter.elastic,
            "shares": 1,
        }

    def set_epoch(self, epoch: int) -> None:
        loader = self.adapter.loader
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        elif type(self.adapter) is LoaderAdapter and hasattr(loader, "dataset"):  # Libraries count for themselves.
            epochs.set_epoch(loader, epoch)

    def open(self, epoch: int, read_ahead: int, start: State | None, place: State | None, seek: bool) -> Cursor:
        restore, self._inherited = start is not None or self._inherited, False
        if start is None:
            start = self.carry()
        elif self._drift:
            self._drift.restore(start["drift"])
        goal, anchored, anchor = (
            (place["batches"], place["anchored"], place["anchor"]) if place and seek else (0, 0, None)
        )
        if restore and (state := anchor or start["between"]):
            self.adapter.restore(state.thaw())
        every = self.adapter.snapshot_every or 0
        tape = rng.Tape(TAPE_MEMORY + every + read_ahead, place["tape"] if place and place["exact"] else ())
        return _NativeCursor(self, start, (goal, anchored, anchor), tape)

    def carry(self) -> State:
        return {"between": self.between, "drift": self._drift and self._drift.capture()}

    def inherit(self, carry: State, exact: bool) -> None:
        self.between, self._inherited = carry["between"], True
        if self._drift:
            self._drift.restore(carry["drift"])


class _NativeCursor(Cursor):
    """Its marks are (batches read, batches read at the latest snapshot, that snapshot)."""

    def __init__(
        self, source: NativeSource, start: State, goal: tuple[int, int, Frozen | None], tape: rng.Tape
    ) -> None:
        self.start, self.mark, self._source, self._tape = start, goal, source, tape
        self.replays = goal[0] > 0 and goal[2] is None
        self._counted = source.seekable and source.adapter.snapshot_every is None
        self._recent: dict[int, Frozen] = {}
        self._items = self._read(*goal)

    def pull(self) -> Item | None:
        return next(self._items, None)

    def _read(self, goal: int, anchored: int, anchor: Frozen | None) -> Generator[Item, None, None]:
        source, adapter, end = self._source, self._source.adapter, object()
        every = adapter.snapshot_every if source.seekable else None
        first = count = anchored
        batches = iter(adapter.loader)
        if self.replays:
            warn_once(REPLAY_ADVICE)
        for _ in replaying(goal - count, "batch") if self.replays else range(goal - count):
            if self._tape.run(count, next, batches, end) is end:
                raise CheckpointError(
                    f"The loader ended after {count} batches, but the checkpoint was taken after {goal}. "
                    "Resume with the data that it was taken on."
                )
            count += 1
        while (batch := self._tape.run(count, next, batches, end)) is not end:
            count += 1
            if every and (anchor is None or count - anchored >= every):
                anchored, anchor = count, Frozen(adapter.state(count - first))
            yield Item(batch, None, None, (count, anchored, anchor))
        if self._counted:  # The library moves on to its next epoch, but the last batches are not handed out yet.
            self._recent = {at: Frozen(adapter.state(at - first)) for at in range(max(first + 1, count - 2), count + 1)}
        if source.seekable:
            state = adapter.state_between_epochs()
            source.between = None if state is None else Frozen(state)

    def place(self, mark: Any) -> State:
        count, anchored, anchor = mark
        if self._counted and count > self.mark[1]:
            anchor = self._recent.get(count) or Frozen(self._source.adapter.state(count - self.mark[1]))
            anchored = count
        return {
            "samples": None,
            "batches": count,
            "anchored": anchored,
            "anchor": anchor,
            "tape": self._tape.since(anchored),
        }

    def close(self) -> None:
        self._items.close()
