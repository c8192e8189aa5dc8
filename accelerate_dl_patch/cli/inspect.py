"""`inspect`: what a checkpoint's position files say, and whether it can be loaded.

The judgement is that of the code that loads a checkpoint, so that the two cannot disagree. It is made from this
machine's disk alone. With a disk per node, the other nodes' ranks show up as having no files.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import integrations  # noqa: F401  It adds the types of other libraries that a checkpoint may hold.
from ..checkpoint import files
from ..checkpoint.stored import as_plain
from ..errors import CheckpointError
from ..ranks.group import Group
from ..saving.positions import SavedPositions
from ..saving.survey import TRAINER_STATE, View, judge, lacks_trainer_state, view_of


@dataclass(frozen=True)
class PositionSummary:
    """One position file."""

    loader: int
    rank: int
    epoch: int
    step: int
    finished: bool  # whether that step was the epoch's last
    samples: int | None
    layout: dict[str, Any] | None
    bytes: int
    format: int
    processes: int  # that were running
    samples_file: str | None  # that holds training samples
    replays: bool  # whether this copy lacks that file, and so has to read its epoch again

    def __str__(self) -> str:
        text = f"loader {self.loader}, rank {self.rank}: epoch {self.epoch}, step {self.step}"
        if self.finished:
            text += " (its last)"
        if self.samples is not None:
            text += f", {self.samples} samples"
        text += f", {self.bytes} bytes, format {self.format}"
        if self.samples_file is not None:
            text += f", with samples in {self.samples_file}"
        if self.replays:
            text += ", without its samples, so a resume reads the epoch again"
        if self.layout:
            text += "\n    " + ", ".join(f"{name}={value}" for name, value in self.layout.items())
        return text


@dataclass(frozen=True)
class Inspection:
    whole: bool
    positions: list[PositionSummary]
    ranks_without_files: list[int]
    problems: list[str]

    def __str__(self) -> str:
        lines = [str(position) for position in self.positions]
        if self.whole and self.ranks_without_files:
            lines.append(
                f"Ranks {self.ranks_without_files} have no files here. That is usual if only the main process saves, "
                "or if each node has its own disk."
            )
        lines += self.problems
        lines.append("The files are whole." if self.whole else "The files are NOT whole.")
        return "\n".join(lines)


def inspect(checkpoint: str) -> Inspection:
    folder = Path(checkpoint)
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder. Pass one that save_state or Trainer wrote.")
    view = view_of(folder)
    positions = []
    problems = []
    for key in sorted(view.headers):
        try:
            positions.append(_summarize(folder, key, view))
        except CheckpointError as error:
            problems.append(str(error))
    problems = problems or _problems_of_the_whole(folder, view)
    ranks = set(range(positions[0].processes if positions else 0))
    return Inspection(not problems, positions, sorted(ranks - {key.rank for key in view.headers}), problems)


def _summarize(folder: Path, key: files.Key, view: View) -> PositionSummary:
    path = folder / key.name
    file = files.read(path)
    header = view.headers[key]
    assert header is not None  # The file could be read.
    position = file.position
    has_samples = files.has_samples(folder, key, file)
    if has_samples:
        files.read(folder / key.samples_name)
    return PositionSummary(
        loader=key.loader,
        rank=key.rank,
        epoch=position.epoch,
        step=position.step,
        finished=position.finished,
        samples=position.samples,
        layout=as_plain(position.layout) if position.layout else None,
        bytes=path.stat().st_size,
        format=header.format,
        processes=file.processes,
        samples_file=str(key.samples_name) if has_samples else None,
        replays=position.lacks_samples and not has_samples,
    )


def _problems_of_the_whole(folder: Path, view: View) -> list[str]:
    """Each file is sound, but some may be missing, or be from another save."""
    if not view.headers:
        if view.records:
            return [f"{folder} has lost its dl_position_* files. A load would start the data anew."]
        return [f"{folder} has no dl_position_* files. It was written without the patch, or not at all."]
    contents = judge(folder, [view])
    if contents.error is not None:
        return [contents.error]
    if contents.unfinished is not None:
        return [f"{folder} is incomplete: {contents.unfinished}. It loads, but that rank's random draws may differ."]
    try:
        SavedPositions(folder, 0, Group())
    except CheckpointError as error:
        return [str(error)]
    if lacks_trainer_state(folder):
        return [f"{folder} is incomplete: Trainer never finished its {TRAINER_STATE}. Use an earlier checkpoint."]
    return []
