"""Finding the newest checkpoint that the ranks can load between them."""

import heapq
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..checkpoint.files import POSITION_NAME, RECORD_NAME, read_record
from ..messages import script_line, warn_once
from ..ranks import loads, progress
from ..ranks.board import RankStatus
from ..ranks.group import Group
from ..ranks.rendezvous import Call, script_rendezvous
from .survey import is_one_machine, lacks_trainer_state, listing, survey

FIND_THE_LATEST = "find the latest checkpoint"

_NUMBER = re.compile(r"\d+")
_LAST_NUMBER = re.compile(r"\d+\Z")
_USUAL_NAME = re.compile(r"(checkpoint|ckpt|step|epoch)[-_]?\d+")
_STOCK_FILE = re.compile(r"random_states_\d+\.pkl|trainer_state\.json")  # in every checkpoint of stock's


class Candidate(NamedTuple):
    name: str
    is_recorded: bool
    saved_at: float  # from its completion record; a folder without one has only its own time

    @property
    def series(self) -> str:
        """The names in one series are in the order of their numbers.

        An earlier number in a name may be an epoch, but also a loss. So it counts only where no record tells more.
        """
        return (_LAST_NUMBER if self.is_recorded else _NUMBER).sub("#", self.name)

    @property
    def numbers(self) -> tuple[int, ...]:
        return tuple(map(int, _NUMBER.findall(self.name)))


def numbered(parent: Path, prefix: str) -> list[str]:
    """The folders that are called `prefix` and a number, oldest first."""
    names = [name for name in listing(parent) if name.startswith(prefix) and _NUMBER.fullmatch(name, len(prefix))]
    return _in_order([[name for name in names if os.path.isdir(parent / name)]])


def _in_order(everyones: list[list[str]]) -> list[str]:
    names = {name for own in everyones for name in own}
    return sorted(names, key=lambda name: (int(_NUMBER.findall(name)[-1]), name))


def _candidates(parent: Path) -> Iterator[Candidate]:
    for name in listing(parent):
        folder = parent / name
        if not _LAST_NUMBER.search(name) or not os.path.isdir(folder):
            continue
        files = listing(folder)
        has_known_files = any(POSITION_NAME.fullmatch(file) or _STOCK_FILE.fullmatch(file) for file in files)
        if not has_known_files and not _USUAL_NAME.fullmatch(name):
            continue
        records = (read_record(folder / file) for file in files if RECORD_NAME.fullmatch(file))
        if (record := next(filter(None, records), None)) is not None:
            yield Candidate(name, True, record.time)
            continue
        try:
            yield Candidate(name, False, folder.stat().st_mtime)
        except FileNotFoundError:  # It has just been rotated out.
            continue


def _newest_first(everyones: list[list[Candidate]]) -> list[str]:
    """Numbers of different series, as in `step_900` and `epoch_2`, cannot be compared. The records decide there."""
    by_name = {candidate.name: candidate for candidate in sorted(each for own in everyones for each in own)}
    by_series: dict[str, list[Candidate]] = {}
    for candidate in sorted(by_name.values(), key=lambda each: each.numbers, reverse=True):
        by_series.setdefault(candidate.series, []).append(candidate)
    return [each.name for each in heapq.merge(*by_series.values(), key=lambda each: each.saved_at, reverse=True)]


def newest_complete(parent: Path, prefix: str, group: Group, of_trainer: bool = False) -> Path | None:
    """Among the folders that are called `prefix` and a number."""
    names = group.combine(numbered(parent, prefix), _in_order)
    return _first_complete([parent / name for name in reversed(names)], group, of_trainer)


def _first_complete(folders: list[Path], group: Group, of_trainer: bool) -> Path | None:
    usable = None  # if no save was finished by all ranks, one that rank 0 has finished
    for folder, is_complete in _loadable(folders, group, of_trainer):
        if is_complete:
            usable = folder
            break
        usable = usable or folder
    if usable is not None and usable != folders[0]:
        warn_once(f"{folders[0]} was never finished or cannot be read, so {usable} is the newest checkpoint.")
    return usable


def _loadable(folders: Iterable[Path], group: Group, of_trainer: bool) -> Iterator[tuple[Path, bool]]:
    """Each with whether it is complete. One that was damaged later is among them: loading it says what is wrong."""
    for folder in folders:
        if group.combine(lacks_trainer_state(folder, of_trainer), any):
            continue
        contents = survey(folder, group, sees_all_disks=group.everyone or is_one_machine()).contents
        is_on_all_nodes = group.combine(bool(listing(folder)), all)
        is_complete = contents.is_complete and (is_on_all_nodes or contents.all_finished)
        if is_complete or contents.error is None:
            yield folder, is_complete


def group_to_look(call: Call) -> Group:
    """Another node's disk may hold what this one lacks, also if this one is empty."""
    return Group() if is_one_machine() and not loads.may_others_be_saving() else Group.of_those_who_come(call)


def latest_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """The path of the newest complete checkpoint in `folder`, or None if there is none.

    A checkpoint is a subfolder whose name ends in a number, such as `checkpoint-500`. One whose save was cut short is
    passed over, with a warning. Call this on all ranks, so that they agree even if each node has its own disk.

    Args:
        folder: The folder that holds the checkpoints. It need not exist.
    """
    parent = Path(folder).expanduser()
    call = Call(f"latest at {os.path.basename(script_line())}", FIND_THE_LATEST)
    group = group_to_look(call)
    names = group.combine(list(_candidates(parent)), _newest_first)
    found = _first_complete([parent / name for name in names], group, of_trainer=False)
    name = None if found is None else found.name
    if is_one_machine() and not group.everyone:
        has_own_folder = bool(names) and _is_without_rank_zero(parent / names[0])
        name = _as_on_rank_zero(parent, name, call, must_hear=has_own_folder)
    return name and str(parent / name)


def _is_without_rank_zero(folder: Path) -> bool:
    """Either rank 0 was killed before it began this save, or the script gives each rank a folder of its own."""
    ranks = {int(found[2]) for found in map(POSITION_NAME.fullmatch, listing(folder)) if found}
    return bool(ranks) and 0 not in ranks


class _Answer(NamedTuple):
    collective_count: int
    number: int  # of the call, among those at that moment
    parent: Path
    name: str | None


def _as_on_rank_zero(parent: Path, name: str | None, call: Call, must_hear: bool) -> str | None:
    """A late rank may see a checkpoint that rank 0 has saved since. If so, rank 0's answer is there by now."""
    rendezvous = script_rendezvous()
    if rendezvous is None:
        return name
    board = rendezvous.board
    collective_count = progress.collective_count()
    before = board.announced(call.subject)
    number = 1 + (before.number if before and before.collective_count == collective_count else 0)
    board.announce(call.subject, _Answer(collective_count, number, parent, name))

    def answer_in(status: RankStatus) -> _Answer | None:
        answer = status.notes.get(call.subject)
        if answer is None or (answer.collective_count, answer.number) != (collective_count, number):
            return None
        return answer if must_hear or answer.parent == parent else None

    has_gone_past = rendezvous.has_gone_past()

    def is_settled(status: RankStatus) -> bool:
        return not must_hear or answer_in(status) is not None or has_gone_past(status)

    if board.rank == 0 or not (must_hear or board.keys.is_open):
        return name
    ((_, status),) = rendezvous.statuses([0], is_settled, call)
    answer = answer_in(status)
    return name if answer is None else answer.name
