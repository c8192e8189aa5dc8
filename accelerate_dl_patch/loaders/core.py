"""The part of a prepared loader that the rest of the patch works with: its source, and where it is.

A loader passes unknown attributes on to the `DataLoader` inside, and scripts rely on that. So all of this sits behind
one attribute of the loader, `patch_core`, which is not public API.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from ..checkpoint import stock, stored
from ..checkpoint.decide import Outcome, Request, Resume, decide
from ..checkpoint.files import LoaderStep
from ..checkpoint.layout import Layout
from ..checkpoint.losses import warn_of_losses
from ..checkpoint.position import Position, Saved
from ..errors import CheckpointError, IncompatibleError
from ..messages import inform, warn_inexact
from ..ranks import bad_samples
from ..ranks.metrics import RealRows
from ..settings import settings
from ..sources.adapted.source import AdaptedSource
from ..sources.bad_samples import tally
from ..sources.contract import Source
from .detours import detour
from .in_flight import Moment
from .loaded import Loaded
from .observer import note_compiled_training, watch_optimizers
from .passes import Pass
from .progress import Progress
from .resume import Resumer
from .spread import Spread


class LoaderCore:
    source: Source

    def __init__(self, spread: Spread, iteration: int) -> None:
        self.spread = spread
        self.progress = Progress(iteration)
        self.resumer = Resumer(self.progress)
        self.is_abandoned = False  # whether the script has been found to hold the loader no more
        self.has_been_told_an_epoch = False  # by the script
        self.wait_seconds = 0.0  # of the script, for batches
        self._to_inherit: Loaded | None = None  # from a load inside the training loop
        watch_optimizers()
        tally.exchange = bad_samples.exchange

    @property
    def layout(self) -> Layout:
        return self.spread.layout(self.source)

    # Saving

    def position_later(self) -> Callable[[], Position]:
        """The position as of now, worked out only when the result is called."""
        note_compiled_training()
        progress = self.progress
        current = progress.pass_to_save(self.source.traits.continues_after_break)
        loaded = self.resumer.loaded
        if loaded is not None and self._is_still_at(loaded, current):
            return lambda: loaded.position
        if current is None:
            self.finish_load()
            fresh = Position(self.progress.iteration, layout=self.layout, carry_over=self.source.carry_over())
            return lambda: progress.with_observations(fresh, None)
        later = current.position_later()

        def position() -> Position:
            whole = replace(later(), layout=self.layout, carry_over=self.source.carry_over())
            return progress.with_observations(whole, current)

        return position

    def _is_still_at(self, loaded: Loaded, current: Pass | None) -> bool:
        position = loaded.position
        if position.trains and not self.source.traits.continues_after_break:  # Until it trains, no pass counts.
            return loaded.epoch <= position.next_epoch
        return current is None and self.progress.iteration in (position.epoch, position.next_epoch)

    def position(self, saves_model: bool = False) -> Position:
        """With `saves_model`, the caller saves the model at this very point."""
        note_compiled_training()
        current = None if self.is_armed else self.progress.pass_in_flight(saves_model)
        position = self.position_later()() if current is None else self._position_at_moment(current)
        warn_of_losses(position)
        return position

    def _position_at_moment(self, current: Pass) -> Position:
        moment = self.progress.moments[current]
        position = moment.position()
        assert position.in_epoch is not None
        was_left_on_purpose = current.closed and not moment.has_been_interrupted
        position = replace(
            position,
            layout=self.layout,
            carry_over=self.source.carry_over(),
            in_epoch=replace(position.in_epoch, closed=was_left_on_purpose, is_latest=False),
            given_back=current.step - moment.step,
        )
        return self.progress.with_observations(position, current)

    def step_among_ranks(self, number: int, position: Position) -> LoaderStep:
        """What the other ranks' files of the same save must agree with."""
        if not self.spread.keeps_ranks_in_step() or position.trains is False:
            return LoaderStep(number, 0, 0)
        moment = self.moment_to_save()
        joint_steps = self.progress.joint_steps if moment is None else moment.joint_steps
        return LoaderStep(number, joint_steps, position.step if position.is_mid_epoch else 0)

    def moment_to_save(self) -> Moment | None:
        """If the rest of a checkpoint has to go back along with the position, as the random state does."""
        current = self.progress.pass_in_flight(saves_model=True)
        if current is None or not self.progress.is_training_visible:
            return None
        moment = self.progress.moments[current]
        return moment if not current.closed or moment.has_been_interrupted else None

    # Loading

    def decide(self, saved: Saved, rank: int, is_stateful: bool, incompatibility: str | None = None) -> Resume:
        """Changes nothing."""
        request = Request(self.layout, rank, is_stateful, settings.on_mismatch, incompatibility)
        resume = decide(saved, request)
        try:
            edits = self.source.check(resume) if resume.outcome is Outcome.SEEK else None
        except IncompatibleError as error:
            return decide(saved, replace(request, incompatibility=str(error)))
        return resume if edits is None else replace(resume, position=resume.position.for_other_batches(), edits=edits)

    def position_in(self, state: Any) -> Position:
        """From `state_dict()`, ours or stock's."""
        if stored.is_position(state):
            return stored.from_dict(state)
        if stock.is_stock_state(state):
            return stock.position_of(state, self.progress.iteration, self.layout)
        found = f"a dict with the keys {list(state)}" if hasattr(state, "keys") else type(state).__name__
        raise CheckpointError(f"load_state_dict takes what a prepared loader's state_dict() returned, not {found}.")

    def load_state_dict(self, state: Any, is_stateful: bool) -> None:
        """A single rank's state, which says nothing of the process that saved it, or one from `stored.of_ranks`."""
        if isinstance(self.source, AdaptedSource) and not stored.is_position(state):
            self.source.load_own_state(state)
            return
        detour.keep()
        states, rank = stored.ranks_in(state)
        saved = {saver: self.position_in(each) for saver, each in states.items()}
        self.resume(self.decide(saved, rank, is_stateful))

    def resume(self, resume: Resume, registered: Collection[Any] = ()) -> None:
        """Carry out what `decide` has returned."""
        position = resume.position
        tally.add(resume.bad_samples)
        loaded = Loaded(resume, self.source, self.layout, registered)
        self._to_inherit = loaded
        if not self.progress.is_in_training_loop:  # It may go on, so its sampler and dataset must not change yet.
            self.finish_load()
        self.resumer.arm(loaded)
        if resume.edits is not None:
            inform(f"The pipeline has been edited: {resume.edits}.")
        if resume.outcome is Outcome.RESTART:
            warn_inexact(
                f"The checkpoint does not fit this loader ({resume.reason}), so epoch {position.epoch} starts again."
            )
        elif resume.outcome is Outcome.CONTINUE:
            warn_inexact(
                f"The checkpoint does not fit this loader ({resume.reason}), so epoch {position.epoch} goes on after "
                f"step {position.step} of the new data. Its samples may be lost or repeated."
            )
        elif resume.outcome is Outcome.REPLAY:
            warn_inexact(
                f"In this checkpoint {resume.reason}, so the epoch is read again up to step {position.step}, and its "
                "random draws may differ. To resume at once and exactly, save on all ranks.",
                any_rank=True,
            )
        elif resume.outcome is Outcome.SEEK and resume.reason and position.trains is not False:
            warn_inexact(f"This checkpoint may not resume exactly: {resume.reason}.", any_rank=True)

    @property
    def is_armed(self) -> bool:
        """Whether a loaded position is still waiting for the training loop."""
        return self.resumer.loaded is not None

    def expect_skip(self) -> None:
        """After a load, for a caller that will ask for the position. A plain pass then starts at the top."""
        if self.resumer.loaded is not None:
            self.resumer.loaded.is_stateful = False

    def expect_training_loop(self, skips_by_hand: bool) -> None:
        """After a load, for a caller whose own pass comes next. That goes on at the position."""
        if self.resumer.loaded is not None:
            self.resumer.loaded.is_stateful = True
            self.resumer.loaded.skips_by_hand = skips_by_hand

    def override_step(self, step: int | None, window: int | None = None) -> None:
        """After a load, for a caller that knows its place. It calls the position `step`, and cannot miss it."""
        self.resumer.check = None
        if self.resumer.loaded is not None:
            self.resumer.loaded.override_step(step, window)

    def finish_load(self) -> None:
        """Give the source the carry-over of the latest load, if it has yet to get that."""
        if self._to_inherit is not None:
            self._to_inherit.restore_source(is_new_load=True)
            self._to_inherit = None

    def go_on_after_load(self, current: Pass) -> None:
        self._to_inherit = None
        self.resumer.go_on_after_load(current)

    # For `gather_for_metrics`

    def real_rows(self) -> RealRows | None:
        """None if the padding is not known."""
        current = self.progress.latest
        if current is None or not self.source.traits.knows_padding:
            return None
        if current.last_rows is None:
            return RealRows(current.valid_fraction)
        layout = self.layout
        usual = (layout.samples_per_step or 0) // layout.world
        return RealRows(current.valid_fraction, (usual, current.last_rows) if current.last_rows < usual else None)
