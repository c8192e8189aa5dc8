"""What loading a position means for one loader on one rank.

`decide` answers this. It is a pure function of what the ranks saved and of the present layout, and knows no folder, so
`load_state`, `load_state_dict` and Trainer all get the same answer.

Three things cannot be known from positions and layouts, and are found out later. `saving/loading.py` makes a borrowed
position exact if the ranks turn out to be seeded alike. A source may find, once it reads, that its order has changed.
And `loaders/resume.py` drops the position if the script begins another epoch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from ..errors import CheckpointError
from ..settings import OnMismatch
from .handover import cursor_of, reshard_stream
from .layout import BY_THE_DATA, DISPATCHED, STREAM, Layout
from .position import Position
from .redeal import reshard_adapted, was_redealt

Saved = Mapping[int, Position | None]  # by the rank that saved it; None for a rank that is known to have left none

REMEDY = (
    "Resume with the checkpoint's data and settings, or from an epoch's end. To start this epoch again instead, call "
    'accelerate_dl_patch.apply(on_mismatch="restart"), or set ignore_data_skip under Trainer.'
)


class Outcome(Enum):
    SEEK = auto()  # The position fits, and the source gets there as directly as it can. Any between epochs does.
    REPLAY = auto()  # Nobody has saved this rank's place in its own part of the data, so it reads up to the step.
    RESTART = auto()  # It does not fit, and its epoch starts again.
    SET_ASIDE = auto()  # It does not fit, and nobody has asked for it yet. The loader behaves as stock's.


@dataclass(frozen=True)
class Resume:
    outcome: Outcome
    position: Position
    continues: bool  # whether a plain loop goes on there, as a stateful loader's does; if not, only a skip does
    reason: str | None = None  # why the resume is not exact
    exact: bool = False  # whether this rank saved the position and reads as it did, so that random draws go on too
    borrowed: bool = False  # whether another rank saved it, in which case it is not `exact`
    same_data: bool = True  # False only between epochs, where the data may change
    resized_from: Layout | None = None  # if a step now means other samples
    needs: frozenset[int] = field(default_factory=frozenset)  # the ranks whose `Position.outline` is not enough


@dataclass(frozen=True)
class Request:
    """The loader that asks."""

    layout: Layout
    rank: int  # of its process
    continues: bool
    on_mismatch: OnMismatch
    obstacle: str | None = None  # one that only the source, or another rank, could see


def decide(saved: Saved, request: Request) -> Resume:
    """Raises `CheckpointError` if the loader would continue at a position that does not fit."""
    positions = {rank: position for rank, position in saved.items() if position is not None}
    rank = _nearest_rank(positions, request)
    position = positions[rank]
    resume = Resume(Outcome.SEEK, position, request.continues, needs=frozenset({rank}))
    if position.layout is None:  # Stock has stored the step and nothing else.
        return resume

    layout = request.layout
    own = _is_own(rank, position.layout, request)
    resume = replace(resume, borrowed=not own, exact=own and layout.reads_as(position.layout))
    if layout.is_resized_from(position.layout):
        resume = replace(resume, resized_from=position.layout)
    if not position.is_mid_epoch:
        return _between_epochs(resume, position.layout, layout)
    obstacle = request.obstacle or layout.obstacle_to(position.layout) or _needs_samples(positions, layout)
    if obstacle:
        if request.obstacle is None and layout.may_reshard_adapted(position.layout):
            return _reshard_adapted(resume, saved, rank, request, obstacle)
        return _mismatch(resume, request, obstacle)
    if _changes_hands(position, layout):
        return _reshard_stream(resume, saved, request)
    if layout.mode == BY_THE_DATA and _any_needs_others(saved, layout):
        resume = replace(resume, position=replace(position, needs_others=True))
    if _serves_this_rank(resume, saved, layout):
        return resume
    return _replay(resume, saved, request)


def _needs_samples(positions: Mapping[int, Position], layout: Layout) -> str | None:
    """Reading an epoch again leads to the position only if it is read as it was from its top."""
    for position in positions.values():
        if not position.lacks_samples or position.layout is None:
            continue
        cursor = cursor_of(position)
        has_changed_hands = cursor is not None and cursor.lanes is not None
        if has_changed_hands or (layout.is_adapted and layout.is_resized_from(position.layout)):
            return "its epoch is spread over different hardware, and this copy lacks the files in its .cache folder"
    return None


def _any_needs_others(saved: Saved, layout: Layout) -> bool:
    """All ranks must give the same answer. One that waited for the rest could hold up their reading, as with Mosaic."""
    if len(saved) < layout.world:  # This rank cannot see the others' positions.
        return True
    return any(each is None or each.needs_others or each.lacks_samples for each in saved.values())


def _nearest_rank(positions: Mapping[int, Position], request: Request) -> int:
    """This rank; else one that read the same part, as in a model-parallel group; else the first."""

    def distance(rank: int) -> tuple[bool, bool, int]:
        saved = positions[rank].layout
        same_part = saved is None or request.layout.reads_part_of(saved)
        return not same_part, not (same_part and rank == request.rank), rank

    return min(positions, key=distance)


def _is_own(rank: int, saved: Layout, request: Request) -> bool:
    return request.layout.reads_part_of(saved) and (rank == request.rank or saved.world > 1)


def _serves_all_ranks(saved: Layout) -> bool:
    """Whether a rank can find its place from another rank's position."""
    if saved.mode == DISPATCHED:
        return saved.rank == 0  # The others do not read.
    return saved.elastic or saved.shares > 1


