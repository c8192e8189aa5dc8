"""Position files: one per loader and rank, each checksummed and renamed into place."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from ..messages import warn_once
from .encoding import decode, encode, from_bytes, to_bytes
from .position import FORMAT, Position, check_format

_HEADER = re.compile(rb"accelerate_dl_patch (\d+) ([0-9a-f]{64})\n")
_NAME = re.compile(r"dl_position_(\d+)_rank(\d+)\.bin")
_EARLIER = "Resume from an earlier checkpoint, or delete this one's dl_position_* files to start the data anew."


@dataclass(frozen=True)
class Record:
    """A file's content."""

    position: Position
    loaders: int  # how many were saved together
    processes: int
    run: dict[str, Any]  # what the code that saved them needs back


def path_of(folder: Path, loader: int, rank: int) -> Path:
    return folder / f"dl_position_{loader}_rank{rank}.bin"


def _marker(folder: Path, rank: int) -> Path:
    return folder / f"dl_position_unfinished_rank{rank}"


def _sync(path: Path) -> None:
    if os.name == "posix" or path.is_file():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def serialise(states: Sequence[dict[str, Any]], processes: int, run: dict[str, Any]) -> list[bytes]:
    shared = {"loaders": len(states), "processes": processes, "run": encode(run)}
    bodies = [to_bytes({"position": state, **shared}) for state in states]
    return [f"accelerate_dl_patch {FORMAT} {hashlib.sha256(body).hexdigest()}\n".encode() + body for body in bodies]


def begin_save(folder: Path, rank: int) -> None:
    """From here until `finish_save` has run, the folder does not load."""
    folder.mkdir(parents=True, exist_ok=True)
    _marker(folder, rank).touch()
    _sync(folder)


def finish_save(folder: Path, rank: int, processes: int, contents: Sequence[bytes]) -> None:
    for loader, content in enumerate(contents):
        path = path_of(folder, loader, rank)
        draft = path.with_suffix(".tmp")
        draft.write_bytes(content)
        _sync(draft)
        draft.replace(path)
    if rank == 0:  # what a larger job left in a folder that is used again
        leftovers = [path_of(folder, *key) for key in present(folder) if key[0] >= len(contents) or key[1] >= processes]
        for path in leftovers + [_marker(folder, other) for other in unfinished(folder) if other >= processes]:
            path.unlink(missing_ok=True)
    _marker(folder, rank).unlink(missing_ok=True)
    _sync(folder)


def present(folder: Path) -> list[tuple[int, int]]:
    """The (loader, rank) of each position file."""
    names = (_NAME.fullmatch(name) for name in os.listdir(folder))
    return sorted((int(name[1]), int(name[2])) for name in names if name)


def unfinished(folder: Path) -> list[int]:
    return sorted(int(path.name.rpartition("rank")[2]) for path in folder.glob("dl_position_unfinished_rank*"))


def numbered(parent: Path, prefix: str) -> list[Path]:
    """The checkpoints that are called `prefix` and a number, oldest first."""
    found = [path for path in parent.glob(f"{prefix}*") if path.name[len(prefix) :].isdigit() and path.is_dir()]
    return sorted(found, key=lambda path: int(path.name[len(prefix) :]))


def is_torn(folder: Path) -> bool:
    """Whether a save was cut short: a rank is still marked as saving, or never began."""
    ranks = {rank for _, rank in present(folder)}
    if unfinished(folder) or not any(folder.iterdir()):
        return True
    return bool(ranks) and read(folder, 0, min(ranks)).processes > len(ranks)


def newest_whole(folders: Sequence[Path], needs: str = "") -> Path | None:
    """The last folder that every rank finished saving, and that holds the file `needs`."""
    for folder in reversed(folders):
        if not is_torn(folder) and (folder / needs).exists():
            if folder != folders[-1]:
                warn_once(f"{folders[-1]} was never finished, so {folder} is loaded.")
            return folder
    return None


def check_finished(folder: Path) -> None:
    if ranks := unfinished(folder):
        raise CheckpointError(f"{folder} is incomplete: rank {ranks[0]} never finished saving it. Use an earlier one.")


def stamp(records: Sequence[Record]) -> Any:
    """What tells one rank's save from another save."""
    places = tuple((record.position.epoch, record.position.step) for record in records)
    return (records[0].run["serial"], places) if records else None


def check_one_save(folder: Path, stamps: Sequence[Any]) -> None:
    if None in stamps and any(stamps):
        raise CheckpointError(f"{folder} has no dl_position_* file for rank {stamps.index(None)}. {_EARLIER}")
    # Either part may differ alone: some loaders are iterated by one rank, and some saves are made by one.
    if any(stamps) and all(len(set(values)) > 1 for values in zip(*stamps, strict=True)):
        raise CheckpointError(
            f"{folder} mixes files from different saves: the ranks' (epoch, step) are {[each[1] for each in stamps]}. "
            "The job probably died while overwriting it. Resume from another checkpoint."
        )


def read(folder: Path, loader: int, rank: int) -> Record:
    path = path_of(folder, loader, rank)
    if not path.exists():
        raise CheckpointError(f"{path} is missing: every rank has to save, and rank {rank} did not. {_EARLIER}")
    content = path.read_bytes()
    header = _HEADER.match(content)
    if header:
        check_format(int(header[1]))
    if not header or hashlib.sha256(content[header.end() :]).hexdigest().encode() != header[2]:
        raise CheckpointError(f"{path} is truncated or damaged: its checksum does not match. {_EARLIER}")
    try:
        body = from_bytes(content[header.end() :])
    except Exception as error:
        raise CheckpointError(
            f"{path} holds objects that cannot be loaded safely. Call torch.serialization.add_safe_globals with the "
            f"same classes as the script that saved it. ({error})"
        ) from error
    return Record(Position.from_dict(body["position"]), body["loaders"], body["processes"], decode(body["run"]))


def read_for_rank(folder: Path, rank: int, processes: int) -> list[Record]:
    """This rank's records, or rank 0's under another world size. Empty if the patch did not write the folder."""
    check_finished(folder)
    keys = present(folder)
    if not keys:
        return []
    first = read(folder, 0, rank if (0, rank) in keys else keys[0][1])
    source = rank if first.processes == processes else 0
    known = {0: first} if source == rank and (0, rank) in keys else {}
    return [known.get(loader) or read(folder, loader, source) for loader in range(first.loaders)]
