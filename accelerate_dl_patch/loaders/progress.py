"""Where a loader is. The loaders that `skip_first_batches` returns share this with their original."""

from dataclasses import replace
from typing import Any

from ..checkpoint.position import Position
from ..messages import warn_once
from .epoch import Epoch, Plan


class Progress:
    def __init__(self, iteration: int) -> None:
        self.iteration = iteration  # the epoch that the next pass will be
        self.loaded: Position | None = None  # kept until a pass gets beyond it, or another epoch begins
        self.continues = False  # whether plain iteration starts at `loaded`, which is otherwise a bookmark
        self.open: list[Epoch] = []
        self.latest: Epoch | None = None  # the pass that last handed out a batch

    def __reduce__(self) -> tuple[Any, ...]:
        return Progress, (self.iteration,), {"loaded": self.loaded, "continues": self.continues}

    def load(self, position: Position, continues: bool) -> None:
        self.loaded, self.continues, self.latest = position, continues, None
        self.iteration = position.next_epoch

    def leaves_nothing(self, first_step: int | None) -> bool:
        """Whether a script that saved on an epoch's last batch is now asking for the rest of that epoch."""
        loaded = self.loaded
        if loaded is None or not loaded.finished:
            return False
        if self.iteration == loaded.epoch:
            return self.continues if first_step is None else first_step >= loaded.step
        return self.iteration == loaded.next_epoch and first_step == loaded.step > 0

    def plan(self, first_step: int | None, layout: dict[str, Any], endless: bool) -> Plan:
        """How to reach `first_step`; None asks for plain iteration. An `endless` source ignores epochs."""
        loaded, continues, self.continues = self.loaded, self.continues, False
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

    def close(self, epoch: Epoch) -> None:
        self.open.remove(epoch)
        if self.latest is epoch and self.open and self.open[-1].number == epoch.number:  # a look from inside that one
            self.latest = self.open[-1]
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
