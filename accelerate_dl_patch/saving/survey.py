"""Whether a checkpoint is complete, and which rank can read each of its files.

The ranks may share one disk, have one per node, or come back on other nodes than they saved on. If they judged by what
they see alone, they could resume from different steps. So one rank for each disk reports a `View` of the folder, and
`judge` finds in all views together which files make up the checkpoint, and who has each.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from ..checkpoint import files, migrate
from ..checkpoint.files import (
    EARLIER,
    RECORD_NAME,
    SAMPLES_FOLDER,
    Header,
    Key,
    Record,
    digest,
    read_record,
    record_path,
)
from ..process import process_count, process_rank
from ..ranks.group import Group


@dataclass(frozen=True)
class View:
    """What one disk holds of a folder."""

    headers: dict[Key, Header | None] = field(default_factory=dict)  # None for a damaged file
    records: dict[int, Record] = field(default_factory=dict)  # by rank
    markers: tuple[int, ...] = ()
    has_other_files: bool = False


@dataclass(frozen=True)
class Contents:
    holders: dict[Key, list[int]] = field(default_factory=dict)  # the places of the views that have each position file
    unfinished: str | None = None  # why the save counts as cut short
    error: str | None = None  # why it cannot be loaded
    all_finished: bool = False  # whether every rank is known to have taken part

    @property
    def is_complete(self) -> bool:
        """Damage after the save does not make it any less so: it must be neither passed over nor overwritten."""
        return self.unfinished is None


def listing(folder: Path) -> list[str]:
    """Empty for a folder that is not there, or is someone else's. A passing fault of the disk is raised."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def view_of(folder: Path) -> View:
    view = View()
    markers = []
    has_other_files = False
    for name in listing(folder):
        if found := files.POSITION_NAME.fullmatch(name):
            view.headers[Key(int(found[1]), int(found[2]))] = files.read_header(folder / name)
        elif found := RECORD_NAME.fullmatch(name):
            if (record := read_record(folder / name)) is not None:
                view.records[int(found[1])] = record
        elif found := migrate.UNFINISHED_MARKER.fullmatch(name):
            markers.append(int(found[1]))
        elif name != SAMPLES_FOLDER.parts[0]:
            has_other_files = True
    return View(view.headers, view.records, tuple(markers), has_other_files)


def judge(folder: Path, views: Sequence[View], sees_all_disks: bool = True) -> Contents:
    holders: dict[Key, list[int]] = {}
    for place, view in enumerate(views):
        for key in view.headers:
            holders.setdefault(key, []).append(place)
    records = _newest_records(views)
    if records and holders:
        is_rank_zero_elsewhere = not sees_all_disks and not any(key.rank == 0 for key in holders)
        return _judge_records(folder, views, records, is_rank_zero_elsewhere)

    formats = {header.format for view in views for header in view.headers.values() if header}
    markers = [rank for view in views for rank in view.markers]
    if (rank := migrate.unfinished_rank(markers, formats)) is not None:
        return _cut_short(folder, rank)
    if not any(view.has_other_files for view in views):
        damaged = "".join(f" {folder / key.name} is damaged or alone." for key in sorted(holders)[:1])
        return Contents(unfinished="it is empty", error=f"{folder} is incomplete.{damaged} Use an earlier one.")
    return Contents(holders)  # an older format's, or without `holders` stock's


def _newest_records(views: Sequence[View]) -> dict[int, Record]:
    found = [entry for view in views for entry in view.records.items()]
    return dict(sorted(found, key=lambda entry: entry[1].time))


def _cut_short(folder: Path, rank: int) -> Contents:
    reason = f"rank {rank} never finished saving it"
    record = record_path(folder, rank).name
    return Contents(
        unfinished=reason, error=f"{folder} is incomplete: {reason}, or {record} is lost. Use an earlier checkpoint."
    )


def _judge_records(
    folder: Path, views: Sequence[View], records: dict[int, Record], is_rank_zero_elsewhere: bool
) -> Contents:
    # Rank 0 writes the model. Without its record, only one that vouches for all ranks, or for this node, will do.
    vouching = (record for record in records.values() if record.all_finished or is_rank_zero_elsewhere)
    leading = records.get(0) or next(vouching, None)
    if leading is None:
        return _cut_short(folder, 0)
    current = {rank: record for rank, record in records.items() if record.save.is_same_save(leading.save)}
    mixed = f"{folder} mixes files from different saves. The job probably died while overwriting it. Use another one."
    if any(view.records and not any(record in current.values() for record in view.records.values()) for view in views):
        return Contents(unfinished="a node holds another save under its name", error=mixed)

    holders: dict[Key, list[int]] = {}
    unfinished = error = None
    for rank in range(leading.processes):
        if rank in current:
            for loader, checksum in zip(current[rank].loaders, current[rank].checksums, strict=True):
                key = Key(loader, rank)
                holders[key] = _holders(views, key, checksum)
                if not holders[key] and any(key in view.headers for view in views):
                    return Contents(unfinished="it was being overwritten", error=f"{mixed} See {key.name}.")
                if not holders[key]:
                    error = f"{folder / key.name} is missing. {EARLIER}"
        elif rank not in records and (begun := _unrecorded(views, rank, leading.loaders)):
            holders |= begun
            if not leading.all_finished:
                unfinished = f"rank {rank} never finished saving it"
    return Contents(holders, unfinished, error, leading.all_finished)


