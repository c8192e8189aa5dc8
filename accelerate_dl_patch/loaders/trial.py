"""A pass on trial: after a load, and before the script has trained on it. There are three ways for that to go on.

- The script asks for more batches. It may be skipping by `continue`, so it gets *stand-ins*: copies of the first ones.
  Either way the first batch that it trains on is the one after the position, and nothing is read twice.
- The pass ends. It was a *detour*, such as a peek or an evaluation, and is undone.
- The script trains. `ResumeCheck` warns if that is somewhere else than where it had stopped.
"""

import copy
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch

from ..checkpoint.position import Loop, Position
from ..messages import script_line, warn_inexact
from ..state import rng
from . import sites
from .observer import activity
from .passes import Pass, StandIns
from .sites import Opener


class _Held(NamedTuple):
    batch: Any
    rng_state: rng.RngState  # as the script first got it


def with_stand_ins(batches: Iterator[Any], current: Pass, wanted: StandIns) -> Iterator[Any]:
    held = []
    for batch in batches:
        held.append(_Held(_copy_of(batch), rng.capture()))
        if (yield from _is_used(batch, current)):
            held = []
        if not held or len(held) == wanted.window or current.finished:
            break
    is_short = len(held) < wanted.window
    if is_short and not wanted.fills_window:
        held = []

    due = held  # once the script has skipped all that it has had
    is_used = False
    for turn in islice(cycle(range(len(held))), wanted.number - len(held)):
        is_used = yield from _is_used(_again(held[turn]), current)
        if is_used:
            due = held[turn + 1 :]
            break
    is_in_step = due is held and bool(held)
    for each in due:
        is_used |= yield from _is_used(each.batch if is_used else _again(each), current)
    del held, due

    # A script that has skipped nothing counts from the wrong place, and would break off its epoch too late.
    end = None if is_in_step else wanted.end
    while current.step != end:
        try:
            yield next(batches)
        except StopIteration:
            return


def _is_used(batch: Any, current: Pass) -> Generator[Any, None, bool]:
    """Hands it out. A script that builds a graph on it is not skipping, even if it then drops a loss that is NaN."""
    graph_nodes = _graph_nodes()
    yield batch
    if current.first_used_step is None and _graph_nodes() != graph_nodes:
        current.first_used_step = current.step
    return current.trained_step is not None or current.first_used_step is not None


def _graph_nodes() -> int:
    """How many autograd has made in this thread."""
    return torch.autograd._get_sequence_nr()  # noqa: SLF001  It has no public name.


def _again(held: _Held) -> Any:
    rng.restore(held.rng_state)
    return _copy_of(held.batch)


def _copy_of(batch: Any) -> Any:
    """The script may change a batch before it decides to skip it."""
    try:
        return copy.deepcopy(batch)
    except Exception:  # Stock hands out batches that cannot be copied, too.
        return batch


Rewind = Callable[[], None]


class Detour:
    """The saved run made no such pass in mid-epoch, so the generators and the loaders go back to how it found them.

    Between two epochs it may well have made some. There, only those are undone that are known not to belong.
    """

    def __init__(self) -> None:
        self._awaited: set[Loop] = set()  # of the loaded positions, until the script trains
        self.is_inside_epoch = False  # whether one of them was saved inside its loop, with more steps to come
        self._rng_state: rng.RngState | None = None
        self._seed = 0
        self._rewinds: Sequence[Rewind] = ()

    def expect(self, position: Position) -> None:
        if position.trains:
            self._awaited.add(position.loop)
            self.is_inside_epoch |= position.is_mid_epoch and position.was_inside_loop and not position.capped

    def is_prelude(self, opener: Opener) -> bool:
        """Whether the saved run made this pass once, before its epochs."""
        return any(sites.is_at(opener.next, site) for loop in self._awaited for site in loop.before_epochs)

    def is_made_by(self, opener: Opener, own: Loop | None) -> bool:
        """Whether a pass is a detour. `own` is what the saved run has seen of training on the pass's loader."""
        if self.is_inside_epoch or self.is_prelude(opener):
            return True
        if own is None or not own.sites or own not in self._awaited:
            return False
        return not any(sites.is_at(opener.next, site) for site in own.in_each_epoch)

    def begin(self, rewinds: Callable[[], Sequence[Rewind]]) -> None:
        """Unless it has begun already."""
        if self._rng_state is None:
            self._rng_state = rng.capture()
            self._seed = torch.initial_seed()
            self._rewinds = rewinds()

    def undo(self) -> None:
        if self._rng_state is not None and torch.initial_seed() == self._seed:  # A new seed is the script's choice.
            rng.restore(self._rng_state)
        for rewind in self._rewinds:
            rewind()
        self.keep()

    def keep(self) -> None:
        self._rng_state = None
        self._rewinds = ()

    def end(self) -> None:
        """The script trains, or loads another checkpoint."""
        self.keep()
        self._awaited.clear()
        self.is_inside_epoch = False


detour = Detour()


