"""Whether a position fits a loader, and what loading it means for that loader on one rank.

`decide` is a pure function of what the ranks saved and of the present layout. It knows no folder, so `load_state`,
`load_state_dict` and Trainer all get the same answer. What differs between the kinds of source is in `_POLICIES`.

Three things cannot be known from positions and layouts, and are found out later. `saving/loading.py` makes a borrowed
position exact if the ranks turn out to be seeded alike. A source may find, once it reads, that its order has changed.
And `loaders/resume.py` drops the position if the script begins another epoch.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from ..errors import CheckpointError, IncompatibleError
from ..settings import OnMismatch
from .layout import BY_THE_DATA, DISPATCHED, INDEXED, STREAM, Layout
from .position import Position, Saved
from .reshard import Resharder, shards, streams

REMEDY = (
    "Resume with the checkpoint's data and settings, or from an epoch's end. To skip as many steps of the new data as "
    'stock does, call accelerate_dl_patch.apply(on_mismatch="continue"). To start this epoch again, pass '
    'on_mismatch="restart", or set ignore_data_skip under Trainer.'
)

# The fields of a layout that decide how ranks and workers read, and what an error message calls each.
_FIELDS = {
    "mode": "way of spreading batches over ranks",
    "workers": "number of workers",
    "world": "world size",
    "batch_size": "batch size",
    "split_batches": "split_batches setting",
    "shares": "number of shares",
}
_PARTS = frozenset({"mode", "world"})  # They decide which part of the data a rank reads.
_SIZES = frozenset({"world", "batch_size", "split_batches", "shares"})  # They decide which samples a step has.


class Outcome(Enum):
    SEEK = auto()  # The position fits, and the source gets there as directly as it can. Any between epochs does.
    REPLAY = auto()  # Nobody has saved this rank's place in its own part of the data, so it reads up to the step.
    RESTART = auto()  # It does not fit, and its epoch starts again.
    CONTINUE = auto()  # It does not fit, and as many steps of the new data are skipped.
    SET_ASIDE = auto()  # It does not fit, and nobody has asked for it yet. The loader behaves as stock's.


@dataclass(frozen=True)
class Resume:
    outcome: Outcome
    position: Position
    is_stateful: bool  # whether a plain loop goes on there, as a stateful loader's does; if not, only a skip does
    reason: str | None = None  # why the resume is not exact
    edits: str | None = None  # of the pipeline, which its source follows
    exact: bool = False  # whether this rank saved the position and reads as it did, so that random draws go on too
    borrowed: bool = False  # whether another rank saved it, in which case it is not `exact`
    same_data: bool = True  # False only between epochs, where the data may change
    resized_from: Layout | None = None  # if a step now means other samples
    needs: frozenset[int] = field(default_factory=frozenset)  # the ranks whose `Position.summary` is not enough
    bad_samples: frozenset[int] = field(default_factory=frozenset)  # of all ranks that have saved


@dataclass(frozen=True)
class Request:
    """The loader that asks."""

    layout: Layout
    rank: int  # of its process
    is_stateful: bool
    on_mismatch: OnMismatch
    incompatibility: str | None = None  # one that only the source, or another rank, could see


class _Policy(NamedTuple):
    """What may change in mid-epoch under one kind of source."""

    free_fields: Callable[[Layout, Layout], Collection[str]]  # that take no more than a seek, from old to new
    resharder: Resharder | None = None  # for any other change
    state_holds_layout: bool = False  # so that it does not fit another even between epochs


def _free_if_elastic(saved: Layout, layout: Layout) -> frozenset[str]:
    if not (saved.elastic and layout.elastic):
        return frozenset()
    return _SIZES if DISPATCHED in (saved.mode, layout.mode) else _SIZES | {"mode"}


def _free_for_indexed(saved: Layout, layout: Layout) -> frozenset[str]:
    return _free_if_elastic(saved, layout) | {"workers"}


def _free_for_stream(saved: Layout, layout: Layout) -> set[str]:
    return _FIELDS.keys() - (_PARTS if BY_THE_DATA in (saved.mode, layout.mode) else ())


_POLICIES = {
    INDEXED: _Policy(
        _free_for_indexed,
    ),
    STREAM: _Policy(_free_for_stream, streams),
}
_OTHER_LIBRARY = _Policy(_free_if_elastic, shards, state_holds_layout=True)


def decide(saved: Saved, request: Request) -> Resume:
    """Raises `CheckpointError` if the loader would continue at a position that does not fit."""
    bad_samples = frozenset(key for position in saved.values() if position for key in position.bad_samples)
    return replace(_resume_for(saved, request), bad_samples=bad_samples)


def _resume_for(saved: Saved, request: Request) -> Resume:
    layout = request.layout
    rank, position = _nearest(saved, request)
    resume = Resume(Outcome.SEEK, position, request.is_stateful, needs=frozenset({rank}))
    before = position.layout
    if before is None:  # Stock has stored the step and nothing else.
        return resume

    is_own = _reads_same_part(before, layout) and (rank == request.rank or before.world > 1)
    resized_from = before if _changed(before, layout) & _SIZES else None
    resume = replace(
        resume, borrowed=not is_own, exact=is_own and reads_alike(before, layout), resized_from=resized_from
    )
    policy = _POLICIES.get(layout.kind, _OTHER_LIBRARY)
    if not position.is_mid_epoch:
        return _between_epochs(resume, before, layout, policy)
    if request.incompatibility is not None:
        return _mismatch(resume, request, request.incompatibility)
    try:
        return _inside_epoch(resume, saved, before, layout, policy)
    except IncompatibleError as error:
        return _mismatch(resume, request, str(error))


def _nearest(saved: Saved, request: Request) -> tuple[int, Position]:
    """This rank's position; else that of one which read the same part, as in a model-parallel group; else the first."""
    positions = {rank: position for rank, position in saved.items() if position is not None}

    def distance(rank: int) -> tuple[bool, bool, int]:
        before = positions[rank].layout
        same_part = before is None or _reads_same_part(before, request.layout)
        return not same_part, not (same_part and rank == request.rank), rank

    nearest = min(positions, key=distance)
    return nearest, positions[nearest]


