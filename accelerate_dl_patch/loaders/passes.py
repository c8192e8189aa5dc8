"""One pass over a loader, which is one `for` loop of the script: getting to its first step, and counting from there.

A resumed pass repeats some of the saved run's reading, at least the batch that was read ahead. It does that inside an
`rng.Timeline`, so that the model's random draws go on as if nothing had happened.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from ..batches import fingerprint
from ..checkpoint.decide import Resume
from ..checkpoint.position import InEpoch, Position
from ..messages import inform, inform_of_resume, warn_inexact, warn_of_symptom
from ..ranks.feed import Feed, Step
from ..sources.contract import ContinuingReader, OpenRequest, PassFacts, Reader, Source
from ..sources.epochs import Reach
from ..state import rng
from .sites import Opener


class StandIns(NamedTuple):
    """For `stand_ins.py`."""

    number: int  # of batches that the script may skip by itself
    window: int  # batches that it takes before it trains on them
    fills_window: bool  # whether they are due even if the epoch ends inside the first window
    end: int | None = None  # the step at which the script breaks off its epochs


@dataclass(frozen=True)
class Plan:
    """How a pass gets to its first step."""

    first_step: int = 0
    resume: Resume | None = None  # if the pass began in an earlier run
    seek: bool = False  # whether to go to that position; if not, only its order is kept
    goes_on: bool = False  # whether it is a new pass, which only picks up the data there
    replay: int = 0  # steps that this rank reads on its own, in place of a seek
    advance: int = 0  # steps that all ranks pass over from there
    is_skip: bool = False  # whether `skip_first_batches` has asked for `first_step`
    follows_load: bool = False  # whether the loader is armed with a position
    is_loop: bool = False  # whether this is known to be the loop that the saved run trained in
    is_prelude: bool = False  # whether it is known to be one that the saved run made before its epochs
    stand_ins: StandIns | None = None
    epochs_behind: int = 0  # the epochs that the same loop of the script has to cover after this one
    is_filler: bool = False  # whether it only makes up the number of batches that the script insists on
    has_own_workers: bool = False  # as the new loader has that stock's `skip_first_batches` returns

    @classmethod
    def from_top(cls, asked: int | None) -> "Plan":
        """`asked` is None for plain iteration."""
        return cls(asked or 0, advance=asked or 0, is_skip=asked is not None)

    @property
    def position(self) -> Position | None:
        return None if self.resume is None else self.resume.position


class Pass:
    def __init__(self, epoch: int, source: Source, feed: Feed, plan: Plan, opener: Opener, reach: Reach) -> None:
        self.opener = opener
        self.epoch = epoch
        self.feed = feed
        self.plan = plan
        self.step = plan.first_step
        self.finished = False  # whether the epoch's last batch has been handed out
        self.exhausted = False  # whether the script has asked for one more after that
        self.closed = False
        self.valid_fraction: float | None = None  # `Item.valid_fraction` of the latest batch
        self.last_rows: int | None = None
        self.trained_step: int | None = None  # the latest step that the script was seen to train on
        self.first_used_step: int | None = None  # on trial, the first one that it has built a graph on
        self.updated_step: int | None = None  # the latest one after which an optimizer stepped
        self.is_training_loop = False
        self.number = 0  # among its loader's passes that were trained on
        self.on_first_training: Callable[[Pass], None] | None = None
        self.is_nested = False  # in a pass over another loader
        self.follows_steps = 0  # of the whole pass just before it, if that was over a loader that is prepared earlier
        self._source = source
        position = plan.position
        self._saved = None if position is None else position.in_epoch
        self._reach = reach
        self._has_own_workers = self._saved.has_own_workers if self._saved else plan.has_own_workers
        self._rng = self._saved.rng if self._saved else rng.capture()
        self._replay = rng.Timeline(self._rng) if self._saved or plan.replay else None
        # Up to this step the earlier run has done the reading, and has paid for it in random draws.
        repeats_saved_steps = self._saved is not None and not plan.seek
        self.replay_until = position.step if position and repeats_saved_steps else 0
        self.nested_epochs = position.nested_epochs if position else 0
        feed.rebalanced = position.rebalanced if position and plan.seek else False

    @property
    def handed_out(self) -> int:
        return self.step - self.plan.first_step

    @property
    def reader(self) -> Reader | None:
        return self.feed.lookahead.reader

    def start(self, common_seed: Callable[[int], int] | None) -> None:
        plan = self.plan
        ahead = self.feed.lookahead
        is_new_pass = plan.position is None or plan.position.epoch != self.epoch or plan.goes_on
        with self._replay.active() if self._replay else nullcontext():
            if ahead.reader is None:
                ahead.open(lambda: self._open(common_seed))
            if is_new_pass and isinstance(ahead.reader, ContinuingReader):
                ahead.reader.begin_pass(ahead.cursor)
            self._reach_first_step()
        has_skipped_the_replay = self.replay_until > 0 and plan.first_step >= self.replay_until
        if self._saved and (plan.seek or has_skipped_the_replay):
            self._catch_up(precisely=plan.seek and not plan.advance)
        if (plan.first_step or plan.seek) and ahead.error is None:
            self._announce()
        if plan.position is not None and not plan.position.trains:  # Else this may be a mere peek.
            self.warn_of_lost_order()
        self.feed.ready()

    def warn_of_lost_order(self) -> None:
        if self.reader is not None and self.reader.facts.has_lost_the_order:
            warn_inexact(
                "This epoch began with other ranks, workers or batch sizes, so reading it from its top does not lead "
                "to the checkpoint's position, and samples are lost or repeated. Give skip_first_batches the "
                "checkpoint's step."
            )

    def _open(self, common_seed: Callable[[int], int] | None) -> Reader | None:
        saved = self._saved if self._saved and self._saved.cursor else None
        request = OpenRequest(
            epoch=self.epoch,
            read_ahead=self.feed.read_ahead,
            reads=self.feed.reads,
            resume=self.plan.resume if saved else None,
            start=saved and saved.start,
            cursor=saved and saved.cursor,
            seek=self.plan.seek,
            common_seed=common_seed,
            reach=self._reach,
            has_own_workers=self._has_own_workers,
        )
        return self._source.open(request)

    def _reach_first_step(self) -> None:
        plan = self.plan
        saved = self._saved
        resume = plan.resume if plan.seek else None
        if saved and saved.padding:
            self.feed.restore_padding(saved.padding)
        if plan.replay:
            self.feed.replay_alone(plan.replay)
        if plan.advance:
            self.feed.skip(plan.advance, self._source.traits.seeks)
        elif saved and resume and resume.exact:
            self.feed.lookahead.fill(max(saved.ahead, 1) if resume.position.step else saved.ahead)
            # An earlier pass may have moved the source on. Only one that was seen not to train has lost anything.
            if resume.position.trains or not self.feed.lookahead.has_taken:
                self._compare_next_batch(saved.next_batch)
        elif plan.seek:
            self.feed.lookahead.fill(1)

    def _compare_next_batch(self, wanted: int | None) -> None:
        ahead = self.feed.lookahead
        found = fingerprint(ahead.items[0].batch) if ahead.items else None
        if wanted is not None and ahead.error is None and found != wanted:
            warn_of_symptom(
                "The first batch after the resume differs from the one that the saved run had read next. The data has "
                "changed, or the pipeline has state that no checkpoint sees, such as an unseeded generator or an "
                "incomplete state_dict(). `python -m accelerate_dl_patch verify` shows which field differs."
            )

    def _catch_up(self, precisely: bool) -> None:
        if self.reader is not None and self._saved and self.plan.resume:
            self.reader.caught_up(precisely and self.plan.resume.exact and self._saved.is_latest)

    def _announce(self) -> None:
        plan = self.plan
        has_read_through = self.feed.lookahead.has_taken
        facts = PassFacts() if self.reader is None else self.reader.facts
        if facts.replays or (has_read_through and not plan.seek):
            how = "replayed from the top of the epoch"
        elif has_read_through:
            how = f"the loader seeks, then reads past {plan.advance} steps"
        else:
            how = "the loader seeks straight there"
        if plan.seek and facts.seeking_note:
            how = f"{how}; {facts.seeking_note}"
        if plan.resume is None:
            inform(f"Skipping to step {plan.first_step}: {how}.")
        else:
            inform_of_resume(f"Resuming at epoch {self.epoch}, step {plan.first_step}: {how}.")

    def replay_step(self) -> Step | None:
        """A step that the saved run has taken already, for a script that skips by `continue`."""
        assert self._replay is not None
        with self._replay.active():
            step = self.feed.step()
        if self.step + 1 == self.replay_until and not self._source.traits.continues_after_break:
            self._catch_up(precisely=True)
        return step

    def position_later(self) -> Callable[[], Position]:
        """Remember this moment cheaply. The result gives its position, now or a few steps later."""
        step = self.step
        finished = self.finished
        closed = self.closed
        rebalanced = self.feed.rebalanced
        needs_others = self.feed.needs_others()
        ahead = self.feed.lookahead
        reader = ahead.reader
        cursor = ahead.cursor if reader else None
        reads = ahead.reads

        def position() -> Position:
            is_latest = self.step == step
            start, completed = reader.complete(cursor) if reader else (None, None)
            in_epoch = InEpoch(
                rng=self._rng,
                closed=closed,
                start=start,
                cursor=completed,
                ahead=reads,
                next_batch=fingerprint(ahead.items[0].batch) if ahead.items and is_latest else None,
                padding=self.feed.padding(),
                is_latest=is_latest,
                has_own_workers=self._has_own_workers,
            )
            samples = completed.samples if completed else None
            return Position(
                self.epoch, step, finished, samples, in_epoch=in_epoch, rebalanced=rebalanced, needs_others=needs_others
            )

        return position
