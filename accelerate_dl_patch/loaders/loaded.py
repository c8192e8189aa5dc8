"""A position that has been loaded, and the plan of each kind of pass from it. `resume.py` has the tables."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from accelerate.state import GradientState

from ..checkpoint.decide import Outcome, Resume
from ..checkpoint.layout import Layout
from ..checkpoint.position import Totals
from ..ranks.peers import ENTER_THE_LOOP
from ..ranks.rendezvous import Call, script_rendezvous
from ..settings import settings
from ..sources.contract import Source
from . import sites
from .counts import SkipClaim, claims_for, converted, estimated_totals
from .observer import MOST_WINDOW
from .passes import Pass, Plan, StandIns
from .sites import Opener


class Loaded:
    def __init__(self, resume: Resume, source: Source, layout: Layout, registered: Collection[Any]) -> None:
        """The objects in `registered` restore themselves."""
        position = resume.position
        self.resume = resume
        self.position = position
        self.source = source
        self._registered = registered
        self._layout = layout
        before = resume.resized_from and resume.resized_from.samples_per_step
        self._scale = before / layout.samples_per_step if before and layout.samples_per_step else 1
        accumulation = getattr(GradientState(), "num_steps", 1) or 1
        self.totals = position.loop.totals or (
            estimated_totals(position, accumulation) if position.trains else Totals()
        )
        self._claims = claims_for(position, self.totals, accumulation, self._scale)

        self.step = position.step  # as the script counts it
        self._untrained = position.untrained if position.is_mid_epoch and self._scale == 1 else 0
        self._is_overridden = False
        self.is_stateful = resume.is_stateful
        # Whatever the script calls its next pass, such a source goes on at the position.
        self.ignores_epochs = (
            source.traits.continues_after_break and position.in_epoch is not None and not position.finished
        )
        is_left_behind = position.is_left_behind and not resume.is_stateful
        self.is_for_skips_only = position.capped or is_left_behind  # If so, a plain loop begins the next epoch.
        self.skips_by_hand: bool | None = None  # of the next pass, if a caller knows that it is the training loop
        self.window = position.window
        if self.window == self.totals.accumulation > 1:  # The script takes all of an update's batches at once.
            self.window = max(self.window, min(accumulation, self.step))
        # The first loader of an epoch does not go on counting from that of the epoch before.
        self._first_epoch = 0 if position.loop.is_rebuilt and position.finished else position.next_epoch
        self.epoch = self._first_epoch  # that the script is about to begin
        self.is_epoch_named = False  # whether the script has said that
        self.epochs_behind = 0  # by how many the script's own count is further on
        self._has_skipped_an_epoch = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_registered": ()}

    def restore_source(self, is_new_load: bool) -> None:
        self.source.restore(self.resume, self._registered, is_new_load)

    def override_step(self, step: int | None, window: int | None) -> None:
        """For a caller that knows its place: it calls the position `step`, and means every count as it says it."""
        self.step = self.step if step is None else step
        self.window = window or self.window
        self._untrained = 0
        self._is_overridden = True
        self._claims = set()
        self.is_for_skips_only = False

    @property
    def counts(self) -> set[int]:
        """The saved step itself, before and after a resize."""
        return {self.step} if self._is_overridden else converted(self.step, self._scale)

    # What kind of pass it is

    def is_training_loop(self, opener: Opener) -> bool:
        if self.skips_by_hand is not None:
            return True
        known = self.position.loop.sites
        return not self._is_overridden and any(sites.is_at(stack, site) for stack in opener for site in known)

    def note_claim(self, asked: int | None, is_loop: bool) -> None:
        """A script that has miscounted its step may have miscounted its epoch with it."""
        position = self.position
        if self.is_epoch_named:
            is_claim = asked is not None or (is_loop and self.epoch > position.next_epoch)
            is_saved_epoch = self.epoch in (position.epoch, position.next_epoch)
            if is_claim and not is_saved_epoch and SkipClaim(self.epoch, asked or 0) in self._claims:
                self.epochs_behind = max(self.epoch - position.next_epoch, 0)
                self.epoch = position.next_epoch
        elif asked is not None and not self._is_right(asked):
            epochs = [claim.epoch for claim in self._claims if claim.skipped == asked]
            believed = min((epoch for epoch in epochs if epoch >= position.epoch), default=0)
            self.epochs_behind = max(believed - position.next_epoch, 0)

    def _is_right(self, asked: int) -> bool:
        handed_out = self.step + self.position.given_back
        return asked in self.counts or self.step - self._untrained <= asked <= handed_out

    def note_skipped_epoch(self) -> None:
        """The training loop has gone through one by `continue`."""
        self._has_skipped_an_epoch = True
        self.epoch = self._first_epoch

    def _means_the_position(self, asked: int) -> bool:
        is_other_epoch = self.epoch not in (self.position.epoch, self._first_epoch, self.position.next_epoch)
        if is_other_epoch and not self.ignores_epochs:
            return False
        is_trusted = settings.trust_checkpoint or self.resume.outcome is Outcome.RESTART
        return is_trusted or asked in self.counts or any(claim.skipped == asked for claim in self._claims)

    def is_rest_of_finished_epoch(self, asked: int | None, is_loop: bool) -> bool:
        """Whether a script that saved on an epoch's last batch is now asking for the rest of that epoch."""
        position = self.position
        if not position.finished:
            return False
        names_that_epoch = self.epoch == position.epoch != self._first_epoch
        if asked is None:
            # One that counts its way through all epochs by `continue` needs every batch, and starts in the first.
            may_count = position.epoch == 0 or self._has_skipped_an_epoch
            goes_on_by_itself = self.is_stateful or (is_loop and not may_count)
            was_over = position.in_epoch is not None and position.in_epoch.closed
            return names_that_epoch and goes_on_by_itself and not was_over
        epochs = {claim.epoch for claim in self._claims if claim.skipped == asked}
        if names_that_epoch:
            return asked >= position.step or position.epoch in epochs or settings.trust_checkpoint
        if self.epoch not in (self._first_epoch, position.next_epoch) or not asked:
            return False
        if settings.trust_checkpoint and not epochs:
            return asked >= position.step / 2
        cannot_mean_the_next = asked > position.step or len(epochs) == 1
        return asked == position.step or (position.epoch in epochs and cannot_mean_the_next)

    # Plans

    def plan(self, asked: int | None, is_loop: bool) -> Plan:
        position = self.position
        is_saved_epoch = self.epoch == position.epoch or position.layout is None  # Stock does not store the epoch.
        is_rebuilt_for_the_next = position.finished and self.epoch == self._first_epoch
        if not is_saved_epoch or is_rebuilt_for_the_next:
            return self._new_pass(0 if asked and self._means_the_position(asked) else asked)
        if asked is not None:
            return replace(self._skip(asked), is_skip=True)
        was_over = position.finished and not position.was_inside_loop
        if self.is_for_skips_only or was_over:
            return self._new_pass(None)
        if self.skips_by_hand is not None and self._any_rank_needs_the_top():
            return Plan(self.step, self.resume)  # The top of its sampler or stream is the position now.
        if self.is_stateful:
            stand_ins = self._stand_ins(self.step, fills_window=bool(self.skips_by_hand))
            return replace(self._at(self.step), stand_ins=stand_ins if is_loop else None)
        target = self.step - self._untrained
        stand_ins = self._stand_ins(target, fills_window=True)
        if not is_loop or stand_ins is None or self._any_rank_needs_the_top():
            return self._at(0)
        return replace(self._at(target), stand_ins=stand_ins._replace(end=position.loop.cap))

    def _new_pass(self, asked: int | None) -> Plan:
        plan = Plan.from_top(asked)
        return replace(plan, resume=self.resume, seek=True, goes_on=True) if self.ignores_epochs else plan

    def is_overridden_by_script(self) -> bool:
        return self.position.is_mid_epoch and self.source.is_overridden_by_script(self.position.in_epoch)

    def _any_rank_needs_the_top(self) -> bool:
        """Whether the script has told the sampler or the stream where to start, or keeps the pass to repeat it.

        On several ranks this is a meeting.
        """
        own = self.is_overridden_by_script() or sites.is_cached_by_cycle()
        rendezvous = script_rendezvous()
        if rendezvous is None:
            return own
        # Ranks that began at different steps would hang. One that does not come has not recognised the loop.
        met = rendezvous.invite(Call("the training loop", ENTER_THE_LOOP), own)
        return met is None or any(met.result)

    def _skip(self, asked: int) -> Plan:
        target = self.step - self._untrained
        if self._is_right(asked) or not self._means_the_position(asked):
            return self._at(asked)
        # It may be right after all, for a script that drops the rest by itself.
        return replace(self._at(target), stand_ins=self._stand_ins(target, fills_window=False, skipped=asked))

    def _stand_ins(self, target: int, fills_window: bool, skipped: int = 0) -> StandIns | None:
        count = max(self.counts) - (self.step - target) - skipped
        can_tell = 0 < self.window <= min(count, MOST_WINDOW)
        is_wanted = self.position.is_mid_epoch and self.skips_by_hand is not False
        return StandIns(count, self.window, fills_window) if can_tell and is_wanted else None

    def _at(self, step: int) -> Plan:
        """A pass over the saved epoch that begins at `step`."""
        resume = self.resume
        position = self.position
        beyond = self._steps_beyond(step)
        if beyond >= 0 and position.in_epoch is not None:
            return Plan(step, resume, seek=True, advance=beyond)
        if beyond >= 0 and resume.outcome is Outcome.REPLAY and not position.rebalanced:
            return Plan(step, resume, replay=position.step, advance=beyond)
        return Plan(step, resume, advance=step)

    def _steps_beyond(self, step: int) -> int:
        return 0 if step in self.counts else step - self.step

    def plan_after_skipping(self, current: Pass, skipped: int) -> Plan | None:
        """For a script that has passed over `skipped` batches by itself, if its pass is now in the wrong place."""
        position = self.position
        is_count_comparable = self._scale == 1 and not self._is_overridden
        is_in_saved_epoch = position.is_mid_epoch and self.epoch == position.epoch
        can_move = bool(position.loop.sites) and not self.source.traits.continues_after_break
        if not (is_count_comparable and is_in_saved_epoch and can_move):
            return None
        target = self.step - self._untrained
        is_meant = skipped > 0 and any(claim.skipped == skipped for claim in self._claims)
        if current.plan.is_loop:
            return self._plan_after_continue(current, skipped, target, is_meant)

        # It has skipped with `next`, and only now comes to its training loop.
        is_same_epoch = current.epoch == self.epoch
        began_at_the_top = not self.is_stateful
        if is_same_epoch and began_at_the_top and target <= current.step <= self.step:
            return None
        falls_short = began_at_the_top and skipped < target
        is_wrong = is_meant or falls_short or not is_same_epoch
        if not (is_wrong and self.is_training_loop(Opener(current.opener.iter, sites.here()))):
            return None
        return None if self._any_rank_needs_the_top() else self._at(target)

    def _plan_after_continue(self, current: Pass, skipped: int, target: int, is_meant: bool) -> Plan | None:
        """The training loop has skipped more batches than the position has. `is_meant` if that is a known miscount."""
        if skipped <= self.step or not self.source.traits.seeks:  # Without seeks, each move would read the epoch again.
            return None
        if current.plan.first_step != target:
            return self._at(target) if is_meant else None
        if is_meant and current.step > target:
            return self._at(target)
        is_passing_by = current.step < skipped and current.handed_out == self.window
        return self._at(skipped) if is_passing_by else None

    def steps_left_out_by(self, asked: int) -> int:
        """How many of the epoch's steps `skip_first_batches` leaves out, for its `len`."""
        position = self.position
        if position.finished:
            is_next = not self.is_rest_of_finished_epoch(asked, is_loop=False) and self._means_the_position(asked)
            return 0 if is_next else asked
        step = self._skip(asked).first_step
        beyond = self._steps_beyond(step)
        is_converted = self._scale != 1 and step > 0 and beyond >= 0
        if not (is_converted and position.samples and self._layout.samples_per_step):
            return step
        return position.samples // self._layout.samples_per_step + beyond
