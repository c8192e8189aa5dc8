"""Dealing a split stream's unfinished parts to another number of ranks.

Each worker of each rank began the epoch with a *lane*: samples that no other reads. Lanes change hands in the order in
which they would have been read next. When the new world size divides the old one, that gives each step the same samples
as before. When there are more ranks and too few lanes for their workers, several workers are dealt the same lane, and
divide its files between them.
"""

from dataclasses import dataclass, replace

from ...errors import IncompatibleError
from ..layout import BY_THE_DATA, UNRECORDED, Layout
from ..position import Position, Saved
from ..states import Inheritance, Lane, MixState, StreamCarryOver, StreamCursor, WorkerSnapshot, WorkerState
from ..stored import as_plain, freeze
from . import Resharded

_MOST_READ_AGAIN = 64  # batches of one old rank


@dataclass(frozen=True)
class _Queued:
    due: tuple[int, int]  # sorts the lanes of all ranks by when they would have been read next
    rank: int  # that saved it
    inheritance: Inheritance
    behind: int  # batches of that rank since its workers' anchors


def cursor_of(position: Position) -> StreamCursor | None:
    cursor = position.in_epoch and position.in_epoch.cursor
    return cursor if isinstance(cursor, StreamCursor) else None


def split_to_redo(saved: Layout, layout: Layout) -> str | None:
    """How to cut the stream into the parts that the ranks had under `saved`. None if that cannot be done."""
    if saved.split == UNRECORDED:
        return next(iter(layout.possible_splits), None)
    return saved.split if saved.split in layout.possible_splits else None


def can_reshard(saved: Layout, layout: Layout) -> bool:
    """Whether this stream can stand in for the one that any rank read under `saved`."""
    return (split_to_redo(saved, layout) if saved.is_split_stream else layout.split) is not None


def reshard(saved: Saved, template: Position, layout: Layout) -> Resharded:
    """The lanes for the rank that has `layout`. All else is taken from `template`."""
    by_part = _one_rank_per_part(saved)
    queue = [queued for rank, position in by_part for queued in _lanes_in(rank, position, layout)]
    replayed = {rank for rank, position in by_part if position.lacks_samples}  # Their stream has a state all the same.
    if any(_has_no_state(queued.inheritance) for queued in queue if queued.rank not in replayed):
        raise IncompatibleError("the stream has no state_dict() by which other ranks could take it over")
    queue.sort(key=lambda queued: queued.due)
    has_grown = layout.mode == BY_THE_DATA and layout.world > len(by_part)
    if has_grown:
        queue = _for_every_worker(queue, layout.world * max(layout.workers or 0, 1))
    if layout.mode == BY_THE_DATA:
        queue = queue[layout.rank :: layout.world]

    inherited = [queued.inheritance for queued in queue]
    cursor = _cursor_over(inherited, 1 if has_grown else _lanes_per_batch(inherited, layout))
    assert template.in_epoch is not None
    in_epoch = replace(template.in_epoch, cursor=cursor, next_batch=None, padding=None)
    # Lanes do not come out even, so the ranks will have to feed each other.
    position = replace(template, layout=layout, in_epoch=in_epoch, traded=True)
    return Resharded(position, frozenset(queued.rank for queued in queue), doubt=_doubt(template, layout))


def _one_rank_per_part(saved: Saved) -> list[tuple[int, Position]]:
    by_part: dict[int, tuple[int, Position]] = {}
    parts = 1
    for rank, position in sorted(saved.items()):
        if position is not None and position.layout is not None and cursor_of(position) is not None:
            is_split = position.layout.is_split_stream
            parts = position.layout.world if is_split else 1
            by_part.setdefault(position.layout.rank if is_split else 0, (rank, position))
    if lost := [part for part in range(parts) if part not in by_part]:
        raise IncompatibleError(f"the position of old rank {lost[0]} is not there")
    return [by_part[part] for part in range(parts)]