def _holders(views: Sequence[View], key: Key, checksum: str) -> list[int]:
    """Who has the file that was recorded. Failing that, who has a damaged one, so that reading it tells the cause."""
    found = {place: view.headers[key] for place, view in enumerate(views) if key in view.headers}
    whole = [place for place, header in found.items() if header and header.checksum == checksum]
    return whole or [place for place, header in found.items() if header is None]


def _unrecorded(views: Sequence[View], rank: int, loaders: Sequence[int]) -> dict[Key, list[int]]:
    """The files of a rank that has begun this save. Those of older formats are left over from another."""
    holders: dict[Key, list[int]] = {}
    for place, view in enumerate(views):
        for key in (Key(loader, rank) for loader in loaders):
            header = view.headers.get(key)
            is_left_over = header is not None and not migrate.has_completion_records(header.format)
            if key in view.headers and not is_left_over:
                holders.setdefault(key, []).append(place)
    return holders


TRAINER_STATE = "trainer_state.json"
_MOST_RANKS_THAT_LOOK_ALONE = 64  # Each then reads every rank's files, which a larger job shares out.


@dataclass(frozen=True)
class DiskSurvey:
    contents: Contents  # Its `holders` are disks.
    ranks_by_disk: list[list[int]]  # places in the group

    @cached_property
    def _disks(self) -> dict[int, int]:
        return {rank: disk for disk, ranks in enumerate(self.ranks_by_disk) for rank in ranks}

    def has(self, rank: int, key: Key) -> bool:
        return self._disks.get(rank) in self.contents.holders.get(key, ())

    def reader_of(self, key: Key) -> int:
        """The rank that has saved the file if that can, so that the reading is shared out."""
        if self.has(key.rank, key):
            return key.rank
        disks = self.contents.holders[key]
        ranks = self.ranks_by_disk[disks[key.rank % len(disks)]]
        return ranks[key.rank % len(ranks)]


def survey(folder: Path, group: Group, sees_all_disks: bool = True) -> DiskSurvey:
    """Unless the group `sees_all_disks`, a folder that has nothing of rank 0 may be another rank's own."""
    # Ranks that see the same files are on the same disk, and only the first of them reads it.
    ranks_by_disk = group.combine(_identity_of_disk(folder), _grouped)
    is_first = any(ranks[0] == group.place for ranks in ranks_by_disk)
    contents = group.combine(view_of(folder) if is_first else None, partial(_judged, folder, sees_all_disks))
    return DiskSurvey(contents, ranks_by_disk)


def _grouped(disks: list[str]) -> list[list[int]]:
    ranks_by_disk: dict[str, list[int]] = {}
    for rank, disk in enumerate(disks):
        ranks_by_disk.setdefault(disk, []).append(rank)
    return list(ranks_by_disk.values())


def _judged(folder: Path, sees_all_disks: bool, views: list[View | None]) -> Contents:
    return judge(folder, [view for view in views if view is not None], sees_all_disks)


def _identity_of_disk(folder: Path) -> str:
    names = listing(folder)
    records = [name for name in names if RECORD_NAME.fullmatch(name)]
    return digest((names, [read_record(folder / name) for name in records[:1]]))


def is_one_machine() -> bool:
    """Whether the launcher says so. All ranks then see the same disk, and none can tell another anything new."""
    return process_count() == 1 or os.environ.get("LOCAL_WORLD_SIZE") == str(process_count())


def own_disk_suffices(folder: Path) -> bool:
    """Whether this rank can load `folder` without the others."""
    if process_count() > _MOST_RANKS_THAT_LOOK_ALONE:
        return False
    view = view_of(folder)
    records = view.records
    processes = {record.processes for record in records.values()}
    has_all_ranks = len(processes) == 1 and records.keys() >= set(range(max(processes)))
    if is_one_machine():  # Stock's checkpoints have no records. The main process may save alone, or each rank apart.
        savers = {key.rank for key in view.headers} | records.keys()
        is_of_one_rank = records.keys() <= {0} or savers == {process_rank()}
        return has_all_ranks or (is_of_one_rank and processes <= {process_count()})
    # After a resize the new nodes have copies, and one that lacks some files has to get them from this rank.
    return has_all_ranks and processes == {process_count()}


def lacks_trainer_state(folder: Path, of_trainer: bool = False) -> bool:
    """Trainer writes that file last, after the ranks' records."""
    names = listing(folder)
    if not names or not (of_trainer or any(name.startswith("rng_state") for name in names)):
        return False
    try:
        json.loads((folder / TRAINER_STATE).read_bytes())
    except (OSError, ValueError, RecursionError):
        return True
    return False
