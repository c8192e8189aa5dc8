"""Reading the positions that all ranks have saved in one checkpoint.

Each file is read and checked by one rank, and only its outline goes to the others. A rank that turns out to need the
whole of another's position reads it from its own disk, or is sent it by a rank that has it.
"""

import io
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checkpoint import files
from ..checkpoint.files import EARLIER, Key, PositionFile
from ..checkpoint.folder import Contents, listing
from ..checkpoint.position import Position
from ..errors import CheckpointError
from ..messages import explain
from ..ranks.meetings import Party
from .survey import survey


def party_for(folder: Path, rank: int) -> Party:
    """All ranks load together. One that is left alone goes ahead, unless it needs the others for its position."""
    names = listing(folder)
    has_positions = any(map(files.POSITION_NAME.fullmatch, names))
    return Party.of_those_who_come("load the checkpoint", insist=has_positions and Key(0, rank).name not in names)


class SavedPositions:
    """Making one raises on all ranks if the checkpoint is incomplete or damaged. It changes nothing."""

    def __init__(self, folder: Path, rank: int, party: Party) -> None:
        self.folder = folder
        self.rank = rank
        self.party = party
        self._contents: Contents = survey(folder, party)
        if self._contents.error is not None:
            raise CheckpointError(self._contents.error)
        self._whole: dict[Key, PositionFile] = {}
        outlines = party.attempt(self._read_my_share)
        self._outlines = {key: outline for own in party.gather(outlines) for key, outline in own.items()}
        self.loaders = self.processes = 0  # if the checkpoint is stock's
        if self._outlines:
            self._check()
        if self._contents.unfinished is not None:
            explain(f"{folder} is loaded although {self._contents.unfinished}. That rank's random draws may differ.")

    def _read_my_share(self) -> dict[Key, PositionFile]:
        outlines = {}
        for key, holders in sorted(self._contents.holders.items()):
            is_own = key.rank == self.rank
            if self._reader_of(key, holders) == self.party.place:
                file = files.read(self.folder / key.name)
                outlines[key] = replace(file, position=file.position.outline(), run={"serial": file.run["serial"]})
                if is_own:
                    self._whole[key] = file
        return outlines

    def _reader_of(self, key: Key, holders: list[int]) -> int:
        return key.rank if key.rank in holders else holders[key.rank % len(holders)]

    def _check(self) -> None:
        first = self._outlines[min(self._outlines)]
        self.loaders = first.loaders
        self.processes = first.processes
        saves = []
        for rank in self.ranks:
            keys = [Key(loader, rank) for loader in range(self.loaders)]
            if missing := [key for key in keys if key not in self._outlines]:
                raise CheckpointError(f"{self.folder / missing[0].name} is missing. {EARLIER}")
            own = [self._outlines[key] for key in keys]
            saves.append(files.save_id(own[0].run["serial"], [file.position for file in own]))
        if not all(save.is_same_save(saves[0]) for save in saves):
            raise CheckpointError(
                f"{self.folder} mixes files from different saves. The job probably died while overwriting it. "
                "Resume from another checkpoint."
            )

    @property
    def ranks(self) -> list[int]:
        """That have saved."""
        return sorted({key.rank for key in self._outlines if key.rank < self.processes})

    @property
    def nearest_rank(self) -> int:
        return self.rank if self.rank in self.ranks else self.ranks[0]

    def of(self, loader: int) -> dict[int, Position | None]:
        """Each rank's position: whole if it has been fetched, and an outline if not."""
        found = {rank: self._outlines.get(Key(loader, rank)) for rank in range(self.processes)}
        found |= {key.rank: file for key, file in self._whole.items() if key.loader == loader}
        return {rank: file.position if file else None for rank, file in found.items()}

    def run(self) -> dict[str, Any]:
        """What was saved beside the positions, by this rank or else by the first. Its file has to be fetched."""
        return self._whole[Key(0, self.nearest_rank)].run

    def fetch(self, keys: Iterable[Key]) -> None:
        """Get the whole of these positions. All ranks of the party have to call this."""
        wanted = set(keys) - self._whole.keys()
        elsewhere = {key for key in wanted if self.party.place not in self._contents.holders[key]}
        received: dict[Key, bytes] = {}
        for key in sorted(set().union(*self.party.gather(elsewhere))):
            sender = self._reader_of(key, self._contents.holders[key])
            content = (self.folder / key.name).read_bytes() if sender == self.party.place else None
            content = self.party.broadcast(content, sender)
            if key in elsewhere:
                received[key] = content

        def parse() -> None:
            for key in sorted(wanted):
                path = self.folder / key.name
                self._whole[key] = (
                    files.parse(io.BytesIO(received.pop(key)), path) if key in received else files.read(path)
                )

        self.party.attempt(parse)

    def go_on_alone(self) -> None:
        """After the load, for a loader that is prepared later, and maybe on this rank only."""
        place = self.party.place
        holders = {key: [0] for key, ranks in self._contents.holders.items() if place in ranks or key in self._whole}
        self._contents = replace(self._contents, holders=holders)
        self.party = Party(everyone=False)

    def can_fetch(self, key: Key) -> bool:
        return key in self._contents.holders
