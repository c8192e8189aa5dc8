"""The files that the patch adds to a checkpoint's folder.

A rank writes its position files first, then lets stock save the rest, and writes its *record* last. So a checkpoint is
complete by what it holds, and a copy of it is too, whenever that was taken and however often. Nothing is renamed, and
nothing has to be deleted, because mounts of object storage can do neither.

A position that holds training samples is written twice: whole, in a folder that uploads to the Hub leave out, and
without the samples beside stock's files. Only the second is needed for the checkpoint to be complete.
"""

import dataclasses
import hashlib
import json
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..errors import CheckpointError
from . import encoding, stored
from .position import Position
from .records import MOST_PROCESSES, LoaderStep, Record, SaveId, record_path
from .samples import without_samples

POSITION_NAME = re.compile(r"dl_position_(0|[1-9]\d*)_rank(0|[1-9]\d*)\.bin")
MARKER_NAME = re.compile(r"dl_position_unfinished_rank(\d+)")  # Formats 1 and 2 had it in place of a record.
EARLIER = "Resume from an earlier checkpoint, or delete this one's dl_position_* files to start the data anew."

_HEADER = re.compile(rb"accelerate_dl_patch (\d+) ([0-9a-f]{64})\n")
_LONGEST_HEADER = 128
_MOST_LOADERS = 2**20  # Formats 1 to 3 give their number, and later ones list them.
SAMPLES_FOLDER = Path(".cache", "huggingface")  # `upload_folder` ignores it at any depth.


class Key(NamedTuple):
    loader: int
    rank: int

    @property
    def name(self) -> str:
        return f"dl_position_{self.loader}_rank{self.rank}.bin"

    @property
    def samples_name(self) -> Path:
        return SAMPLES_FOLDER / f"dl_samples_{self.loader}_rank{self.rank}.bin"


class Header(NamedTuple):
    format: int
    checksum: str  # SHA-256 of the rest of the file


class SamplesFile(NamedTuple):
    """What a position file says of the file with the whole position."""

    checksum: str
    outline: Position


@dataclass(frozen=True)
class PositionFile:
    position: Position
    loaders: tuple[int, ...]  # the numbers of those that this rank saved together
    processes: int
    run: dict[str, Any]  # what the code that saved them needs back, in stored form
    save: SaveId | None  # None before format 4
    samples: SamplesFile | None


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


def _write(path: Path, body: dict[str, Any]) -> str:
    """Returns the checksum."""
    hasher = _Hasher()
    encoding.write(body, hasher)
    checksum = hasher.hash.hexdigest()
    with _created(path) as file:
        file.write(f"accelerate_dl_patch {stored.FORMAT} {checksum}\n".encode())
        encoding.write(body, file)
    return checksum


class _Bodies(NamedTuple):
    public: dict[str, Any]
    whole: dict[str, Any] | None  # if there are samples


class Save:
    """One rank's part in one save. Making it touches no file."""

    def __init__(
        self,
        folder: Path,
        rank: int,
        processes: int,
        positions: Mapping[int, Position],
        run: Any,
        steps: Sequence[LoaderStep] = (),
        public_run: Any = None,
    ) -> None:
        """`run` is a record that has a `serial`. If it holds samples, `public_run` is the same without them."""
        self._folder = folder
        self._rank = rank
        self._processes = processes
        self._id = SaveId.of(run.serial, list(positions.values()), steps)
        self._loaders = tuple(positions)
        self._checksums: list[str] = []
        self._bodies: dict[int, _Bodies] = {}
        shared = {"loaders": list(positions), "processes": processes, "save": stored.as_plain(self._id)}
        private = shared | {"run": encoding.encode(stored.as_plain(run))}
        public = private if public_run is None else shared | {"run": encoding.encode(stored.as_plain(public_run))}
        for loader, position in positions.items():
            published = without_samples(position)
            body = public | {"position": stored.to_dict(published)}
            if published is position and public_run is None:
                self._bodies[loader] = _Bodies(body, None)
            else:
                body["outline"] = stored.to_dict(position.outline())
                self._bodies[loader] = _Bodies(body, private | {"position": stored.to_dict(position)})

    def begin(self) -> None:
        """From here until `finish`, the folder does not count as complete."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # Where it has to stay, it no longer matches the files.
            record_path(self._folder, self._rank).unlink()
        for loader, (public, whole) in self._bodies.items():
            key = Key(loader, self._rank)
            if whole is not None:
                self._make_samples_folder()
                public = public | {"samples": _write(self._folder / key.samples_name, whole)}
            self._checksums.append(_write(self._folder / key.name, public))
        self._bodies = {}  # Stock's save may need the memory.

    def _make_samples_folder(self) -> None:
        folder = self._folder / SAMPLES_FOLDER
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(OSError), (folder / ".gitignore").open("x") as file:  # Another rank may have been first.
            file.write("*\n")  # for scripts that push with git

    def finish(self, all_finished: bool) -> None:
        record = Record(self._id, self._processes, tuple(self._checksums), self._loaders, all_finished, time.time())
        with _created(record_path(self._folder, self._rank)) as file:
            file.write(json.dumps(dataclasses.asdict(record)).encode())


# Reading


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


def has_samples(folder: Path, key: Key, file: PositionFile) -> bool:
    """Whether the whole position is there too. One that is damaged counts, so that reading it says so."""
    path = folder / key.samples_name
    if file.samples is None or not os.path.exists(path):
        return False
    header = read_header(path)
    return header is None or header.checksum == file.samples.checksum  # If not, another save has left it.


def _remedy(path: Path) -> str:
    is_samples_file = path.parent.name == SAMPLES_FOLDER.name and not POSITION_NAME.fullmatch(path.name)
    return "Delete that file, and the resume reads its epoch again from the top." if is_samples_file else EARLIER


def read(path: Path) -> PositionFile:
    try:
        with path.open("rb") as file:
            return parse(file, path)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}. {_remedy(path)}") from error


def parse(file: IO[bytes], path: Path) -> PositionFile:
    header = _header_of(file)
    if header is not None:
        stored.check_format(header.format)
    body_start = file.tell()
    if header is None or _checksum(file) != header.checksum:
        raise CheckpointError(f"{path} is truncated or damaged: its checksum does not match. {_remedy(path)}")
    file.seek(body_start)
    try:
        return _from_body(encoding.read(file))
    except Exception as error:
        raise CheckpointError(
            f"{path} holds objects that cannot be loaded safely. Call torch.serialization.add_safe_globals with the "
            f"same classes as the script that saved it. ({error})"
        ) from error


def _from_body(body: dict[str, Any]) -> PositionFile:
    loaders = body["loaders"]
    run = encoding.decode(body["run"])
    if not loaders or not 0 < body["processes"] <= MOST_PROCESSES or type(run["serial"]) is not int:
        raise ValueError("the number of loaders, of processes or of the save is wrong")
    return PositionFile(
        position=stored.from_dict(body["position"]),
        loaders=tuple(range(min(loaders, _MOST_LOADERS)) if type(loaders) is int else map(int, loaders)),
        processes=int(body["processes"]),
        run=run,
        save=SaveId.from_stored(body["save"]) if "save" in body else None,
        samples=SamplesFile(str(body["samples"]), stored.from_dict(body["outline"])) if "samples" in body else None,
    )


def _checksum(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while chunk := file.read(2**20):
        digest.update(chunk)
    return digest.hexdigest()
