"""Where a pass starts after a load.

A loader is *idle* until a load *arms* it with its position (`Resumer.loaded`). It stays armed until the script trains,
and any pass until then is *on trial*.

| State    | Event                             | Method         | What follows                                        |
|----------|-----------------------------------|----------------|-----------------------------------------------------|
| any      | A load that fits                  | `arm`          | Armed                                               |
| armed    | A pass begins                     | `plan`         | On trial, at the place that the next table gives    |
| on trial | The script asks for more batches  | `plan_anew`    | The pass moves, if the script has skipped wrongly   |
| on trial | The pass ends                     | `close`        | Armed. The pass is undone (`detours.py`).           |
| on trial | The script trains                 | `_on_training` | Idle. `resume_check.py` warns of a wrong place.     |

| The pass                              | Where it starts                                            |
|---------------------------------------|------------------------------------------------------------|
| A skip whose count means the position | At the position (`counts.py`)                              |
| Any other skip                        | Where it says                                              |
| The training loop (`sites.py`)        | At the position, with stand-ins in case the script skips   |
| Any pass over a stateful loader       | At the position                                            |
| Any other pass                        | At the top of the saved epoch                              |
| One of another epoch                  | At the top of that epoch. A later one disarms the loader.  |

A source that `continues_after_break` has no top of an epoch: a new pass over it picks up the data at the position.

If the saved run was not seen to train at all, a pass that goes beyond one batch stands for the training.
"""

from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

from ..checkpoint.decide import Outcome
from ..messages import inform, script_line, warn_inexact, warn_once
from . import sites
from .detours import Rewind, detour
from .loaded import Loaded
from .observer import Training, activity
from .passes import Pass, Plan
from .progress import Progress
from .resume_check import ResumeCheck
from .sites import Opener

_resumers: "WeakSet[Resumer]" = WeakSet()  # that have had a load


