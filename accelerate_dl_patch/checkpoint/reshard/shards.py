"""Finishing an epoch over shards with other ranks, workers or batch sizes.

Each old rank has saved its `Remainder`. If the ranks are the same, each keeps its own. If not, all ranges are dealt
again, so new ranks get work as long as there are as many unfinished shards as ranks. Every rank works out the same deal
from the summaries, and needs the whole position only of the ranks whose begun shards it gets.

If only the workers have changed, a rank keeps the library's state instead, and so its batches stay the same.
"""

from dataclasses import replace

from ...errors import IncompatibleError
from ..layout import BY_THE_DATA, WORKERS, Layout
from ..position import Position, Saved
from ..remainder import Remainder, ShardRanges, in_turns
from ..states import AdaptedCursor, AdaptedHistory, AdaptedPlace
from . import Resharded


def cursor_of(position: Position | None) -> AdaptedCursor | None:
    """None unless it is a position inside an epoch of another library's loader."""
    if position is None or position.in_epoch is None:
        return None
    cursor = position.in_epoch.cursor
    return cursor if isinstance(cursor, AdaptedCursor) else None


def was_resharded(position: Position | None) -> bool:
    """If so, reading its epoch from the top does not lead to it."""
    cursor = cursor_of(position)
    return cursor is not None and cursor.is_resharded


def can_reshard(saved: Layout, layout: Layout) -> bool:
    return saved.mode == layout.mode == BY_THE_DATA


def reshard(saved: Saved, template: Position, layout: Layout) -> Resharded:
    """The ranges for the rank that has `layout`. All else is taken from `template`."""
    assert template.layout is not None
    remainders = _remainders(saved, template.layout.world)
    if layout.world == template.layout.world:
        # Workers or batch size may have changed on this rank alone, so it must not count on the others to deal.
        return _own_share(remainders[layout.rank], template, layout)

    ranges, ranks = _ranges_for(layout, remainders)
    position = _position_at(_top_of(Remainder(remainders[0].shard_list, ranges)), template, layout)
    # Shards do not come out even, so the ranks will have to feed each other.
    return Resharded(replace(position, rebalanced=True), ranks)


def _remainders(saved: Saved, world: int) -> list[Remainder]:
    """One for each old rank. Raises unless they add up to the rest of the epoch."""
    positions = {rank: position for rank, position in sorted(saved.items()) if position is not None}
    parts = [position.layout.rank for position in positions.values() if position.layout is not None]
    lost = sorted(set(range(world)) - set(parts))
    if lost:
        raise IncompatibleError(f"the position of old rank {lost[0]} is not there")
    if parts != sorted(saved):
        raise IncompatibleError("several old ranks have read the same part of the data")
    ahead = [rank for rank, position in positions.items() if not position.is_mid_epoch]
    if ahead:
        raise IncompatibleError(f"old rank {ahead[0]} was no longer in the epoch")

    cursors = [cursor_of(position) for position in positions.values()]
    known = [cursor.remainder for cursor in cursors if cursor is not None and cursor.remainder is not None]
    remainders = []
    for cursor in cursors:
        if cursor is not None and cursor.remainder is not None:
            remainders.append(cursor.remainder)
        elif cursor is not None and cursor.place.is_end and known:
            remainders.append(Remainder(known[0].shard_list))
        else:
            raise IncompatibleError("the checkpoint does not say which samples are left")
    _check_no_conflict(remainders)
    return remainders


def _check_no_conflict(remainders: list[Remainder]) -> None:
    for remainder in remainders:
        if remainder.incompatibility is not None:
            raise IncompatibleError(remainder.incompatibility)
    if len({remainder.shard_list for remainder in remainders}) > 1:
        raise IncompatibleError("the old ranks had different lists of shards")
    shards = [entry.shard for remainder in remainders for entry in remainder.ranges]
    if len(set(shards)) < len(shards):
        raise IncompatibleError("several old ranks or workers were to read the same shard")


def _ranges_for(layout: Layout, remainders: list[Remainder]) -> tuple[tuple[ShardRanges, ...], frozenset[int]]:
    """A rank's ranges, and the old ranks that had begun some of them."""
    begun = [
        (rank, entry)
        for rank, remainder in enumerate(remainders)
        for entry in remainder.ranges
        if entry.byte_ranges is not None
    ]
    whole = [entry for entry in in_turns(remainder.ranges for remainder in remainders) if entry.byte_ranges is None]

    # Going round the ranks decides how many begun shards each gets. It gets neighbours, which come from few files.
    counts = [len(range(rank, len(begun), layout.world)) for rank in range(layout.world)]
    first = sum(counts[: layout.rank])
    own_begun = begun[first : first + counts[layout.rank]]
    # The round goes on with the whole shards.
    own_whole = whole[(layout.rank - len(begun)) % layout.world :: layout.world]
    ranges = [entry for _, entry in own_begun] + own_whole
    old_ranks = frozenset(rank for rank, _ in own_begun)
    return tuple(ranges), old_ranks


def _own_share(remainder: Remainder, own: Position, layout: Layout) -> Resharded:
    cursor = cursor_of(own)
    assert cursor is not None and own.layout is not None
    ranks = frozenset({layout.rank})
    # Without workers, the batches drew from the model's generators, which no worker can share.
    has_workers_states = cursor.place.snapshot_at > 0 and any(own.layout.settings.get(WORKERS, ()))
    if has_workers_states and not cursor.place.is_end and _differ_only_in_workers(own.layout, layout):
        return Resharded(_position_at(replace(cursor, is_resharded=True), own, layout), ranks, exact=True)
    return Resharded(_position_at(_top_of(remainder), own, layout), ranks)


def _differ_only_in_workers(saved: Layout, layout: Layout) -> bool:
    def without_workers(each: Layout) -> tuple[object, ...]:
        return each.batch_size, each.split_batches, each.settings | {WORKERS: None}

    return without_workers(saved) == without_workers(layout)


def _top_of(remainder: Remainder) -> AdaptedCursor:
    return AdaptedCursor(AdaptedPlace(), rng_log=[], remainder=remainder, is_resharded=True)


def _position_at(cursor: AdaptedCursor, template: Position, layout: Layout) -> Position:
    """It keeps nothing of the loader's history, so that the next epoch is that of a fresh run."""
    assert template.in_epoch is not None
    start = AdaptedHistory(between=None, launch=None, attributes=None)
    in_epoch = replace(template.in_epoch, start=start, cursor=cursor)
    if cursor.place.snapshot is None:  # Other batches follow than the saved run had read ahead.
        in_epoch = replace(in_epoch, ahead=0, next_batch=None)
    return replace(template, layout=layout, in_epoch=in_epoch, carry_over=None)