def _mismatch(resume: Resume, request: Request, cause: str) -> Resume:
    position = resume.position
    top = Position(position.epoch, layout=position.layout, trains=position.trains)
    if request.on_mismatch == "continue" and position.trains is not False:
        at_step = replace(top, step=position.step, layout=request.layout, window=position.window, loop=position.loop)
        return Resume(Outcome.CONTINUE, at_step, request.is_stateful, reason=cause)
    if not request.is_stateful or position.trains is False:
        return Resume(Outcome.SET_ASIDE, top, is_stateful=False, reason=cause)
    if request.on_mismatch == "restart":
        return Resume(Outcome.RESTART, top, is_stateful=True, reason=cause)
    raise CheckpointError(f"The checkpoint does not fit this loader: {cause}. {REMEDY}")


# Inside an epoch


def _inside_epoch(resume: Resume, saved: Saved, before: Layout, layout: Layout, policy: _Policy) -> Resume:
    changes = _changes_beyond_a_seek(before, layout, policy)
    resharder = policy.resharder
    is_stuck = bool(changes) and not (resharder and resharder.can_reshard(before, layout))
    # With other ranks, each one's data is bound to differ, so the world size is the cause to name.
    blames_the_world = is_stuck and "world" in changes and before.kind == layout.kind
    if not (blames_the_world or layout.has_other_mix_than(before)):  # `Source.check` sees to an edited mixture.
        _check_same_data(before, layout)
    described = ", ".join(changes.values())
    if is_stuck:
        raise IncompatibleError(described)
    _check_samples(saved, layout, policy)
    if changes and resharder:
        try:
            share = resharder.reshard(saved, resume.position, layout)
        except IncompatibleError as error:
            raise IncompatibleError(f"{described}, and {error}") from error
        needs = resume.needs | share.ranks
        return replace(resume, position=share.position, exact=share.exact, needs=needs, reason=share.warning)

    if layout.mode == BY_THE_DATA and _any_needs_others(saved, layout):
        resume = replace(resume, position=replace(resume.position, needs_others=True))
    return resume if _serves_this_rank(resume, saved, before, layout) else _replay(resume, saved, before, layout)


def _check_samples(saved: Saved, layout: Layout, policy: _Policy) -> None:
    """A copy without samples reads its epoch again. That leads to the position only if all is as it was at the top."""
    for position in saved.values():
        if position is None or position.layout is None or not position.lacks_samples:
            continue
        cursor = streams.cursor_of(position)
        was_resharded = cursor is not None and cursor.shards is not None
        is_resized = bool(_changed(position.layout, layout) & _SIZES)
        if was_resharded or (is_resized and policy.state_holds_layout):
            raise IncompatibleError(
                "its epoch is spread over different hardware, and this copy lacks the files in its .cache folder"
            )


def _any_needs_others(saved: Saved, layout: Layout) -> bool:
    """All ranks must give the same answer. One that waited for the rest could hold up their reading."""
    if len(saved) < layout.world:  # This rank cannot see the others' positions.
        return True
    return any(each is None or each.needs_others or each.lacks_samples for each in saved.values())


def _serves_all_ranks(before: Layout) -> bool:
    """Whether a rank can find its place from another rank's position."""
    if before.mode == DISPATCHED:
        return before.rank == 0  # The others do not read.
    return before.elastic or before.shares > 1


