"""What ranks tell each other when they load a checkpoint without meeting.

Such a load may fail on one rank only. If the script catches the error and goes on, that rank finds out before its next
pass what the others have loaded. So none goes on from another place. Ranks whose load has worked only leave a note.
"""

from collections import Counter
from typing import NamedTuple

from ..errors import CheckpointError
from . import progress
from .board import RankStatus, Test
from .rendezvous import Call, script_rendezvous

LOAD_THE_CHECKPOINT = "load the checkpoint"

_TOPIC = "load"


class _LoadResult(NamedTuple):
    tried: str  # the name of the latest checkpoint that this rank has tried to load
    collective_count: int
    loaded: str | None  # of the latest that it could


_latest = _LoadResult("", 0, None)
_loads_so_far: Counter[str] = Counter()
_saved_at: int | None = None  # a count of collectives
_has_failed = False  # since the last check
_has_gone_past: Test | None = None  # the latest load


def note_save() -> None:
    global _saved_at
    _saved_at = progress.collective_count() if script_rendezvous() else None


def may_others_be_saving() -> bool:
    """Whether this rank has saved since the latest collective. The disk is then no fact that all ranks share."""
    return _saved_at is not None and script_rendezvous() is not None and _saved_at == progress.collective_count()


def note_load(name: str, has_worked: bool) -> None:
    global _latest, _has_failed, _has_gone_past
    rendezvous = script_rendezvous()
    if rendezvous is None:
        return
    _latest = _LoadResult(name, progress.collective_count(), name if has_worked else _latest.loaded)
    _has_failed = _has_failed or not has_worked
    _has_gone_past = rendezvous.has_gone_past()
    rendezvous.board.announce(_TOPIC, _latest)


def check_agreement() -> None:
    global _has_failed
    rendezvous = script_rendezvous() if _has_failed else None
    has_gone_past = _has_gone_past
    if rendezvous is None or has_gone_past is None:
        return

    def has_tried_too(status: RankStatus) -> bool:
        theirs = status.notes.get(_TOPIC)
        return theirs is not None and (theirs.tried, theirs.collective_count) == (
            _latest.tried,
            _latest.collective_count,
        )

    others = [rank for rank in range(rendezvous.size) if rank != rendezvous.rank]
    call = Call(_TOPIC, LOAD_THE_CHECKPOINT)
    statuses = dict(rendezvous.statuses(others, lambda status: has_tried_too(status) or has_gone_past(status), call))
    for rank, status in sorted(statuses.items()):
        theirs = status.notes.get(_TOPIC)
        if (
            theirs is not None
            and theirs.collective_count >= _latest.collective_count
            and theirs.loaded not in (None, _latest.loaded)
        ):
            raise CheckpointError(
                f"Rank {rank} has loaded {theirs.loaded}, and rank {rendezvous.rank} could not, so they would go on "
                "from different places. Fix what that load's error names, or load another checkpoint on all ranks."
            )
    _has_failed = False


def rng_checksums_of(rank: int, name: str, own: list[str], is_wanted: bool) -> list[str] | None:
    """The checksums of the generators that `rank` had as it came to the same load. None if it does not come."""
    rendezvous = script_rendezvous()
    if rendezvous is None:
        return None
    # A script may load the same checkpoint twice in a row, with other generators the second time.
    load = f"{name} at {progress.collective_count()}"
    number = _loads_so_far[load] + 1
    _loads_so_far.clear()
    _loads_so_far[load] = number
    topic = f"draws before load {number} of {load}"
    if rendezvous.rank == rank:
        rendezvous.board.announce(topic, own)
    if not is_wanted:
        return None
    has_gone_past = rendezvous.has_gone_past()
    call = Call(_TOPIC, LOAD_THE_CHECKPOINT)
    ((_, status),) = rendezvous.statuses([rank], lambda status: topic in status.notes or has_gone_past(status), call)
    return status.notes.get(topic)
