"""Where a loader is. The loaders that `skip_first_batches` returns share this with their original."""

from dataclasses import replace
from itertools import count
from typing import Any
from weakref import WeakSet

from ..checkpoint.position import Position
from ..messages import warn_once
from .epoch import Epoch, Plan

_everyones: "WeakSet[Progress]" = WeakSet()
_clock = count()


class Progress:
    def __init__(self, iteration: int) -> None:
        self.iteration = iteration  # the epoch that the next pass will be
        self.loaded: Position | None = None  # kept until a pass gets beyond it, or another epoch begins
        self.continues = False  # whether plain iteration starts at `loaded`, which is otherwise a bookmark
        self.open: list[Epoch] = []
        self.latest: Epoch | None = None  # the pass that last handed out a batch
        self._made_at = self._closed_at = next(_clock)
        _everyones.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Progress, (self.iteration,), {"loaded": self.loaded, "continues": self.continues}

    def load(self, position: Position, continues: bool) -> None:
        self.loaded, self.continues, self.latest = position, continues, None
        self.iteration = position.next_epoch
        self.open = []  # A loop that rolls back from the inside has no more say.

    def forget_look(self) -> None:
        """The script is about to begin the same epoch, so a loop that it has left after one batch was only a look."""
        left = self.latest
        if left is None or not left.closed or left.finished or left.number != self.iteration:
            return
        if left.step == 1 or self.loaded is not None:  # `close` keeps a loaded position only after a look.
            self.latest = None

    def take_empty_rest(self, first_step: int | None) -> bool:
        """Whether a script that saved on an epoch's last batch is now asking for the rest of that epoch."""
        loaded = self.loaded
        if loaded is None or not loaded.finished:
            return False
        if first_step is None and loaded.under_way and loaded.under_way["closed"]:
            self.loaded = None  # That loop was over, so this is a new one, whatever its number.
            return False
        if self.iteration == loaded.epoch:
            empty = self.continues if first_step is None else first_step >= loaded.step
        else:
            empty = self.iteration == loaded.next_epoch and first_step == loaded.step > 0
        if empty:
            self.iteration, self.continues = loaded.next_epoch, False
        return empty

    def resumable_pass(self, endless: bool, inside_a_loop: bool) -> Epoch | None:
        """The pass that a checkpoint should describe; None if the next one will start from the top."""
        epoch = self.latest
        if epoch is None or endless or epoch in self.open:
            return epoch
        if epoch.finished or self.iteration != epoch.number:
            return epoch if self.iteration in (epoch.number, epoch.number + epoch.finished) else None
        # A loop that was left early is training that was stopped in order to save, or a capped evaluation.
        if inside_a_loop:
            return None
        if any(self._follows_epoch_of(other) for other in _everyones):
            warn_once(
                "A loop that was left by break after an earlier-prepared loader's whole epoch counts as evaluation, "
                "and starts over after a resume. To keep its position, save before the break."
            )
            return None
        return epoch

    def _follows_epoch_of(self, other: "Progress") -> bool:
        mine, theirs = self.latest, other.latest
        if mine is None or theirs is None or not theirs.finished or theirs.step < mine.step:
            return False
        return other._made_at < self._made_at < other._closed_at < self._closed_at

    def plan(self, first_step: int | None, layout: dict[str, Any], endless: bool) -> Plan:
        """How to reach `first_step`; None asks for plain iteration. An `endless` source ignores epochs."""
        loaded, continues = self.loaded, self.continues
        if loaded is not None and loaded.layout is None:  # Stock does not store the epoch.
            self.loaded, loaded = None, replace(loaded, epoch=self.iteration)
        if loaded is not None and loaded.epoch != self.iteration:
            self.loaded = None
            if endless and not loaded.finished and loaded.under_way:
                return Plan(first_step or 0, loaded, seek=True, advance=first_step or 0)
            if self.iteration < loaded.epoch:
                warn_once(
                    f"The checkpoint is in epoch {loaded.epoch}, but set_epoch({self.iteration}) was called, so its "
                    f"position is dropped. To resume, start the loop over epochs at loader.iteration."
                )
            loaded = None
        if first_step is None:
            first_step = loaded.step if loaded and continues else 0
        if loaded is None or loaded.under_way is None:
            return Plan(first_step, advance=first_step)
        exact = not loaded.differences(layout)
        if loaded.is_resized(layout) and first_step and first_step in _steps_when_resized(loaded, layout):
            return Plan(first_step, loaded, seek=True, exact=False)
        if first_step >= loaded.step:
            return Plan(first_step, loaded, seek=True, advance=first_step - loaded.step, exact=exact)
        return Plan(first_step, loaded, advance=first_step, exact=exact)

    def advance(self, epoch: Epoch) -> None:
        if epoch.step and epoch in self.open:
            self.latest = epoch

    def close(self, epoch: Epoch) -> None:
        epoch.closed = True
        if epoch not in self.open:
            return
        self.open.remove(epoch)
        self._closed_at = next(_clock)
        if epoch.finished and self.iteration == epoch.number:
            self.iteration += 1
        # Back to the loop around this one, unless that is only an iterator left over from a look at one batch.
        if self.latest is epoch and self.open and (self.open[-1].step > 1 or epoch.step <= 1):
            outer = self.open[-1]
            self.latest = outer if not outer.finished or outer.number == epoch.number else epoch
        # A look at one batch leaves the position to the real loop.
        if self.loaded is not None and (epoch.finished or epoch.step > self.loaded.step + 1):
            self.loaded = None


def samples_per_step(layout: dict[str, Any]) -> int | None:
    """Over all ranks; None if batches have no fixed size."""
    if layout["batch_size"] is None:
        return None
    return layout["batch_size"] * (1 if layout["mode"] == "dispatched" and layout["split_batches"] else layout["world"])


def _steps_when_resized(position: Position, layout: dict[str, Any]) -> tuple[int, ...]:
    """A script may convert its own step count to the new batch size."""
    assert position.layout is not None
    before, now = samples_per_step(position.layout), samples_per_step(layout)
    if not before or not now:
        return ()
    samples = position.step * before
    return samples // now, -(-samples // now)