def _serves_this_rank(resume: Resume, saved: Saved, before: Layout, layout: Layout) -> bool:
    only_receives = layout.mode == DISPATCHED and layout.rank > 0
    if only_receives or _serves_all_ranks(before):
        return True
    # Once ranks have fed each other, one can get back to its place only if all replay those steps with it.
    all_must_replay = resume.position.rebalanced and None in saved.values()
    return not resume.borrowed and not all_must_replay


def _replay(resume: Resume, saved: Saved, before: Layout, layout: Layout) -> Resume:
    """A rank reads a part of its own, and has no position in it."""
    if any(map(shards.was_resharded, saved.values())):
        raise IncompatibleError("the epoch began on other hardware, and a rank's position in it is not there")
    if resume.position.rebalanced and None not in saved.values():  # The others would not know that they have to replay.
        raise IncompatibleError(f"the rank was {before.rank} and is {layout.rank}")
    position = replace(resume.position.without_place(), carry_over=None, layout=layout)
    reason = "not every rank has saved its position in its own part of the data"
    return replace(resume, outcome=Outcome.REPLAY, position=position, exact=False, reason=reason)


# Between two epochs


def _between_epochs(resume: Resume, before: Layout, layout: Layout, policy: _Policy) -> Resume:
    """The epoch's number is always kept. What else the next epoch inherits depends on what has changed."""
    same_data = has_same_data(before, layout)
    if resume.exact and same_data:
        return resume
    resume = replace(resume, position=resume.position.without_place(), exact=False, same_data=same_data)

    has_same_parts = not _changed(before, layout) & _PARTS
    is_own = has_same_parts and not resume.borrowed
    is_common = _serves_all_ranks(before) and (layout.elastic or layout.shares > 1)
    has_changed = not same_data or not _changed(before, layout).issubset(policy.free_fields(before, layout))
    state_fits = layout.kind == before.kind and not (policy.state_holds_layout and has_changed)
    if state_fits and (is_own or is_common):
        return resume

    resume = replace(resume, position=replace(resume.position, carry_over=None))
    if policy.state_holds_layout or (resume.borrowed and has_same_parts):
        return replace(
            resume, reason="nothing that this rank saved fits its loader, so that keeps only its epoch's number"
        )
    return resume  # On other data or other ranks, the next epoch is that of a fresh run.


# Comparing two layouts


def _changed(before: Layout, layout: Layout) -> set[str]:
    return {name for name in _FIELDS if getattr(before, name) != getattr(layout, name)}


def _changes_beyond_a_seek(before: Layout, layout: Layout, policy: _Policy) -> dict[str, str]:
    """By the name of the field or the setting, in words for the user."""
    for name, value in before.settings.items():
        if layout.settings.get(name, value) != value:
            return {name: f"{name} {value} became {layout.settings[name]}"}
    changed = _changed(before, layout).difference(policy.free_fields(before, layout))
    if len(changed) > 1:
        changed.discard("shares")  # It follows from the rest.
    return {
        name: f"the {words} was {getattr(before, name)} and is {getattr(layout, name)}"
        for name, words in _FIELDS.items()
        if name in changed
    }


def reads_alike(before: Layout, layout: Layout) -> bool:
    """Whether ranks and workers read as they did, so that even their random draws can go on."""
    return before.kind == layout.kind and not _changed(before, layout)


def _reads_same_part(before: Layout, layout: Layout) -> bool:
    return before.rank == layout.rank and not _changed(before, layout) & _PARTS


def has_same_data(before: Layout, layout: Layout) -> bool:
    try:
        _check_same_data(before, layout)
    except IncompatibleError:
        return False
    return True


def _check_same_data(before: Layout, layout: Layout) -> None:
    if before.kind != layout.kind:
        raise IncompatibleError(f"the kind of data was {before.kind} and is {layout.kind}")
    has_same_parts = not _changed(before, layout) & _PARTS
    if layout.mode == BY_THE_DATA and has_same_parts and layout.rank != before.rank:
        return  # The lengths are those of different parts.

    is_split = before.is_split_stream or layout.is_split_stream
    if before.prepared_length is None:
        # Only the length of one rank's part in one epoch is known.
        if layout.length_follows_epoch or (is_split and not has_same_parts):
            return
    elif before.prepared_length == layout.prepared_length:
        return  # Any other difference is the run's own doing, as with a curriculum.
    elif is_split:
        raise IncompatibleError(f"the dataset length was {before.prepared_length} and is {layout.prepared_length}")
    if before.length != layout.length:
        raise IncompatibleError(f"the dataset length was {before.length} and is {layout.length}")
