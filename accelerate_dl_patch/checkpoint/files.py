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
from . import encoding, migrate, stored
from .position import Position
from .samples import without_samples

RECORD_NAME = re.compile(r"dl_complete_rank(0|[1-9]\d*)\.json")

_LONGEST_RECORD = 2**20  # bytes
MOST_PROCESSES = 2**20


def digest(value: Any) -> str:
    """A short stand-in for plain values, for ranks to compare."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


class LoaderStep(NamedTuple):
    """How far a loader is whose steps all ranks take together. 0 stands for what this rank cannot say."""

    loader: int
    trained: int  # steps that this process has trained on
    step: int  # of an epoch that is under way

    def contradicts(self, other: "LoaderStep") -> bool:
        pairs = ((self.trained, other.trained), (self.step, other.step))
        return self.loader == other.loader and any(ours and theirs and ours != theirs for ours, theirs in pairs)


class SaveId(NamedTuple):
    """Tells one save from another, although the ranks do not talk while they save."""

    serial: int  # how many saves the run has made
    places: str  # a checksum of each loader's epoch and step
    steps: tuple[LoaderStep, ...] = ()

    @classmethod
    def of(cls, serial: int, positions: Sequence[Position], steps: Sequence[LoaderStep] = ()) -> "SaveId":
        return cls(serial, digest([(position.epoch, position.step) for position in positions]), tuple(steps))

    @classmethod
    def from_stored(cls, stored: Sequence[Any]) -> "SaveId":
        serial, places, steps = stored
        return cls(int(serial), str(places), tuple(LoaderStep(*map(int, step)) for step in steps))

    def is_same_save(self, other: "SaveId") -> bool:
        if any(ours.contradicts(theirs) for ours in self.steps for theirs in other.steps):
            return False
        # Either may differ alone: some saves are made by one rank, and some loaders are iterated by one.
        return self.serial == other.serial or self.places == other.places


@dataclass(frozen=True)
class Record:
    """That one rank has finished a save."""

    save: SaveId
    processes: int
    checksums: tuple[str, ...]  # of its position files
    loaders: tuple[int, ...]  # their numbers
    all_finished: bool  # whether it waited for all other ranks to finish too
    time: float  # A disk that is used again may hold an older record of the same rank.


def record_path(folder: Path, rank: int) -> Path:
    return folder / f"dl_complete_rank{rank}.json"


def read_record(path: Path) -> Record | None:
    """None if it is cut short, as a kill may leave it, or is no record at all."""
    try:
        with path.open("rb") as file:
            stored = json.loads(file.read(_LONGEST_RECORD))
        if "loaders" not in stored:
            stored = migrate.completion_record(stored)
        record = Record(
            save=SaveId.from_stored(stored["save"]),
            processes=int(stored["processes"]),
            checksums=tuple(map(str, stored["checksums"])),
            loaders=tuple(map(int, stored["loaders"])),
            all_finished=bool(stored["all_finished"]),
            time=float(stored["time"]),
        )
    except (OSError, ValueError, TypeError, LookupError, OverflowError, RecursionError):
        return None
    is_sound = 0 < record.processes <= MOST_PROCESSES and len(record.loaders) == len(record.checksums)
    return record if is_sound else None


POSITION_NAME = re.compile(r"dl_position_(0|[1-9]\d*)_rank(0|[1-9]\d*)\.bin")
EARLIER = "Resume from an earlier checkpoint, or delete this one's dl_position_* files to start the data anew."

_HEADER = re.compile(rb"accelerate_dl_patch (\d+) ([0-9a-f]{64})\n")
_LONGEST_HEADER = 128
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
    summary: Position


@dataclass(frozen=True)
class PositionFile:
    position: Position
    loaders: tuple[int, ...]  # the numbers of those that this rank saved together
    processes: int
    run: dict[str, Any]  # what the code that saved them needs back, in stored form
    save: SaveId | None  # None if the file does not say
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
            body = public | {"position": stored.to_dict(published), "summary": None}
            if published is position and public_run is None:
                self._bodies[loader] = _Bodies(body, None)
            else:
                body["summary"] = stored.to_dict(position.summary())
                self._bodies[loader] = _Bodies(body, private | {"position": stored.to_dict(position), "summary": None})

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
        body = encoding.read(file)
        return _from_body(body if "summary" in body else migrate.position_file(body))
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
        loaders=tuple(map(int, loaders)),
        processes=int(body["processes"]),
        run=run,
        save=body["save"] and SaveId.from_stored(body["save"]),
        samples=SamplesFile(str(body["samples"]), stored.from_dict(body["summary"])) if "samples" in body else None,
    )


def _checksum(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while chunk := file.read(2**20):
        digest.update(chunk)
    return digest.hexdigest()
