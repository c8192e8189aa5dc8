"""Dealing a split stream's unfinished parts to another number of ranks.

Each worker of each rank began the epoch with a *logical shard*: samples that no other reads. Logical shards change
hands in the order in which they would have been read next. When the new world size divides the old one, that gives each
step the same samples as before. When there are more ranks and too few logical shards for their workers, several workers
are dealt the same logical shard, and divide its files between them.
"""

from dataclasses import dataclass, replace

from ...errors import IncompatibleError
from ..layout import BY_THE_DATA, UNRECORDED, Layout
from ..position import Position, Saved
from ..states import LogicalShard, MixState, ReshardedPart, StreamCarryOver, StreamCursor, WorkerSnapshot, WorkerState
from ..stored import as_plain, freeze
from . import Resharded

_MOST_READ_AGAIN = 64  # batches of one old rank


@dataclass(frozen=True)
class _Queued:
    due: tuple[int, int]  # sorts the logical shards of all ranks by when they would have been read next
    rank: int  # that saved it
    resharded: ReshardedPart
    behind: int  # batches of that rank since its workers' snapshots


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
    split = split_to_redo(saved, layout) if saved.is_split_stream else layout.split
    return split is not None and saved.settings == layout.settings


def reshard(saved: Saved, template: Position, layout: Layout) -> Resharded:
    """The logical shards for the rank that has `layout`. All else is taken from `template`."""
    by_part = _one_rank_per_part(saved)
    queue = [queued for rank, position in by_part for queued in _shards_in(rank, position, layout)]
    replayed = {rank for rank, position in by_part if position.lacks_samples}  # Their stream has a state all the same.
    if any(_has_no_state(queued.resharded) for queued in queue if queued.rank not in replayed):
        raise IncompatibleError("the stream has no state_dict() by which other ranks could take it over")
    queue.sort(key=lambda queued: queued.due)
    has_grown = layout.mode == BY_THE_DATA and layout.world > len(by_part)
    if has_grown:
        queue = _for_every_worker(queue, layout.world * max(layout.workers or 0, 1))
    if layout.mode == BY_THE_DATA:
        queue = queue[layout.rank :: layout.world]

    inherited = [queued.resharded for queued in queue]
    cursor = _cursor_over(inherited, 1 if has_grown else _shards_per_batch(inherited, layout))
    assert template.in_epoch is not None
    in_epoch = replace(template.in_epoch, cursor=cursor, next_batch=None, padding=None)
    # Logical shards do not come out even, so the ranks will have to feed each other.
    position = replace(template, layout=layout, in_epoch=in_epoch, rebalanced=True)
    return Resharded(position, frozenset(queued.rank for queued in queue), warning=_warning(template, layout))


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


def _shards_in(rank: int, position: Position, layout: Layout) -> list[_Queued]:
    cursor = cursor_of(position)
    saved = position.layout
    assert cursor is not None and saved is not None and position.in_epoch is not None
    carry_over = position.carry_over
    order = carry_over.order if isinstance(carry_over, StreamCarryOver) else None
    behind = sum(state.samples - state.snapshot_at for state in cursor.workers) // (saved.batch_size or 1)
    found = []
    for worker, state in enumerate(cursor.workers):
        if cursor.shards:
            shards = cursor.shards[worker]
        else:
            shards = (_first_shard(saved, cursor, worker, layout)._replace(order=order),)
        for index in range(len(shards)):
            resharded = ReshardedPart(
                shards=shards,
                index=index,
                is_mixed=cursor.shards is not None,
                state=state,
                batch_size=saved.batch_size or 1,
                shares=saved.shares,
                rng=position.in_epoch.rng,
                rng_log=cursor.rng_log,
            )
            turns_to_wait = (worker - cursor.turn) % len(cursor.workers)
            found.append(_Queued((turns_to_wait, index), rank, resharded, behind))
    return found


def _for_every_worker(queue: list[_Queued], workers: int) -> list[_Queued]:
    """`queue`, and then further parts of its logical shards until there are enough."""
    each, with_one_more = divmod(workers, len(queue))
    dealt = []
    for place, queued in enumerate(queue):
        wanted = each + (place < with_one_more)
        # Every part reads the logical shard from its snapshot to the position, and the first does so twice.
        affordable = _MOST_READ_AGAIN // queued.behind - 1 if queued.behind else wanted
        parts = max(min(wanted, affordable), 1)
        for part in range(parts):
            dealt.append(replace(queued, resharded=replace(queued.resharded, part=part, parts=parts)))
    return sorted(dealt, key=lambda queued: queued.resharded.part)


def _first_shard(saved: Layout, cursor: StreamCursor, worker: int, layout: Layout) -> LogicalShard:
    """The logical shard that a worker began the epoch with."""
    workers = workers_at_start(saved, cursor)
    if saved.is_split_stream:
        return LogicalShard(
            split_to_redo(saved, layout), saved.rank, saved.world, worker, workers, saved.batch_size or 1
        )
    return LogicalShard(None, 0, 1, worker, workers, (saved.batch_size or 1) * saved.shares)


def workers_at_start(saved: Layout, cursor: StreamCursor) -> int:
    if cursor.began_with_workers is not None:
        return cursor.began_with_workers
    return saved.workers or 0


def _has_no_state(resharded: ReshardedPart) -> bool:
    """A stream that has one is asked for it after its first whole batch."""
    state = resharded.state
    has_had_a_batch = state.samples >= resharded.batch_size * resharded.shares
    return has_had_a_batch and not state.snapshot_at and not resharded.is_mixed


def _cursor_over(inherited: list[ReshardedPart], size: int) -> StreamCursor:
    """A new worker for each `size` logical shards."""
    groups = [inherited[first : first + size] for first in range(0, len(inherited), size)]
    mixes = [MixState(inherited=tuple(group)) for group in groups]
    return StreamCursor(
        samples=0,
        workers=tuple(WorkerState(snapshot=freeze(WorkerSnapshot(dataset=as_plain(mix)))) for mix in mixes),
        turn=0,
        rng_log=[],
        shards=tuple(tuple(each.shards[each.index] for each in group) for group in groups),
    )


def _shards_per_batch(inherited: list[ReshardedPart], layout: Layout) -> int:
    """A batch that is some times as large as at the epoch's start joins that many logical shards' batches."""
    if not inherited:
        return 1
    times, rest = divmod((layout.batch_size or 1) * layout.shares, inherited[0].shards[0].batch_size)
    return times if times and not rest and len(inherited) % times == 0 else 1


def _warning(template: Position, layout: Layout) -> str | None:
    saved = template.layout
    assert saved is not None
    if saved.split == UNRECORDED and layout.split is None and layout.world == 1:
        return (
            "it does not say how the stream was split over the ranks, and is taken to mean: "
            f"{split_to_redo(saved, layout)}. If that is wrong, samples are lost; resume on the old number of ranks "
            "and save once"
        )
    return None
