"""Looking at a checkpoint's folder together, so that all ranks come to the same judgement of it.

Each node may have a disk of its own. If ranks judged by what they see alone, they could resume from different steps.
"""

import json
import os
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from ..checkpoint.files import Key
from ..checkpoint.folder import Contents, View, judge, listing, view_of
from ..checkpoint.records import RECORD_NAME, digest, read_record
from ..process import process_count, process_rank
from ..ranks.group import Group

TRAINER_STATE = "trainer_state.json"
_MOST_RANKS_THAT_LOOK_ALONE = 64  # Each then reads every rank's files, which a larger job shares out.


@dataclass(frozen=True)
class Survey:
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


def survey(folder: Path, group: Group, sees_all_disks: bool = True) -> Survey:
    """Unless the group `sees_all_disks`, a folder that has nothing of rank 0 may be another rank's own."""
    # Ranks that see the same files are on the same disk, and only the first of them reads it.
    ranks_by_disk = group.combine(_identity_of_disk(folder), _grouped)
    is_first = any(ranks[0] == group.place for ranks in ranks_by_disk)
    contents = group.combine(view_of(folder) if is_first else None, partial(_judged, folder, sees_all_disks))
    return Survey(contents, ranks_by_disk)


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
