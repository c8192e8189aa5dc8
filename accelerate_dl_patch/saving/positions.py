"""Reading the positions that all ranks have saved in one checkpoint.

Each file is read and checked by one rank of the group, and only its summary goes to the others. A rank that turns out
to need the whole of another's position reads it from its own disk, or is sent it by a rank that has it.
"""

import io
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checkpoint import files
from ..checkpoint.files import EARLIER, Key, PositionFile, SaveId
from ..checkpoint.position import Position
from ..errors import CheckpointError
from ..messages import warn_inexact
from ..ranks.group import Group
from .survey import survey


class SavedPositions:
    """Making one raises on all ranks of the group if the checkpoint is incomplete or damaged. It changes nothing."""

    def __init__(self, folder: Path, rank: int, group: Group) -> None:
        self.folder = folder
        self.rank = rank
        self.group = group
        self._survey = survey(folder, group, sees_all_disks=group.everyone or rank == 0)
        self._place = group.place  # in the survey
        contents = self._survey.contents
        if contents.error is not None:
            raise CheckpointError(contents.error)
        self._whole: dict[Key, PositionFile] = {}
        self._summaries: dict[Key, PositionFile] = group.combine(group.attempt(self._read_my_share), _merged)
        self._loaders_by_rank = {key.rank: file.loaders for key, file in self._summaries.items()}
        self.processes = 0  # if the checkpoint is stock's
        self.ranks: list[int] = []  # that have saved
        if self._summaries:
            self.processes = self._summaries[min(self._summaries, key=lambda key: key.rank)].processes
            self.ranks = sorted(rank for rank in self._loaders_by_rank if rank < self.processes)
            self._check()
        if contents.unfinished is not None:
            warn_inexact(f"{folder} is loaded although {contents.unfinished}. That rank's random draws may differ.")

    def _read_my_share(self) -> dict[Key, PositionFile]:
        summaries = {}
        for key in sorted(self._survey.contents.holders):
            if self._survey.reader_of(key) != self._place:
                continue
            file = files.read(self.folder / key.name)
            samples = file.samples if files.has_samples(self.folder, key, file) else None
            summary = file.position.summary() if samples is None else samples.summary
            summaries[key] = replace(file, position=summary, run={"serial": file.run["serial"]}, samples=samples)
            if key.rank == self.rank and samples is None:
                self._whole[key] = file
        return summaries

    def _check(self) -> None:
        saves = []
        for rank in self.ranks:
            keys = [Key(loader, rank) for loader in self._loaders_by_rank[rank]]
            if missing := [key for key in keys if key not in self._summaries]:
                raise CheckpointError(f"{self.folder / missing[0].name} is missing. {EARLIER}")
            own = [self._summaries[key] for key in keys]
            saves.append(own[0].save or SaveId.of(own[0].run["serial"], [file.position for file in own]))
        if not saves or not all(save.is_same_save(saves[0]) for save in saves):
            raise CheckpointError(
                f"{self.folder} mixes files from different saves. The job probably died while overwriting it. "
                "Resume from another checkpoint."
            )

    @property
    def nearest_rank(self) -> int:
        return self.rank if self.rank in self.ranks else self.ranks[0]

    @property
    def loaders(self) -> tuple[int, ...]:
        """The numbers of those that the nearest rank has saved."""
        return self._loaders_by_rank[self.nearest_rank] if self.ranks else ()

    def of(self, loader: int) -> dict[int, Position | None]:
        """Each rank's position: whole if it has been fetched, and a summary if not."""
        found = {rank: self._summaries.get(Key(loader, rank)) for rank in range(self.processes)}
        found |= {key.rank: file for key, file in self._whole.items() if key.loader == loader}
        return {rank: file.position if file else None for rank, file in found.items()}

    def run(self) -> dict[str, Any]:
        """What was saved beside the positions, by this rank or else by the first. Its file has to be fetched."""
        return self._whole[Key(self.loaders[0], self.nearest_rank)].run

    def _path_of_whole(self, key: Key) -> Path:
        return self.folder / (key.name if self._summaries[key].samples is None else key.samples_name)

    def fetch(self, keys: Iterable[Key]) -> None:
        """Get the whole of these positions. All ranks of the group have to call this."""
        wanted = sorted(set(keys) - self._whole.keys())
        senders = {key: self._survey.reader_of(key) for key in wanted if not self._survey.has(self._place, key)}
        received = self.group.fetch(senders, lambda key: self._path_of_whole(key).read_bytes())

        def parse() -> None:
            for key in wanted:
                path = self._path_of_whole(key)
                is_sent = key in received
                self._whole[key] = files.parse(io.BytesIO(received.pop(key)), path) if is_sent else files.read(path)

        self.group.attempt(parse)

    def go_on_alone(self) -> None:
        """After the load, for a loader that is prepared later, and maybe on this rank only."""
        self.group = Group()

    def can_fetch(self, key: Key) -> bool:
        if self.group.everyone:
            return key in self._summaries
        return key in self._whole or self._survey.has(self._place, key)


def _merged(shares: list[dict[Key, PositionFile]]) -> dict[Key, PositionFile]:
    return {key: summary for share in shares for key, summary in share.items()}
