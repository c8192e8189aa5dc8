"""The files that the patch adds to a checkpoint's folder.

A rank writes its position files first, then lets stock save the rest, and writes its *record* last. So a checkpoint is
complete by what it holds, and a copy of it is too, whenever that was taken and however often. Nothing is renamed, and
nothing has to be deleted, because mounts of object storage can do neither.
"""

import dataclasses
import hashlib
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..errors import CheckpointError
from . import encoding, stored
from .position import Position

POSITION_NAME = re.compile(r"dl_position_(0|[1-9]\d*)_rank(0|[1-9]\d*)\.bin")
RECORD_NAME = re.compile(r"dl_complete_rank(0|[1-9]\d*)\.json")
MARKER_NAME = re.compile(r"dl_position_unfinished_rank(\d+)")  # Formats 1 and 2 had it in place of a record.
EARLIER = "Resume from an earlier checkpoint, or delete this one's dl_position_* files to start the data anew."

_HEADER = re.compile(rb"accelerate_dl_patch (\d+) ([0-9a-f]{64})\n")
_LONGEST_HEADER = 128
_LONGEST_RECORD = 2**24


class Key(NamedTuple):
    loader: int
    rank: int

    @property
    def name(self) -> str:
        return f"dl_position_{self.loader}_rank{self.rank}.bin"


class Header(NamedTuple):
    format: int
    checksum: str  # SHA-256 of the rest of the file


class SaveId(NamedTuple):
    """Tells one save from another, although the ranks do not talk while they save."""

    serial: int  # how many saves the run has made
    places: str  # a checksum of each loader's epoch and step

    def is_same_save(self, other: "SaveId") -> bool:
        # Either may differ alone: some saves are made by one rank, and some loaders are iterated by one.
        return self.serial == other.serial or self.places == other.places


@dataclass(frozen=True)
class Record:
    """That one rank has finished a save."""

    save: SaveId
    processes: int
    checksums: tuple[str, ...]  # of its position files
    all_finished: bool  # whether it waited for all other ranks to finish too
    time: float  # A disk that is used again may hold an older record of the same rank.


@dataclass(frozen=True)
class PositionFile:
    position: Position
    loaders: int  # how many were saved together
    processes: int
    run: dict[str, Any]  # what the code that saved them needs back, in stored form


def digest(value: Any) -> str:
    """A short stand-in for plain values, for ranks to compare."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def save_id(serial: int, positions: Sequence[Position]) -> SaveId:
    return SaveId(serial, digest([(position.epoch, position.step) for position in positions]))


def record_path(folder: Path, rank: int) -> Path:
    return folder / f"dl_complete_rank{rank}.json"


# Writing


class _Hasher:
    """Stands in for a file, so that a checksum can go before the data without a copy of it in memory."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()

    def write(self, data: bytes) -> int:
        self.hash.update(data)
        return len(data)

    def flush(self) -> None:
        pass


@contextmanager
def _created(path: Path) -> Iterator[IO[bytes]]:
    with path.open("wb") as file:
        yield file
        file.flush()
        with suppress(OSError):  # Not every mount can.
            os.fsync(file.fileno())


class Save:
    """One rank's part in one save. Making it touches no file."""

    def __init__(self, folder: Path, rank: int, processes: int, positions: Sequence[Position], run: Any) -> None:
        """`run` is a record that has a `serial`."""
        self._folder = folder
        self._rank = rank
        self._processes = processes
        self._id = save_id(run.serial, positions)
        shared = {"loaders": len(positions), "processes": processes, "run": encoding.encode(stored.as_plain(run))}
        self._bodies = [{"position": stored.to_dict(position), **shared} for position in positions]
        self._checksums: list[str] = []

    def begin(self) -> None:
        """From here until `finish`, the folder does not count as complete."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # Where it has to stay, it no longer matches the files.
            record_path(self._folder, self._rank).unlink()
        for loader, body in enumerate(self._bodies):
            hasher = _Hasher()
            encoding.write(body, hasher)
            self._checksums.append(hasher.hash.hexdigest())
            with _created(self._folder / Key(loader, self._rank).name) as file:
                file.write(f"accelerate_dl_patch {stored.FORMAT} {self._checksums[-1]}\n".encode())
                encoding.write(body, file)
        self._bodies = []  # Stock's save may need the memory.

    def finish(self, all_finished: bool) -> None:
        record = Record(self._id, self._processes, tuple(self._checksums), all_finished, time.time())
        with _created(record_path(self._folder, self._rank)) as file:
            file.write(json.dumps(dataclasses.asdict(record)).encode())


# Reading


def read_record(path: Path) -> Record | None:
    """None if it is cut short, as a kill may leave it."""
    try:
        with path.open("rb") as file:
            record = stored.as_record(json.loads(file.read(_LONGEST_RECORD)), Record)
        return dataclasses.replace(record, processes=int(record.processes), checksums=tuple(record.checksums))
    except (OSError, ValueError, TypeError):
        return None


def _header_of(file: IO[bytes]) -> Header | None:
    found = _HEADER.fullmatch(file.readline(_LONGEST_HEADER))
    return Header(int(found[1]), found[2].decode()) if found else None


def read_header(path: Path) -> Header | None:
    """None if the file is damaged."""
    try:
        with path.open("rb") as file:
            return _header_of(file)
    except OSError:
        return None


def read(path: Path) -> PositionFile:
    try:
        with path.open("rb") as file:
            return parse(file, path)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}. {EARLIER}") from error


def parse(file: IO[bytes], path: Path) -> PositionFile:
    header = _header_of(file)
    if header is not None:
        stored.check_format(header.format)
    body_start = file.tell()
    if header is None or _checksum(file) != header.checksum:
        raise CheckpointError(f"{path} is truncated or damaged: its checksum does not match. {EARLIER}")
    file.seek(body_start)
    try:
        body = encoding.read(file)
        position = stored.from_dict(body["position"])
        return PositionFile(position, body["loaders"], body["processes"], encoding.decode(body["run"]))
    except Exception as error:
        raise CheckpointError(
            f"{path} holds objects that cannot be loaded safely. Call torch.serialization.add_safe_globals with the "
            f"same classes as the script that saved it. ({error})"
        ) from error


def _checksum(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while chunk := file.read(2**20):
        digest.update(chunk)
    return digest.hexdigest()
