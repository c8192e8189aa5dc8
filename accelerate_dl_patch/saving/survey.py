"""Looking at checkpoint folders together, so that all ranks come to the same judgement of them.

Each node may have a disk of its own. If ranks judged by what they see alone, they could resume from different steps.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ..checkpoint import files
from ..checkpoint.folder import Contents, judge, listing, view_of
from ..messages import warn_once
from ..ranks.meetings import Party

TRAINER_STATE = "trainer_state.json"
_NUMBERED = re.compile(r"(.*?)(\d+)")
_USUAL_PREFIX = re.compile(r"(checkpoint|ckpt|step|epoch)[-_]?")
_STOCK_FILE = re.compile(r"random_states_\d+\.pkl|trainer_state\.json")  # in every checkpoint of stock's


def survey(folder: Path, party: Party) -> Contents:
    """Its `holders` are ranks of the party."""
    # Ranks that see the same files are on the same disk, and only the first of them reads it.
    disks = party.gather(_identity_of_disk(folder))
    ranks_by_disk: dict[str, list[int]] = {}
    for rank, disk in enumerate(disks):
        ranks_by_disk.setdefault(disk, []).append(rank)
    groups = list(ranks_by_disk.values())
    views = party.gather(view_of(folder) if any(ranks[0] == party.place for ranks in groups) else None)
    contents = judge(folder, [view for view in views if view is not None])
    holders = {key: [rank for disk in places for rank in groups[disk]] for key, places in contents.holders.items()}
    return replace(contents, holders=holders)


def _identity_of_disk(folder: Path) -> str:
    names = listing(folder)
    records = [name for name in names if files.RECORD_NAME.fullmatch(name)]
    return files.digest((names, [files.read_record(folder / name) for name in records[:1]]))


@dataclass(frozen=True)
class Candidate:
    prefix: str
    number: int
    name: str


def numbered(parent: Path, prefix: str | None = None) -> list[Candidate]:
    """The folders that are called `prefix` and a number, oldest first. Without `prefix`, all that look like one."""
    found = []
    for name in listing(parent):
        parts = _NUMBERED.fullmatch(name)
        if parts is None or not (parent / name).is_dir():
            continue
        if parts[1] == prefix or (prefix is None and _looks_like_checkpoint(parent / name, parts[1])):
            found.append(Candidate(parts[1], int(parts[2]), name))
    return sorted(found, key=lambda candidate: candidate.number)


def _looks_like_checkpoint(folder: Path, prefix: str) -> bool:
    if _USUAL_PREFIX.fullmatch(prefix):
        return True
    return any(files.POSITION_NAME.fullmatch(name) or _STOCK_FILE.fullmatch(name) for name in listing(folder))


def newest_complete(parent: Path, prefix: str, party: Party, of_trainer: bool = False) -> Path | None:
    """The newest checkpoint that the ranks can load between them."""
    everyones = {candidate for own in party.gather(numbered(parent, prefix)) for candidate in own}
    folders = [parent / each.name for each in sorted(everyones, key=lambda each: (each.number, each.name))]
    usable = None  # if no save was finished by all ranks, one that rank 0 has finished
    for folder, contents in _newest_first(folders, party, of_trainer):
        if contents.is_complete:
            usable = folder
            break
        if contents.error is None:
            usable = usable or folder
    if usable is not None and usable != folders[-1]:
        warn_once(f"{folders[-1]} was never finished, so {usable} is the newest checkpoint.")
    return usable


def _newest_first(folders: list[Path], party: Party, of_trainer: bool) -> Iterator[tuple[Path, Contents]]:
    for folder in reversed(folders):
        contents = survey(folder, party)
        is_there = party.gather(bool(listing(folder)))
        if any(party.gather(lacks_trainer_state(folder, of_trainer))):
            continue
        if not all(is_there) and not contents.all_finished:
            contents = replace(contents, unfinished="a node has none of it")
        yield folder, contents


def lacks_trainer_state(folder: Path, of_trainer: bool = False) -> bool:
    """Trainer writes that file last, after the ranks' records."""
    names = listing(folder)
    if not names or not (of_trainer or any(name.startswith("rng_state") for name in names)):
        return False
    try:
        json.loads((folder / TRAINER_STATE).read_bytes())
    except (OSError, ValueError):
        return True
    return False


def latest_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """The path of the newest complete checkpoint in `folder`, or None if there is none.

    A checkpoint is a subfolder whose name ends in a number, such as `checkpoint-500`. One whose save was cut short is
    passed over, with a warning. Call this on all ranks, so that they agree even if each node has its own disk.
    """
    parent = Path(folder).expanduser()
    party = Party.of_those_who_come("find the latest checkpoint")
    prefixes = {each.prefix for own in party.gather(numbered(parent)) for each in own}
    newest = [newest_complete(parent, prefix, party) for prefix in sorted(prefixes)]
    found = [path for path in newest if path is not None]
    if not found:
        return None
    # Numbers of different kinds, as in `step_900` and `epoch_2`, cannot be compared.
    latest = max(found, key=lambda path: path.stat().st_mtime if path.exists() else 0)
    return str(party.gather(latest)[0])
