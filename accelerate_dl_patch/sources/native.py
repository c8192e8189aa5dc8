"""A loader of another library, iterated as it is and positioned through its adapter."""

from collections.abc import Generator
from itertools import chain, islice
from typing import NamedTuple

from ..errors import CheckpointError
from ..messages import replaying, warn_once
from ..state import rng
from ..state.drift import Drift
from ..state.frozen import Frozen
from .base import REPLAY_ADVICE, TAPE_MEMORY, Cursor, Item, Source, State, only_next
from .libraries import LoaderAdapter


class NativeSource(Source):
    def __init__(self, adapter: LoaderAdapter) -> None:
        self.adapter, self.loader, self.continues = adapter, adapter.loader, adapter.continues
        self.between: Frozen | None = None  # the library's state after the latest finished pass
        self._inherited = False
        self._launch: rng.RngState | None = None  # from which persistent workers were seeded
        # Counters such as WebDataset's epoch, unless the adapter has taken charge of what outlasts an epoch.
        in_charge = adapter.has_state() or type(adapter).state_between_epochs is not LoaderAdapter.state_between_epochs
        self._drift = None if in_charge else Drift(adapter.loader, limit=0)

    @property
    def seekable(self) -> bool:
        return self.adapter.has_state()

    def layout(self) -> State:
        loader = self.loader
        return {
            "kind": type(loader).__name__,
            "batch_size": getattr(loader, "batch_size", None),
            "workers": None if self.adapter.elastic else getattr(loader, "num_workers", None),
            "length": None,
            "elastic": self.adapter.elastic,
            "shares": 1,
        }

    def set_epoch(self, epoch: int, asked: bool = True) -> None:
        loader = self.loader
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        elif type(self.adapter) is LoaderAdapter and hasattr(loader, "dataset"):  # Libraries count for themselves.
            super().set_epoch(epoch)

    def open(self, epoch: int, read_ahead: int, start: State | None, place: State | None, seek: bool) -> Cursor:
        goal = _Mark(*place["mark"]) if place and seek else _Mark()
        tape = rng.Tape(TAPE_MEMORY * 2 + read_ahead, place["tape"] if place and place["exact"] else ())
        if start is not None and goal.is_end:  # This rank ran dry before the others. `inherit` has set the next pass.
            return _NativeCursor(self, start, goal, tape)
        restore, self._inherited = start is not None or self._inherited, False
        if start is None:
            start = self.carry()
        elif self._drift:
            self._drift.restore(start["drift"])
        # In the saved run the workers were alive already, so starting them must cost no draw.
        launch = start["launch"] if restore else None
        if getattr(self.loader, "persistent_workers", False):
            self._launch = start["launch"] or rng.capture()
        if restore and (state := goal.anchor or start["between"]):
            with rng.Rerun(launch or rng.capture()).active():
                self.adapter.restore(state.thaw())
        return _NativeCursor(self, start, goal, tape, launch)

    def carry(self) -> State:
        return {"between": self.between, "launch": self._launch, "drift": self._drift and self._drift.capture()}

    def inherit(self, carry: State, exact: bool) -> None:
        self.between, self._launch, self._inherited = carry["between"], carry["launch"], True
        if self._drift:
            self._drift.restore(carry["drift"])


class _Mark(NamedTuple):
    batches: int = 0
    anchored: int = 0  # batches read when `anchor` was taken
    anchor: Frozen | None = None
    is_end: bool = False


class _NativeCursor(Cursor):
    def __init__(
        self, source: NativeSource, start: State, goal: _Mark, tape: rng.Tape, launch: rng.RngState | None = None
    ) -> None:
        self.start, self.mark, self._source, self._tape = start, goal, source, tape
        self.replays = goal.batches > 0 and not source.seekable and not goal.is_end
        self._counted = source.seekable and source.adapter.snapshot_every is None
        self._length = goal.batches if goal.is_end else None
        self._launch = launch
        self._recent: dict[int, Frozen] = {}
        self._items = self._read(*goal)

    def pull(self) -> Item | None:
        return next(self._items, None)

    def _read(self, goal: int, anchored: int, anchor: Frozen | None, is_end: bool) -> Generator[Item, None, None]:
        if is_end:
            return
        source, adapter, end = self._source, self._source.adapter, object()
        every = adapter.snapshot_every if source.seekable else None
        first = count = anchored
        if self._launch is None:
            batches = only_next(iter(adapter.loader))
        else:
            with rng.Rerun(self._launch).active():
                batches = only_next(iter(adapter.loader))
                batches = chain(list(islice(batches, 1)), batches)
        if self.replays:
            warn_once(REPLAY_ADVICE)
        for _ in replaying(goal - count, "batch") if self.replays else range(goal - count):
            if self._tape.run(count, next, batches, end) is end:
                raise CheckpointError(
                    f"The loader ended after {count} batches, but the checkpoint was taken after {goal}. "
                    "Resume with the data that it was taken on."
                )
            count += 1
        candidate: tuple[int, Frozen] | None = None
        while (batch := self._tape.run(count, next, batches, end)) is not end:
            count += 1
            due = every and candidate is None and (anchor is None or count - anchored >= every)
            if due and (state := adapter.state(count - first)) is not None:
                candidate = count, Frozen(state)
            if candidate is not None and adapter.can_rely_on_state():
                (anchored, anchor), candidate = candidate, None
            yield Item(batch, None, None, _Mark(count, anchored, anchor))
        self._length = count
        if self._counted:  # The library moves on to its next epoch, but the last batches are not handed out yet.
            self._recent = {at: Frozen(adapter.state(at - first)) for at in range(max(first + 1, count - 2), count)}
        state = adapter.state_between_epochs()
        source.between = None if state is None else Frozen(state)

    def place(self, mark: _Mark) -> State:
        count, first = mark.batches, self.mark.anchored
        if count == self._length:
            mark = _Mark(count, count, None, is_end=True)
        elif self._counted and count > first:
            mark = _Mark(count, count, self._recent.get(count) or Frozen(self._source.adapter.state(count - first)))
        return {"samples": None, "mark": tuple(mark), "tape": self._tape.since(mark.anchored)}

    def close(self) -> None:
        self._items.close()
