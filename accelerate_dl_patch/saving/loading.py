"""Giving each loader the position that a checkpoint holds for it, in Accelerate's checkpoints and in Trainer's.

A load has two halves. `Loading` is made before stock loads anything: it reads, checks and decides, and raises on all
ranks of its group if it has to. `carry_out` comes after stock's load, and cannot fail on account of the checkpoint.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoint import stock
from ..checkpoint.decide import Outcome, Resume, reads_alike
from ..checkpoint.files import Key, digest
from ..checkpoint.layout import DISPATCHED
from ..checkpoint.position import Position
from ..errors import CheckpointError
from ..loaders.core import LoaderCore
from ..loaders.detours import detour
from ..messages import begin_resume, warn_inexact
from ..ranks import loads
from ..ranks.group import Group
from ..state import rng
from ..state.generators import Generators, GeneratorStates
from ..state.walk import parts_of
from .matching import match, match_late
from .positions import SavedPositions

_TORCH = 2  # its place in an `RngState`


class LoadTarget(NamedTuple):
    """A loader that is to be given its position."""

    core: LoaderCore
    is_stateful: bool  # as in `Resume`


class Loading:
    def __init__(
        self,
        folder: Path,
        targets: Sequence[LoadTarget],
        rank: int,
        processes: int,
        group: Group,
        check: Callable[[], None] | None = None,
    ) -> None:
        """`check` is this rank's test of stock's own files."""
        begin_resume()
        group.attempt(lambda: _check_folder(folder, rank))
        saved = SavedPositions(folder, rank, group)
        self._saved = saved
        if check is not None:
            group.attempt(check)
        self._targets = targets
        self._waiting: dict[int, Position] = {}
        self._unmatched = 0
        self._rng_like_first: tuple[bool, ...] = ()
        self.has_positions = bool(saved.loaders)
        if not self.has_positions:
            self.resumes = group.attempt(self._from_stock)
            return

        saved.fetch(Key(loader, saved.nearest_rank) for loader in saved.loaders)
        nearest = {loader: saved.of(loader)[saved.nearest_rank] for loader in saved.loaders}
        positions = {loader: position for loader, position in nearest.items() if position is not None}
        pairs = match([target.core.layout for target in targets], positions)
        self._waiting = {number: position for number, position in positions.items() if number not in pairs.values()}
        self._unmatched = len(targets) - len(pairs)
        self.resumes = self._decide([(target, pairs.get(place)) for place, target in enumerate(targets)])
        if saved.processes == processes and len(saved.ranks) < processes:
            self._compare_rng_state()
        saved.go_on_alone()

    @property
    def run(self) -> dict[str, Any]:
        return self._saved.run()

    @property
    def has_own_files(self) -> bool:
        return self._saved.rank in self._saved.ranks

    def _from_stock(self) -> list[Resume | None]:
        resumes: list[Resume | None] = []
        for place, (core, is_stateful) in enumerate(self._targets):
            state = stock.read(self._saved.folder, place)
            resumes.append(core.decide({0: core.position_in(state)}, 0, is_stateful) if state else None)
        return resumes

    def _decide(self, pairs: list[tuple[LoadTarget, int | None]]) -> list[Resume | None]:
        saved = self._saved
        group = saved.group

        def decide(target: LoadTarget, number: int | None, cause: str | None = None) -> Resume | None:
            if number is None:
                return None
            return target.core.decide(saved.of(number), saved.rank, target.is_stateful, cause)

        # Summaries are enough to learn which other ranks' positions are needed whole.
        needed: set[Key] = set()
        for target, number in pairs:
            with suppress(CheckpointError):
                if number is not None and (resume := decide(target, number)):
                    needed |= {Key(number, rank) for rank in resume.needs}
        if lost := sorted(key for key in needed if not saved.can_fetch(key)):
            raise CheckpointError(f"{lost[0].name} is on another node. Prepare this loader before load_state.")
        saved.fetch(needed)
        resumes = group.attempt(lambda: [decide(target, number) for target, number in pairs])

        # If one rank cannot go on with its epoch, none can.
        incompatible = {
            number: resume.reason
            for (_, number), resume in zip(pairs, resumes, strict=True)
            if resume and resume.outcome in (Outcome.RESTART, Outcome.CONTINUE, Outcome.SET_ASIDE)
        }
        everyones = {number: reason for own in group.gather(incompatible) for number, reason in own.items()}
        return [
            decide(target, number, everyones[number]) if number in everyones else resume
            for (target, number), resume in zip(pairs, resumes, strict=True)
        ]

    def _compare_rng_state(self) -> None:
        """Some ranks have not saved. If the script seeds all ranks alike, the first one's draws are theirs too."""
        saved = self._saved
        loaders_rng_state = [_generators_in(target.core.source.loader) for target in self._targets]
        own = [digest(part) for part in (*rng.capture(), loaders_rng_state)]
        first = loads.rng_checksums_of(saved.ranks[0], saved.folder.name, own, is_wanted=not self.has_own_files)
        if self.has_own_files:
            return
        alike = tuple(map(str.__eq__, own, first or [""] * len(own)))
        if not alike[_TORCH]:
            warn_inexact(
                "Not every rank has saved this checkpoint, and the ranks are not seeded alike. Their samples go on "
                "exactly, but the other ranks' random draws do not. To keep those too, save on all ranks.",
                any_rank=True,
            )
        self._rng_like_first = alike[:-1]
        has_same_generators = alike[-1]
        if self._rng_like_first[_TORCH] and has_same_generators:
            self.resumes = [
                resume and _as_own(resume, target) for resume, target in zip(self.resumes, self._targets, strict=True)
            ]

    def rng_state(self, saved: rng.RngState | None) -> rng.RngState | None:
        """What this rank's generators should hold, given those that were saved with `run`."""
        if saved is None or self.has_own_files:
            return saved
        if not self._rng_like_first:
            return None
        return tuple(part if alike else None for part, alike in zip(saved, self._rng_like_first, strict=True))

    def carry_out(self, registered: Collection[Any] = ()) -> None:
        detour.end()
        for position in self._waiting.values():
            detour.expect(position)
        for target, resume in zip(self._targets, self.resumes, strict=True):
            if resume is not None:
                target.core.resume(resume, registered)
        interrupted = [each for each in self._waiting.values() if each.is_mid_epoch and each.trains is not False]
        if interrupted and self._unmatched:
            warn_inexact(
                f"The checkpoint holds a position at step {interrupted[0].step} that fits no prepared loader. "
                "It waits for one that is prepared later. If the data has changed, its epoch starts again."
            )

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def serve_late(self, target: LoadTarget, registered: Collection[Any]) -> bool:
        """Give a loader that is prepared after the load its position. Returns whether the saved run had made it."""
        numbers = match_late(target.core.layout, self._waiting)
        if not numbers:
            return False
        *_, position = [self._waiting.pop(number) for number in numbers]
        (resume,) = self._decide([(target, numbers[-1])])
        assert resume is not None
        is_for_next_epoch = position.loop.is_rebuilt and not position.is_mid_epoch
        if is_for_next_epoch:  # The saved run would have made this loader anew too.
            resume = replace(resume, position=replace(resume.position, carry_over=None))
        if position.is_left_behind:  # A stateful loader of stock's would begin at its top too.
            resume = replace(resume, is_stateful=False)
        target.core.resume(resume, registered)
        return not is_for_next_epoch


def _check_folder(folder: Path, rank: int) -> None:
    if not folder.is_dir():
        raise CheckpointError(f"Rank {rank} has no folder {folder}. Copy the checkpoint there from another node.")


def _generators_in(loader: Any) -> GeneratorStates:
    """Those that the dataset and the collator keep."""
    return Generators(parts_of([getattr(loader, name, None) for name in ("collate_fn", "dataset")])).capture()


def _as_own(resume: Resume, target: LoadTarget) -> Resume:
    position = resume.position
    layout = target.core.layout
    is_same_reading = position.layout is not None and reads_alike(position.layout, layout) and layout.mode != DISPATCHED
    if resume.outcome is not Outcome.SEEK or not is_same_reading or position.carry_over is None:
        return resume
    in_epoch = position.in_epoch and replace(position.in_epoch, next_batch=None)
    return replace(resume, position=replace(position, in_epoch=in_epoch), exact=True)
