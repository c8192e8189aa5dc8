"""Finishing an epoch over shards with other ranks, workers or batch sizes.

Each old rank has saved its `Remainder`. If the ranks are the same, each keeps its own. If not, all pieces are dealt
again, so new ranks get work as long as there are as many unfinished shards as ranks. Every rank works out the same deal
from the outlines, and needs the whole position only of the ranks whose begun shards it gets.

If only the workers have changed, a rank keeps the library's state instead, and so its batches stay the same.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from .layout import WORKERS, Layout
from .position import Position
from .remainder import Piece, Remainder, in_turns
from .states import AdaptedCursor, AdaptedHistory, AdaptedPlace


@dataclass(frozen=True)
class Share:
    position: Position  # in the new layout, as if this rank had saved it
    ranks: frozenset[int]  # whose positions it was made from
    exact: bool = False  # whether its batches are those that the saved run would have had


def cursor_of(position: Position | None) -> AdaptedCursor | None:
    """None unless it is a position inside an epoch of another library's loader."""
    if position is None or position.in_epoch is None:
        return None
    cursor = position.in_epoch.cursor
    return cursor if isinstance(cursor, AdaptedCursor) else None


def was_redealt(position: Position | None) -> bool:
    """If so, reading its epoch from the top does not lead to it."""
    cursor = cursor_of(position)
    return cursor is not None and cursor.is_redealt


def reshard_adapted(saved: Mapping[int, Position | None], nearest: int, layout: Layout) -> Share | str:
    """The share of the rank that has `layout`, or why it has none. All else comes from the position of `nearest`."""
    template = saved[nearest]
    assert template is not None and template.layout is not None
    remainders = _remainders(saved, template.layout.world)
    if isinstance(remainders, str):
        return remainders
    if layout.has_parts_of(template.layout):
        # Workers or batch size may have changed on this rank alone, so it must not count on the others to deal.
        return _own_share(remainders[layout.rank], template, layout)

    pieces, ranks = _pieces_for(layout, remainders)
    position = _position_at(_top_of(Remainder(remainders[0].shard_list, pieces)), template, layout)
    # Shards do not come out even, so the ranks will have to feed each other.
    return Share(replace(position, traded=True), ranks)


def _remainders(saved: Mapping[int, Position | None], world: int) -> list[Remainder] | str:
    """One for each old rank, or why they do not add up to the rest of the epoch."""
    positions = {rank: position for rank, position in sorted(saved.items()) if position is not None}
    parts = [position.layout.rank for position in positions.values() if position.layout is not None]
    lost = sorted(set(range(world)) - set(parts))
    if lost:
        return f"the position of old rank {lost[0]} is not there"
    if parts != sorted(saved):
        return "several old ranks have read the same part of the data"
    ahead = [rank for rank, position in positions.items() if not position.is_mid_epoch]
    if ahead:
        return f"old rank {ahead[0]} was no longer in the epoch"

    cursors = [cursor_of(position) for position in positions.values()]
    known = [cursor.remainder for cursor in cursors if cursor is not None and cursor.remainder is not None]
    remainders = []
    for cursor in cursors:
        if cursor is not None and cursor.remainder is not None:
            remainders.append(cursor.remainder)
        elif cursor is not None and cursor.place.is_end and known:
            remainders.append(Remainder(known[0].shard_list))
        else:
            return "the checkpoint does not say which samples are left"
    return _conflict_among(remainders) or remainders


def _conflict_among(remainders: list[Remainder]) -> str | None:
    for remainder in remainders:
        if remainder.obstacle is not None:
            return remainder.obstacle
    if len({remainder.shard_list for remainder in remainders}) > 1:
        return "the old ranks had different lists of shards"
    shards = [piece.shard for remainder in remainders for piece in remainder.pieces]
    if len(set(shards)) < len(shards):
        return "several old ranks or workers were to read the same shard"
    return None


def _pieces_for(layout: Layout, remainders: list[Remainder]) -> tuple[tuple[Piece, ...], frozenset[int]]:
    """A rank's pieces, and the old ranks that had begun some of them."""
    begun = [
        (rank, piece)
        for rank, remainder in enumerate(remainders)
        for piece in remainder.pieces
        if piece.stretches is not None
    ]
    whole = [piece for piece in in_turns(remainder.pieces for remainder in remainders) if piece.stretches is None]

    # Going round the ranks decides how many begun shards each gets. It gets neighbours, which come from few files.
    counts = [len(range(rank, len(begun), layout.world)) for rank in range(layout.world)]
    first = sum(counts[: layout.rank])
    own_begun = begun[first : first + counts[layout.rank]]
    # The round goes on with the whole shards.
    own_whole = whole[(layout.rank - len(begun)) % layout.world :: layout.world]
    pieces = [piece for _, piece in own_begun] + own_whole
    old_ranks = frozenset(rank for rank, _ in own_begun)
    return tuple(pieces), old_ranks


def _own_share(remainder: Remainder, own: Position, layout: Layout) -> Share:
    cursor = cursor_of(own)
    assert cursor is not None and own.layout is not None
    ranks = frozenset({layout.rank})
    # Without workers, the batches drew from the model's generators, which no worker can share.
    has_workers_states = cursor.place.anchored > 0 and any(own.layout.settings.get(WORKERS, ()))
    if has_workers_states and not cursor.place.is_end and layout.has_batches_of(own.layout):
        return Share(_position_at(replace(cursor, is_redealt=True), own, layout), ranks, exact=True)
    return Share(_position_at(_top_of(remainder), own, layout), ranks)


def _top_of(remainder: Remainder) -> AdaptedCursor:
    return AdaptedCursor(AdaptedPlace(), rng_log=[], remainder=remainder, is_redealt=True)


def _position_at(cursor: AdaptedCursor, template: Position, layout: Layout) -> Position:
    """It keeps nothing of the loader's history, so that the next epoch is that of a fresh run."""
    assert template.in_epoch is not None
    start = AdaptedHistory(between=None, launch=None, attributes=None)
    in_epoch = replace(template.in_epoch, start=start, cursor=cursor)
    if cursor.place.anchor is None:  # Other batches follow than the saved run had read ahead.
        in_epoch = replace(in_epoch, ahead=0, next_batch=None)
    return replace(template, layout=layout, in_epoch=in_epoch, carry_over=None)
