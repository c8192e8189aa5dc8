"""Saving and loading the positions of several loaders together, for Accelerate's checkpoints and Trainer's."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..checkpoint import files, stock
from ..checkpoint.position import Position
from ..messages import warn_once
from ..ranks.channel import on_all_ranks
from .base import Loader


def read_positions(
    folder: Path, loaders: Sequence[Loader], rank: int, processes: int, check: Callable[[], None] = lambda: None
) -> tuple[list[Position | None], dict[str, Any] | None]:
    """A position that fits each loader, and what was saved beside them. Changes nothing, and raises on all ranks."""

    def attempt() -> tuple[list[Position | None], list[files.Record]]:
        records = files.read_for_rank(folder, rank, processes)
        check()
        if not records:
            return _stock_positions(folder, loaders), records
        if len(records) != len(loaders):
            warn_once(
                f"The checkpoint holds the positions of {len(records)} loaders, but {len(loaders)} are prepared. "
                "They are matched in order. Prepare every loader before load_state."
            )
        fitted = [loader._fit(record.position) for record, loader in zip(records, loaders, strict=False)]
        return [*fitted, *[None] * (len(loaders) - len(records))], records

    (positions, records), stamps = on_all_ranks("load the checkpoint", attempt, lambda found: files.stamp(found[1]))
    files.check_one_save(folder, stamps)
    return positions, records[0].run if records else None


def _stock_positions(folder: Path, loaders: Sequence[Loader]) -> list[Position | None]:
    states = [stock.read(folder, index) for index in range(len(loaders))]
    if not any(states):
        warn_once(
            f"{folder} was written without accelerate_dl_patch and holds no data position. As in stock, a shuffled "
            "epoch may get another order, and a stream is replayed. Checkpoints from now on are exact."
        )
    return [loader._read_state(state) if state else None for loader, state in zip(loaders, states, strict=True)]