class Resumer:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.loaded: Loaded | None = None  # while it is armed
        self.check: ResumeCheck | None = None
        self._set_aside: str | None = None  # why a loaded position is not used

    def __reduce__(self) -> tuple[Any, ...]:
        return Resumer, (self._progress,), {"loaded": self.loaded}

    def arm(self, loaded: Loaded) -> None:
        resume = loaded.resume
        self.loaded = self.check = self._set_aside = None
        if resume.outcome is Outcome.SET_ASIDE:
            self._set_aside = resume.reason
            return
        self.loaded = loaded
        self._progress.load(loaded.position, loaded.epoch, loaded.totals)
        _resumers.add(self)
        detour.expect(loaded.position)
        if resume.outcome is not Outcome.RESTART:
            self.check = ResumeCheck(loaded.position, loaded.counts, loaded.window)

    def go_on_after_load(self, current: Pass) -> None:
        """The script has loaded a checkpoint inside its training loop, and asks that loop for its next batch."""
        self.loaded = self.check = None
        self._progress.reopen(current)
        warn_once(
            "A checkpoint was loaded inside the training loop, and that loop has gone on. As on stock, the data goes "
            "on from where it was. To roll the data back too, leave the loop after the load and start it again."
        )

    def set_epoch(self, epoch: int) -> None:
        if self.loaded is not None:
            self.loaded.epoch = epoch
            self.loaded.is_epoch_named = True

    # Opening a pass

    def plan(self, asked: int | None, opener: Opener) -> Plan | None:
        """How a new pass begins; None if it is empty. `asked` is None for plain iteration."""
        if asked:
            self._warn_if_set_aside()
        if any(map(self._has_used_the_position, self._progress.open)):  # The new pass is nested in that one.
            self._disarm()
        loaded = self.loaded
        plan = Plan.from_top(asked) if loaded is None else self._plan_armed(loaded, asked, opener)
        if plan is None:
            return None
        if detour.is_made_by(opener, None if loaded is None else loaded.position.loop):
            _begin_detour()
        return replace(plan, is_prelude=not plan.is_loop and detour.is_prelude(opener))

    def _plan_armed(self, loaded: Loaded, asked: int | None, opener: Opener) -> Plan | None:
        progress = self._progress
        is_loop = loaded.is_training_loop(opener)
        if asked is None and not is_loop:
            is_inside_the_loop = any(each.plan.is_loop for each in progress.open)
            is_after_a_whole_pass = progress.iteration != loaded.epoch
            if is_inside_the_loop or is_after_a_whole_pass:
                return Plan(follows_load=True)

        loaded.note_claim(asked, is_loop)
        if loaded.is_rest_of_finished_epoch(asked, is_loop):
            progress.iteration = loaded.position.next_epoch
            self._disarm()
            return None
        plan = loaded.plan(asked, is_loop)
        plan = replace(plan, is_loop=is_loop, follows_load=True, epochs_behind=loaded.epochs_behind)
        if plan.resume is None and loaded.epoch > loaded.position.next_epoch:
            self._disarm()
            return plan
        may_be_the_loop = is_loop or plan.is_skip or plan.resume is not None
        if loaded.position.trains and may_be_the_loop:
            self.turn_back()
        progress.iteration = loaded.epoch
        return plan

    def is_on_trial(self) -> bool:
        loaded = self.loaded
        is_open = any(each.plan.is_loop or each.plan.resume for each in self._progress.open)
        return loaded is not None and bool(loaded.position.trains) and is_open

    def rewinder(self) -> Rewind:
        assert self.loaded is not None
        return partial(self._rewind, self.loaded)

    def _rewind(self, loaded: Loaded) -> None:
        is_still_read = self._progress.open and not loaded.position.trains
        if is_still_read or loaded.source.traits.continues_after_break:
            return
        self.loaded = loaded
        self._progress.iteration = loaded.epoch
        self._progress.latest = None
        # A source that opens in mid-epoch goes back by itself.
        if not loaded.position.is_mid_epoch or loaded.is_for_skips_only:
            loaded.restore_source(is_new_load=False)

    def begin(self, new: Pass) -> None:
        self._progress.begin(new)
        if not new.plan.is_prelude:  # Its `backward` would be for statistics.
            activity.open[new] = self._on_training
        if new.plan.is_loop and self.loaded is not None and self.loaded.is_overridden_by_script():
            self.check = None  # Its first step may be any.
        if self.check is not None:
            self.check.on_opening(new)

    # On trial

    def plan_anew(self, current: Pass, handed_out: int) -> Plan | None:
        """The script has passed over `handed_out` batches by itself, and asks for more. None if the pass can go on."""
        loaded = self.loaded
        is_running = current in self._progress.open and not current.finished
        if loaded is None or current.plan.is_skip or not is_running:
            return None
        plan = loaded.plan_after_skipping(current, handed_out)
        return plan and replace(plan, is_loop=True, follows_load=True)

    def plan_to_catch_up(self, left: Pass) -> Plan | None:
        """A script that believes itself in a later epoch will make too few loops, so this one has to go on into it."""
        is_epoch_done = left.exhausted and left.finished and self.loaded is None
        if not (is_epoch_done and left.plan.epochs_behind):
            return None
        inform(f"The script has counted too many epochs, so its loop goes on with epoch {self._progress.iteration}.")
        return Plan(epochs_behind=left.plan.epochs_behind - 1)

    def plan_to_fill_up(self, left: Pass, handed_out: int) -> Plan | None:
        """A script that takes a whole epoch's number of batches, whatever it has had, must not run out of them."""
        is_plain_loop = left.plan.is_loop and not left.plan.is_skip and left.trained_step is not None
        is_short = left.exhausted and handed_out < left.step
        if not (is_plain_loop and is_short and sites.would_crash(left.opener, sites.here())):
            return None
        warn_inexact(
            f"The resumed epoch is over, but at {script_line()} the script asks for more batches, so some are trained "
            f"on again. Begin its count at step {left.plan.first_step}, or let it end the epoch at StopIteration."
        )
        return Plan(is_filler=True)

    def turn_back(self) -> None:
        """Before a pass that may be the training loop."""
        assert self.loaded is not None
        is_beside_another = any(each.is_on_trial() for each in _resumers if each is not self)  # as in `zip`
        if not is_beside_another:
            detour.undo()
        self._progress.iteration = self.loaded.epoch
        if detour.is_inside_epoch:
            _begin_detour()

    def _on_training(self, current: Pass, training: Training) -> None:
        is_fresh = current.trained_step != current.step
        if not is_fresh and not training.is_update:
            return
        is_newest = current is self._progress.open[-1] if self._progress.open else False
        if current.trained_step is None and not (is_newest or training.is_innermost):
            return  # It is left over from a peek at the loader that is trained on.
        if current.trained_step is None:
            current.warn_of_lost_order()
            self._warn_if_before_saved_loader(current)
        if is_fresh and self.check is not None:
            self.check.on_training(current)
        self._progress.note_training(current, training)
        if current.is_training_loop and current in self._progress.open:
            detour.end()
            self._warn_if_set_aside()
        if current in self._progress.open:
            self._disarm()

    def close(self, left: Pass) -> None:
        left.closed = True
        activity.open.pop(left, None)
        progress = self._progress
        if left not in progress.open:
            return
        if self._has_used_the_position(left):
            self._disarm()
        progress.close(left)
        for check in _checks():
            check.on_close(left)
        loaded = self.loaded
        if loaded is not None and left.plan.follows_load:
            self._dismiss(left, loaded)
        # Between epochs, what the script draws on its way to the loop is part of the run, and must not be undone.
        is_known_pass = left.plan.is_prelude or left.plan.is_loop
        if is_known_pass and not activity.open and not detour.is_inside_epoch:
            detour.undo()

    def _dismiss(self, left: Pass, loaded: Loaded) -> None:
        """It has ended without training."""
        if left.plan.is_loop and left.exhausted:
            loaded.note_skipped_epoch()
        if left.plan.is_loop or left.plan.is_prelude:
            self._progress.iteration = loaded.epoch
        elif left.plan.is_skip and left.handed_out and not loaded.position.trains:
            loaded.is_for_skips_only = True

    def _has_used_the_position(self, each: Pass) -> bool:
        """Without having been seen to train."""
        loaded = self.loaded
        if loaded is None or not each.plan.follows_load:
            return False
        if not loaded.position.trains:  # A peek leaves the position to the real loop.
            steps_beyond = each.handed_out if each.plan.seek else each.step - loaded.step
            return each.exhausted or each.plan.resume is None or steps_beyond > 1
        # A script that fetches a whole window at once trains on the epoch's last one after the loop has ended.
        is_short = each.exhausted and each.handed_out < loaded.window
        is_filled_up = each.plan.stand_ins is not None and each.plan.stand_ins.fills_window
        return is_short and each.plan.first_step > 0 and not is_filled_up

    def _disarm(self) -> None:
        loaded = self.loaded
        if loaded is None:
            return
        self.loaded = None
        position = loaded.position
        if position.trains:
            detour.end()
        if loaded.epoch < position.epoch and not loaded.ignores_epochs:
            self.check = None
            warn_inexact(
                f"The checkpoint is in epoch {position.epoch}, but set_epoch({loaded.epoch}) was called, so its "
                "position is dropped. To resume, start the loop over epochs at loader.iteration."
            )
        elif not position.finished and loaded.epoch == position.epoch:
            self._progress.iteration += position.nested_epochs

    def _warn_if_before_saved_loader(self, current: Pass) -> None:
        """As in `chain(one, other)`. An empty pass is no remedy, because the script may count or average over it."""
        own = None if self.loaded is None else self.loaded.position
        was_over = own is not None and not own.is_mid_epoch and not own.was_inside_loop
        if not (was_over and current.plan.is_loop):
            return
        waiting = [each.loaded.position for each in _resumers if each.loaded and not each._progress.open]  # noqa: SLF001
        if any(each.trains and each.is_mid_epoch and each.was_inside_loop for each in waiting):
            warn_inexact(
                "The checkpoint was saved in the loop over one loader, but the script went on training on another, "
                "whose epoch was over. Its samples are trained on again. Begin with the loader that was in use."
            )

    def _warn_if_set_aside(self) -> None:
        reason = self._set_aside
        self._set_aside = None
        if reason is not None:
            warn_inexact(
                f"The checkpoint's position does not fit this loader ({reason}), so the epoch gets another order, as "
                "on stock. Its samples may be lost or repeated, and loader.iteration is not restored."
            )


def _begin_detour() -> None:
    detour.begin(lambda: [each.rewinder() for each in _resumers if each.loaded is not None])


def _checks() -> list[ResumeCheck]:
    return [each.check for each in _resumers if each.check is not None]
