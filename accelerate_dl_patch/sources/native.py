"""A loader of another library, iterated as it is and positioned through its adapter."""

from collections.abc import Generator
from typing import Any, NamedTuple

from ..errors import CheckpointError
from ..messages import replaying, warn_once
from ..state import rng
from ..state.frozen import Frozen
from .base import REPLAY_ADVICE, TAPE_MEMORY, Cursor, Item, Source, State, only_next, started
from .history import History, Pass
from .libraries import LoaderAdapter


class NativeSource(Source):
    def __init__(self, adapter: LoaderAdapter) -> None:
        self.adapter, self.loader, self.continues = adapter, adapter.loader, adapter.continues
        self.history = History(adapter)
        self._settings = adapter.pipeline_settings()
        self._inherited = False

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
            "settings": self._settings,
        }

    def set_epoch(self, epoch: int, asked: bool = True) -> None:
        loader = self.loader
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        elif type(self.adapter) is LoaderAdapter and hasattr(loader, "dataset"):  # Libraries count for themselves.
            super().set_epoch(epoch)

    def open(self, epoch: int, read_ahead: int, start: State | None, place: State | None, seek: bool) -> Cursor:
        origin = start.get("origin", ()) if start else ()
        goal = _Mark(*(place["mark"] if place and seek else origin))
        tape = rng.Tape(TAPE_MEMORY * 2 + read_ahead, place["tape"] if place and place["exact"] else ())
        if start is not None and goal.is_end:  # This rank ran dry before the others. `inherit` has set the next pass.
            return _NativeCursor(self, start, goal, tape, Pass(epoch))
        restore, start = start is not None or self._inherited, start or self.carry()
        self._inherited = False
        launch = self.history.retrace(start, goal.anchor, epoch, self.set_epoch) if restore else None
        return _NativeCursor(self, start, goal, tape, self.history.begin(start, epoch), launch)

    def carry(self) -> State:
        loaded = self.adapter.loaded_state() if self.history.is_blank and not self._inherited else None
        return self.history.capture() | ({} if loaded is None else {"between": Frozen(loaded)})

    def inherit(self, carry: State, exact: bool) -> None:
        self.history.adopt(carry)
        self._inherited = True

    def load_own(self, state: Any) -> None:
        """Take a state that the library has made."""
        between = Frozen(state)
        self.adapter.restore(state)
        self.history.adopt(self.history.capture() | {"between": between, "passes": ()})
        self._inherited = False


class _Mark(NamedTuple):
    batches: int = 0
    anchored: int = 0  # batches read when `anchor` was taken
    anchor: Frozen | None = None
    is_end: bool = False


class _NativeCursor(Cursor):
    def __init__(
        self,
        source: NativeSource,
        start: State,
        goal: _Mark,
        tape: rng.Tape,
        record: Pass,
        launch: rng.RngState | None = None,
    ) -> None:
        self.start, self.mark, self._source, self._tape = start, goal, source, tape
        self.replays = goal.batches > 0 and not source.seekable and not goal.is_end
        self._counted = source.seekable and source.adapter.snapshot_every is None
        self._length = goal.batches if goal.is_end else None
        self._record, self._launch = record, launch
        self._recent: dict[int, Frozen] = {}
        self.items = self._read(*goal)

    def _read(self, goal: int, anchored: int, anchor: Frozen | None, is_end: bool) -> Generator[Item, None, None]:
        if is_end:
            return
        adapter, history, run, end = self._source.adapter, self._source.history, self._tape.run, object()
        every = adapter.snapshot_every if self._source.seekable else None
        first = count = anchored
        if self._launch is None:
            batches = only_next(adapter.iterate())
        else:
            with rng.Rerun(self._launch).active():
                batches = started(only_next(adapter.iterate()))
        if self.replays:
            warn_once(REPLAY_ADVICE)
        for _ in replaying(goal - count, "batch") if self.replays else range(goal - count):
            if run(count, next, batches, end) is end:
                raise CheckpointError(
                    f"The loader ended after {count} batches, but the checkpoint was taken after {goal}. "
                    "Resume with the data that it was taken on."
                )
            count += 1
        candidate: tuple[int, Frozen] | None = None
        record = self._record
        record.anchor, record.reads = anchor, count - anchored
        if not count and history.needs_state_at_top and (state := adapter.state(0)) is not None:
            record.anchor = Frozen(state)
        while (batch := run(count, next, batches, end)) is not end:
            count += 1
            # Before a newer state is taken, because one from the last batch may mean anything.
            record.anchor, record.reads = anchor or record.anchor, count - anchored
            due = every and candidate is None and (anchor is None or count - anchored >= every)
            if due and (state := adapter.state(count - first)) is not None:
                candidate = count, Frozen(state)
            if candidate is not None and adapter.can_rely_on_state():
                (anchored, anchor), candidate = candidate, None
            yield Item(batch, None, None, (count, anchored, anchor))
        self._length = count
        if self._counted:  # The library moves on to its next epoch, but the last batches are not handed out yet.
            self._recent = {at: Frozen(adapter.state(at - first)) for at in range(max(first + 1, count - 2), count)}
        history.finish(record)

    def place(self, mark: Any) -> State:
        mark = _Mark(*mark)
        count, first = mark.batches, self.mark.anchored
        if count == self._length:
            mark = _Mark(count, count, None, is_end=True)
        elif self._counted and count > first:
            mark = _Mark(count, count, self._recent.get(count) or Frozen(self._source.adapter.state(count - first)))
        return {"samples": None, "mark": tuple(mark), "tape": self._tape.since(mark.anchored)}

    def begin_pass(self, mark: Any) -> None:
        if _Mark(*mark).batches:
            self.start = {**self.start, "origin": self.place(mark)["mark"]}

    def caught_up(self) -> None:
        self._source.history.caught_up()
