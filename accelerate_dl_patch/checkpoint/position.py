"""The position of the last batch that a loader handed out.

A loader reads ahead, and its workers further still, but a position always describes what the script has been given.
It is plain data: `stored.py` turns it into what a checkpoint holds, and `decide.py` decides what loading it means.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..state.rng import RngState
from .layout import Layout
from .states import CarryOver, Cursor, Start, StreamCursor


class Site(NamedTuple):
    """A statement that opens a pass. Statements are checksums of their words, and so hold no line number."""

    function: str
    statement: int
    twin: int  # which of the function's equal statements it is
    twins: int
    training_statement: int  # the one in the same function that led to `backward`
    caller: str | None  # None at the top of a module
    calling_statement: int
    has_grad: bool


class Totals(NamedTuple):
    """The counts from which a script may work out how much to skip."""

    batches: int = 0  # that were trained on, in all epochs
    updates: int = 0  # optimizer steps, in all epochs
    epoch_updates: int = 0
    accumulation: int = 0  # the most batches between two optimizer steps
    length: int = 0  # the batches of the latest whole epoch


@dataclass(frozen=True)
class Loop:
    """What a run has seen of the script's training loop, for the run that resumes it.

    A resumed script has to be given the right batch before it has trained on any, so it cannot be observed in time.
    """

    sites: tuple[Site, ...] = ()  # of the training loop
    # The passes over any loader that came before the first training, by whether they lie in the loop over epochs:
    before_epochs: tuple[Site, ...] = ()
    in_each_epoch: tuple[Site, ...] = ()
    totals: Totals | None = None  # None if they were not recorded
    lead: int = 0  # batches by which the script's fetching stays ahead of its training
    cap: int | None = None  # the step at which it broke off the epoch before
    is_rebuilt: bool = False  # whether it prepares a new loader for each pass


@dataclass(frozen=True)
class Padding:
    """What a dispatcher fills its last step with."""

    head: Any


@dataclass(frozen=True)
class InEpoch:
    """All that it takes to go on with an epoch that has begun."""

    rng: RngState  # the global generators as the epoch began
    closed: bool  # whether the script had left its loop
    start: Start | None  # what decided the epoch's order, such as a seed; None on a rank that does not read
    cursor: Cursor | None  # the place in that order; None on such a rank too
    ahead: int  # batches that had been read beyond the cursor
    next_batch: int | None  # a checksum of the first of them
    padding: Padding | None
    is_latest: bool = False  # False if the loader had gone further by the time that the carry-over was taken
    has_own_workers: bool = False  # that end with this pass, even if the loader's are persistent


@dataclass(frozen=True)
class Position:
    epoch: int
    step: int = 0  # steps of `epoch` that were handed out
    finished: bool = False  # whether the last of them ended the epoch
    samples: int | None = None  # of `epoch`, as far as this rank knows
    layout: Layout | None = None  # None if stock Accelerate wrote the position
    carry_over: CarryOver | None = None
    in_epoch: InEpoch | None = None
    nested_epochs: int = 0  # Each whole pass inside the loop has counted as an epoch too, as on stock.
    rebalanced: bool = False  # whether a rank had run out of data, and others fed it
    needs_others: bool = True  # False if every rank was known to have a batch of its own for the next step
    lacks_samples: bool = False  # whether the cursor is a mere count, because its states were left out of this copy
    bad_samples: tuple[int, ...] = ()  # the keys of all that the run has left out, as far as this rank knows
    # What was seen of the script's loop:
    trains: bool | None = None  # None if no loader's batches were seen to be trained on
    window: int = 0  # the most batches that it fetched ahead of training on them, as for accumulation
    untrained: int = 0  # batches that it had been given, but had yet to train on
    given_back: int = 0  # batches beyond `step` that it had been given, and that the save has taken back
    capped: bool = False  # whether it breaks off every epoch at this step
    loop: Loop = field(default_factory=Loop)

    @property
    def next_epoch(self) -> int:
        return self.epoch + (1 + self.nested_epochs if self.finished else 0)

    @property
    def is_mid_epoch(self) -> bool:
        return self.step > 0 and not self.finished

    @property
    def was_inside_loop(self) -> bool:
        """Whether the script saved from inside its loop over the loader, rather than after leaving it."""
        return self.in_epoch is not None and not self.in_epoch.closed

    @property
    def is_left_behind(self) -> bool:
        """Whether the script had broken off a loader that it prepares anew each time, perhaps for the next round."""
        return self.loop.is_rebuilt and self.is_mid_epoch and not self.was_inside_loop

    def without_place(self) -> "Position":
        """Only the epoch and the step, which a loader has to reach by reading."""
        return replace(self, in_epoch=None)

    def for_other_batches(self) -> "Position":
        """Without the samples and the checksum that it has of the old ones."""
        in_epoch = self.in_epoch
        if in_epoch is None:
            return self
        cursor = in_epoch.cursor
        if isinstance(cursor, StreamCursor):
            cursor = replace(cursor, workers=tuple(state._replace(head=None) for state in cursor.workers))
        return replace(self, in_epoch=replace(in_epoch, cursor=cursor, next_batch=None, padding=None))

    def replayable(self) -> "Position":
        """Without the snapshots of the user's objects."""
        in_epoch = self.in_epoch
        if in_epoch is not None:
            start = in_epoch.start and in_epoch.start.replayable()
            cursor = in_epoch.cursor and in_epoch.cursor.replayable()
            in_epoch = replace(in_epoch, start=start, cursor=cursor, padding=None)
        return replace(self, in_epoch=in_epoch, carry_over=self.carry_over and self.carry_over.replayable())

    def summary(self) -> "Position":
        """A summary without the bulky states: enough to decide a resume by, and cheap to send to every rank."""
        in_epoch = self.in_epoch
        if in_epoch is not None:
            cursor = in_epoch.cursor and in_epoch.cursor.summary()
            in_epoch = replace(in_epoch, rng=(), start=None, cursor=cursor, padding=None)
        return replace(self, in_epoch=in_epoch, carry_over=None)


Saved = Mapping[int, Position | None]  # by the rank that saved it; None for a rank that is known to have left none