class ResumeCheck:
    """For what the loader could not put right."""

    def __init__(self, position: Position, counts: set[int], window: int) -> None:
        """`counts` are the step numbers that all name the position."""
        self._position = position
        self._window = window
        self._steps = counts if position.is_mid_epoch else {0}
        self._line = "the script"  # that has opened the latest pass
        self._is_due = position.window > 0  # The saved run was seen to train on this loader.
        self._continued_at = 0  # the step at which a plain loop went on, while the script's cap is not known
        self._is_at_cap = False  # whether the latest loop was broken off after as many steps
        self._trained: Pass | None = None
        self._training: sites.Stack | None = None  # where that pass trains
        self._may_miss_evaluation = position.finished and position.was_inside_loop

    def on_opening(self, new: Pass) -> None:
        if not self._position.trains:  # Then any pass over this loader stands for the training.
            self._trained = new
        if self._is_due:
            self._line = script_line()

    def on_close(self, left: Pass) -> None:
        """Of a pass over any loader."""
        if left.trained_step is None:
            self._check_for_evaluation(left)
        else:
            self._check_for_cap(left)

    def _check_for_evaluation(self, left: Pass) -> None:
        trained = self._trained
        if not self._may_miss_evaluation or left.plan.is_prelude or left is trained:
            return
        if trained is None:
            self._may_miss_evaluation = False  # This is that evaluation.
        elif trained.closed and self._is_in_epoch_loop(left, trained):
            self._may_miss_evaluation = False
            warn_inexact(
                f"The checkpoint was saved on the last batch of epoch {self._position.epoch}, and this script "
                "evaluates after an epoch. The resume has left that evaluation out, so later random draws and "
                "shuffles differ from the saved run's. No sample is lost. To be exact, save after the evaluation."
            )

    def _is_in_epoch_loop(self, left: Pass, trained: Pass) -> bool:
        if self._training is None:
            return trained.finished
        return sites.is_in_epoch_loop(left.opener.next, trained.opener.next, self._training)

    def on_training(self, current: Pass) -> None:
        if self._trained is not None and self._trained is not current:
            self._may_miss_evaluation = False
        self._training = self._training or sites.here()
        self._trained = current
        if current.plan.goes_on and not current.plan.advance:  # Whatever its step is called, it misses nothing.
            self._is_due = False
        if not self._is_due:
            return
        position = self._position
        is_in_later_epoch = position.is_mid_epoch and current.plan.resume is None and not current.plan.first_step
        if is_in_later_epoch:
            self._check_later_epoch(current)
            return
        if current.step in self._steps and len(activity.open) > 1:  # It has skipped here, and trains on another loader.
            return
        self._is_due = False
        if not current.plan.is_skip and position.loop.cap is None:
            self._continued_at = current.plan.first_step
        if not any(self._goes_on_from(step, current) for step in self._steps):
            self._warn(current)

    def _goes_on_from(self, step: int, current: Pass) -> bool:
        earliest = step - (self._position.untrained if step else 0)
        latest = step + self._window
        starts_right = current.plan.first_step == 0 or earliest <= current.plan.first_step <= step
        reached = current.first_used_step or current.step
        return reached == latest or (starts_right and earliest < reached <= latest)

    def _check_later_epoch(self, current: Pass) -> None:
        """The script has left out the rest of the saved epoch, which is right if all its epochs end at that step."""
        position = self._position
        if not position.was_inside_loop or position.capped or current.epoch < position.epoch:
            self._is_due = False
        elif current.step > position.step:
            self._is_due = False
            warn_inexact(
                f"The checkpoint was saved after step {position.step} of epoch {position.epoch}, but the script went "
                f"on with step 1 of epoch {current.epoch}, so the rest of the saved epoch is lost. At "
                f"{self._line}, start the loop over epochs at loader.iteration."
            )

    def _check_for_cap(self, left: Pass) -> None:
        """It shows in two loops in a row that are broken off after as many steps as the checkpoint had."""
        step = self._continued_at
        was_at_cap = self._is_at_cap
        self._is_at_cap = not left.finished and left.trained_step == left.plan.first_step + step
        if was_at_cap and self._is_at_cap:
            warn_inexact(
                f"This script ends its epochs after {step} steps, and the checkpoint was saved there. The loader could "
                f"not know that yet, and went on with step {step + 1} where the saved run began anew. Call "
                "loader.set_epoch(epoch) before each epoch."
            )

    def _warn(self, current: Pass) -> None:
        position = self._position
        saved = min(self._steps)
        where = f"after step {saved} of epoch {position.epoch}" if saved else f"before epoch {position.next_epoch}"
        harm = "lost" if current.step > saved else "trained on again"
        remedy = f"iterate over accelerator.skip_first_batches(loader, {saved})"
        warn_inexact(
            f"The checkpoint was saved {where}, but the script went on training at step {current.step}, so samples "
            f"are {harm}. Unless that is on purpose, at {self._line}, {remedy}."
        )
