"""`inspect`: what a checkpoint's position files say."""

from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from ..checkpoint import files
from ..errors import CheckpointError


@dataclass
class Inspection:
    whole: bool = True
    positions: list[dict[str, Any]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.whole

    def __str__(self) -> str:
        lines = [
            f"loader {each['loader']}, rank {each['rank']}: epoch {each['epoch']}, step {each['step']}"
            + (" (its last)" if each["finished"] else "")
            + ("" if each["samples"] is None else f", {each['samples']} samples")
            + f", {each['bytes']} bytes\n    "
            + ", ".join(f"{name}={value}" for name, value in (each["layout"] or {}).items())
            for each in self.positions
        ]
        return "\n".join([*lines, *self.problems, "The files are whole." if self.whole else "The files are NOT whole."])


def inspect(checkpoint: str) -> Inspection:
    folder = Path(checkpoint)
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder. Pass one that save_state or Trainer wrote.")
    result, records = Inspection(), dict[tuple[int, int], files.Record | None]()

    def read(loader: int, rank: int) -> None:
        try:
            records[loader, rank] = files.read(folder, loader, rank)
        except CheckpointError as error:
            records[loader, rank] = None
            result.problems.append(str(error))

    for key in files.present(folder):
        read(*key)
    if first := next(filter(None, records.values()), None):
        for key in sorted(set(product(range(first.loaders), range(first.processes))) - set(records)):
            read(*key)
    try:
        files.check_finished(folder)
        if not result.problems and first:
            ranks = [[records[loader, rank] for loader in range(first.loaders)] for rank in range(first.processes)]
            files.check_one_save(folder, [files.stamp(list(filter(None, each))) for each in ranks])
    except CheckpointError as error:
        result.problems.append(str(error))
    if not records:
        result.problems.append(f"{folder} has no dl_position_* files. It was written without the patch, or not at all.")
    for (loader, rank), record in sorted(records.items()):
        if record is not None:
            shown = {
                name: getattr(record.position, name) for name in ("epoch", "step", "finished", "samples", "layout")
            }
            size = files.path_of(folder, loader, rank).stat().st_size
            result.positions.append({"loader": loader, "rank": rank, **shown, "bytes": size})
    result.whole = not result.problems
    return result