def _lanes_in(rank: int, position: Position, layout: Layout) -> list[_Queued]:
    cursor = cursor_of(position)
    saved = position.layout
    assert cursor is not None and saved is not None and position.in_epoch is not None
    carry_over = position.carry_over
    order = carry_over.order if isinstance(carry_over, StreamCarryOver) else None
    behind = sum(state.samples - state.anchored for state in cursor.workers) // (saved.batch_size or 1)
    found = []
    for worker, state in enumerate(cursor.workers):
        if cursor.lanes:
            lanes = cursor.lanes[worker]
        else:
            lanes = (_first_lane(saved, cursor, worker, layout)._replace(order=order),)
        for index in range(len(lanes)):
            inheritance = Inheritance(
                lanes=lanes,
                index=index,
                is_mixed=cursor.lanes is not None,
                state=state,
                batch_size=saved.batch_size or 1,
                shares=saved.shares,
                rng=position.in_epoch.rng,
                rng_log=cursor.rng_log,
            )
            turns_to_wait = (worker - cursor.turn) % len(cursor.workers)
            found.append(_Queued((turns_to_wait, index), rank, inheritance, behind))
    return found


def _for_every_worker(queue: list[_Queued], workers: int) -> list[_Queued]:
    """`queue`, and then further parts of its lanes until there are enough."""
    each, with_one_more = divmod(workers, len(queue))
    dealt = []
    for place, queued in enumerate(queue):
        wanted = each + (place < with_one_more)
        # Every part reads the lane from its anchor to the position, and the first does so twice.
        affordable = _MOST_READ_AGAIN // queued.behind - 1 if queued.behind else wanted
        parts = max(min(wanted, affordable), 1)
        for part in range(parts):
            dealt.append(replace(queued, inheritance=replace(queued.inheritance, part=part, parts=parts)))
    return sorted(dealt, key=lambda queued: queued.inheritance.part)


def _first_lane(saved: Layout, cursor: StreamCursor, worker: int, layout: Layout) -> Lane:
    """The lane that a worker began the epoch with."""
    workers = workers_at_start(saved, cursor)
    if saved.is_split_stream:
        return Lane(split_to_redo(saved, layout), saved.rank, saved.world, worker, workers, saved.batch_size or 1)
    return Lane(None, 0, 1, worker, workers, (saved.batch_size or 1) * saved.shares)


def workers_at_start(saved: Layout, cursor: StreamCursor) -> int:
    if cursor.began_with_workers is not None:
        return cursor.began_with_workers
    return saved.workers or 0


def _has_no_state(inheritance: Inheritance) -> bool:
    """A stream that has one is asked for it after its first whole batch."""
    state = inheritance.state
    has_had_a_batch = state.samples >= inheritance.batch_size * inheritance.shares
    return has_had_a_batch and not state.anchored and not inheritance.is_mixed


def _cursor_over(inherited: list[Inheritance], size: int) -> StreamCursor:
    """A new worker for each `size` lanes."""
    groups = [inherited[first : first + size] for first in range(0, len(inherited), size)]
    mixes = [MixState(inherited=tuple(group)) for group in groups]
    return StreamCursor(
        samples=0,
        workers=tuple(WorkerState(anchor=freeze(WorkerSnapshot(dataset=as_plain(mix)))) for mix in mixes),
        turn=0,
        rng_log=[],
        lanes=tuple(tuple(each.lanes[each.index] for each in group) for group in groups),
    )


def _lanes_per_batch(inherited: list[Inheritance], layout: Layout) -> int:
    """A batch that is some times as large as at the epoch's start joins that many lanes' batches."""
    if not inherited:
        return 1
    times, rest = divmod((layout.batch_size or 1) * layout.shares, inherited[0].lanes[0].batch_size)
    return times if times and not rest and len(inherited) % times == 0 else 1


def _doubt(template: Position, layout: Layout) -> str | None:
    saved = template.layout
    assert saved is not None
    if saved.split == UNRECORDED and layout.split is None and layout.world == 1:
        return (
            "it does not say how the stream was split over the ranks, and is taken to mean: "
            f"{split_to_redo(saved, layout)}. If that is wrong, samples are lost; resume on the old number of ranks "
            "and save once"
        )
    return None