def _serves_this_rank(resume: Resume, saved: Saved, layout: Layout) -> bool:
    position = resume.position
    assert position.layout is not None
    if _serves_all_ranks(position.layout) or (layout.mode == DISPATCHED and layout.rank > 0):
        return True
    # Once ranks have fed each other, one can get back to its place only if all retrace those steps with it.
    all_must_replay = position.traded and None in saved.values()
    return not resume.borrowed and not all_must_replay


def _between_epochs(resume: Resume, saved: Layout, layout: Layout) -> Resume:
    """The epoch's number is always kept. What else the next epoch inherits depends on what has changed."""
    position = resume.position
    same_data = layout.other_data_than(saved) is None
    if resume.exact and same_data:
        return resume
    resume = replace(resume, position=position.without_place(), exact=False, same_data=same_data)
    if layout.kind == saved.kind and _can_inherit(resume, saved, layout):
        return resume
    resume = replace(resume, position=replace(resume.position, carry_over=None))
    if not layout.is_adapted and not (resume.borrowed and layout.has_parts_of(saved)):
        return resume  # On other data or other ranks, the next epoch is that of a fresh run.
    return replace(resume, reason="nothing that this rank saved fits its loader, so that keeps only its epoch's number")


def _can_inherit(resume: Resume, saved: Layout, layout: Layout) -> bool:
    if layout.is_adapted and layout.obstacle_to(replace(saved, settings={})):
        return False  # Another library's state holds its own layout.
    if not resume.borrowed and layout.has_parts_of(saved):
        return True
    return _serves_all_ranks(saved) and (layout.elastic or layout.shares > 1)


def _mismatch(resume: Resume, request: Request, obstacle: str) -> Resume:
    position = resume.position
    top = Position(position.epoch, layout=position.layout, trains=position.trains)
    if not request.continues or position.trains is False:
        return Resume(Outcome.SET_ASIDE, top, continues=False, reason=obstacle)
    if request.on_mismatch == "restart":
        return Resume(Outcome.RESTART, top, continues=True, reason=obstacle)
    raise CheckpointError(f"The checkpoint does not fit this loader: {obstacle}. {REMEDY}")


def _changes_hands(position: Position, layout: Layout) -> bool:
    """Whether some rank has to read on in a part of a stream that it did not begin."""
    saved = position.layout
    assert saved is not None
    is_split = BY_THE_DATA in (saved.mode, layout.mode)
    return layout.kind == STREAM and is_split and not layout.has_parts_of(saved)


def _reshard_stream(resume: Resume, saved: Saved, request: Request) -> Resume:
    handover = reshard_stream(saved, resume.position, request.layout)
    if isinstance(handover, str):  # why it cannot be done
        return _mismatch(resume, request, handover)
    return replace(resume, position=handover.position, needs=resume.needs | handover.ranks, reason=handover.doubt)


def _reshard_adapted(resume: Resume, saved: Saved, nearest: int, request: Request, change: str) -> Resume:
    share = reshard_adapted(saved, nearest, request.layout)
    if isinstance(share, str):  # why it cannot be done
        return _mismatch(resume, request, f"{change}, and {share}")
    return replace(resume, position=share.position, exact=share.exact, needs=resume.needs | share.ranks)


def _replay(resume: Resume, saved: Saved, request: Request) -> Resume:
    """A rank reads a part of its own, and has no position in it."""
    position = resume.position
    if any(map(was_redealt, saved.values())):
        return _mismatch(resume, request, "the epoch began on other hardware, and a rank's position in it is not there")
    if position.traded and None not in saved.values():  # The others would not know that they have to replay too.
        assert position.layout is not None
        return _mismatch(resume, request, f"the rank was {position.layout.rank} and is {request.layout.rank}")
    position = replace(position.without_place(), carry_over=None, layout=request.layout)
    reason = "not every rank has saved its position in its own part of the data"
    return replace(resume, outcome=Outcome.REPLAY, position=position, exact=False, reason=reason)
