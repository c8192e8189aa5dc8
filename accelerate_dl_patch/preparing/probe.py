"""Reading the first samples of a sampler or a dataset without changing it.

A worker process does that, so whatever reading moves, it moves only in that process's copy. Only checksums come back.
"""

import heapq
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from ..batches import checksum, fields_of, leaves
from ..ranks.rendezvous import timeout
from ..sources.iterators import only_next
from ..sources.workers import start_worker
from ..state import rng
from ..state.generators import kind_of

MOST_SAMPLES = 512
_MOST_BYTES = 2**28
_MOST_INDICES = 2**18


class Holding(NamedTuple):
    """What one rank has read, as checksums."""

    samples: list[int]
    names: dict[str, list[int]]  # the values of each field that is different in every sample, as an id is
    is_whole: bool

    def shares_names_with(self, other: "Holding") -> bool:
        return any(mostly_same(values, other.names.get(field, ())) for field, values in self.names.items())

    def without_noise(self, reseeded: "Holding | None") -> "Holding":
        """A field of random numbers is the same on all ranks, and names no sample. Another seed changes it."""
        if reseeded is None:
            return self
        kept = {
            field for field, values in self.names.items() if not set(values).isdisjoint(reseeded.names.get(field, ()))
        }
        return self._replace(names={field: self.names[field] for field in kept})

    def is_apart_from(self, other: "Holding") -> bool:
        if not self.samples or not other.samples or self.shares_names_with(other):
            return False
        if mostly_same(self.samples, other.samples):
            return False
        # Two shuffles of a long stream have few of their first samples in common, so one is enough for doubt.
        return (self.is_whole and other.is_whole) or _rare(self.samples).isdisjoint(_rare(other.samples))


def mostly_same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    """Parts may overlap a little, through padding or through samples that are equal."""
    ours, theirs = set(first), set(second)
    common = len(ours & theirs)
    return common > 0 and 2 * common >= min(len(ours), len(theirs))


def _rare(samples: list[int]) -> set[int]:
    """Without those that the data is full of, such as an empty line."""
    return {sample for sample, count in Counter(samples).items() if count == 1}


@dataclass
class Reading(Dataset[Holding]):
    """Its one item is what the worker has found."""

    dataset: Any
    count: int = MOST_SAMPLES
    seed: int = 0  # of all generators; the same on all ranks, so that their draws make no difference
    sampler: Any = None  # to read its indices, and no sample
    generators: Sequence[Any] = ()  # that the objects keep

    def __len__(self) -> int:
        return 1

    def __getitem__(self, _: int) -> Any:
        rng.restore(rng.seeded(self.seed))
        for generator in self.generators:
            kind_of(generator).reseed(generator, self.seed)
        return self._indices() if self.sampler is not None else self._samples()

    def _indices(self) -> Holding:
        entries = only_next(iter(self.sampler))
        indices = chain.from_iterable(entry if isinstance(entry, list) else [entry] for entry in entries)
        found = [zlib.crc32(repr(index).encode()) for index in islice(indices, _MOST_INDICES)]
        # The smallest checksums of two sets overlap as much as the sets do.
        return Holding(heapq.nsmallest(self.count, set(found)), {}, len(found) < _MOST_INDICES)

    def _samples(self) -> Holding:
        rows: list[dict[str, int]] = []
        size = 0
        is_whole = True
        for sample in self._source():
            if len(rows) == self.count or size > _MOST_BYTES:
                is_whole = False
                break
            fields = fields_of(sample) or {}
            is_record = 0 < len(fields) <= 64 and not isinstance(sample, list)
            rows.append({str(key): _checksum(value) for key, value in (fields if is_record else {0: sample}).items()})
            size += sum(getattr(value, "nbytes", 0) for value in (sample, *fields.values()))
        columns = {field: [row.get(field, 0) for row in rows] for field in (rows[0] if rows else ())}
        names = {field: values for field, values in columns.items() if len(set(values)) == len(rows)}
        return Holding([_checksum(sorted(row.items())) for row in rows], names, is_whole)

    def _source(self) -> Iterator[Any]:
        if isinstance(self.dataset, torch.utils.data.IterableDataset):
            return only_next(iter(self.dataset))
        return (self.dataset[index] for index in range(len(self.dataset)))


def _checksum(value: Any) -> int:
    if isinstance(value, list) and all(type(entry) is int for entry in value):  # tokens, many times faster
        return hash(tuple(value))
    parts = [checksum(leaf) or checksum(_bytes_of(leaf)) for _, leaf in leaves(value)]
    return hash(tuple(parts))


def _bytes_of(leaf: Any) -> bytes | None:
    """Of an image, for example."""
    return leaf.tobytes() if hasattr(type(leaf), "tobytes") and getattr(leaf, "dtype", None) != "O" else None


def _plain(holding: Any) -> tuple[Any, ...]:
    return tuple(holding)


def _start(init: Callable[[int], None] | None, worker_id: int) -> None:
    _reopen_files()
    start_worker(init, worker_id)


def _reopen_files() -> None:
    """A forked process shares its offset in each open file with its parent. Outside Linux this raises."""
    import fcntl

    for descriptor in map(int, os.listdir("/proc/self/fd")):
        path = f"/proc/self/fd/{descriptor}"
        if not os.path.isfile(path):
            continue
        access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
        if access & os.O_ACCMODE != os.O_WRONLY:  # A log has to go on where the parent's does.
            own = os.open(path, access)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor)
            os.close(own)


def probe(loader: DataLoader, reading: Reading) -> Holding | None:
    """None if it cannot be read here. Under dispatch, for example, only rank 0 needs access to the data."""
    try:
        worker = DataLoader(
            reading,
            batch_size=None,
            collate_fn=_plain,
            num_workers=1,
            worker_init_fn=partial(_start, loader.worker_init_fn if loader.num_workers else None),
            multiprocessing_context=loader.multiprocessing_context or "fork",
            generator=torch.Generator(torch.get_default_device()).manual_seed(reading.seed),
            # A stream may wait for something that the script does only later, and the other ranks are waiting.
            timeout=max(timeout().total_seconds() / 3, 60),
        )
        (found,) = worker
    except Exception:
        return None
    return Holding(*found)
