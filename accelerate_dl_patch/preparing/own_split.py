"""Finding out whether the script has split its data by rank in a way of its own.

That takes evidence on each rank, and then proof that the ranks hold different samples. Without evidence a rank waits
for nobody. In any doubt, and for a rank that prepares the loader alone, the answer is no, as it is on stock.
"""

import heapq
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from ..checkpoint.files import digest
from ..loaders.spread import Lengths
from ..ranks.group import Group
from ..ranks.relay import script_place
from ..ranks.rendezvous import Call
from ..sources.indexed.order import Samplers
from .evidence import Evidence
from .library import Certainty, split_sign
from .probe import Holding, Reading, mostly_same, probe

T = TypeVar("T")

_COMPARED_FILES = 16  # of each list
_COMPARED_BYTES = 4096  # at each end of a file


class Rank(NamedTuple):
    """Among the data-parallel ranks."""

    number: int
    world: int


class FoundSplit(NamedTuple):
    cause: str
    lengths: Lengths | None
    is_by_sampler: bool


def find_split(loader: DataLoader, rank: Rank) -> FoundSplit | None:
    is_stream = isinstance(loader.dataset, IterableDataset)
    return (None if is_stream else _by_the_sampler(loader, rank)) or _by_the_dataset(loader, rank)


def _by_the_sampler(loader: DataLoader, rank: Rank) -> FoundSplit | None:
    samplers = Samplers(loader)
    if hasattr(samplers.own, "dp_size"):  # Trainer's `batch_rebalance`, for which it undoes Accelerate's split itself
        return None
    evidence = Evidence(samplers.own, skip=loader.dataset)
    if not evidence.knows(*rank):
        return None
    comparison = _Comparison(loader, rank, "sampler")
    cause = f"its {type(samplers.innermost).__name__} has the rank and the world size"
    return comparison.confirm(cause, evidence, Reading(loader.dataset, sampler=samplers.innermost), is_cut=False)


def _by_the_dataset(loader: DataLoader, rank: Rank) -> FoundSplit | None:
    dataset = loader.dataset
    sign = split_sign(loader, rank.world)
    if sign is not None and sign.certainty is Certainty.UNTESTABLE:
        return None
    evidence = Evidence.of_dataset(loader)
    knows_ranks = evidence.knows(*rank)
    if not (sign or knows_ranks or evidence.file_lists):
        return None
    comparison = _Comparison(loader, rank, "dataset")
    confirm = partial(comparison.confirm, evidence=evidence, reading=Reading(dataset))
    if comparison.has_files_apart(evidence.file_lists):
        return confirm("each rank has files of its own", is_cut=True)
    if comparison.is_true_of_all(sign is not None) and sign is not None:
        return confirm(sign.cause, is_cut=True)
    if comparison.is_true_of_all(knows_ranks):
        return confirm(f"its {type(dataset).__name__} has the rank and the world size", is_cut=False)
    return None


class _Comparison:
    """The ranks that prepare this loader together. Each method gives all of them the same answer."""

    def __init__(self, loader: DataLoader, rank: Rank, subject: str) -> None:
        self._loader = loader
        self._rank = rank
        call = Call(script_place(), "prepare this loader", f"{subject} {type(loader.dataset).__name__}")
        self._group = Group.of_those_who_come(call)

    def is_true_of_all(self, fact: bool) -> bool:
        return self._group.everyone and self._group.combine(fact, all)

    def _are_apart(self, own: T, is_apart: Callable[[T, T], bool]) -> bool:
        """The ranks of a model-parallel group share a part, so one of them stands for it."""

        def judge(values: list[tuple[int, T]]) -> bool:
            parts = list(dict(values).values())
            pairs = [(parts[other], parts[place]) for place in range(1, len(parts)) for other in {0, place - 1}]
            return len(parts) == self._rank.world and all(is_apart(*pair) for pair in pairs)

        return self._group.everyone and self._group.combine((self._rank.number, own), judge)

    def has_files_apart(self, lists: dict[str, list[Any]]) -> bool:
        """Equal paths settle it without opening a file. Other paths may still lead to copies of the same files."""
        some = {name: heapq.nsmallest(_COMPARED_FILES, map(str, each), key=_name_first) for name, each in lists.items()}

        def are_apart_by(describe: Callable[[str], str]) -> bool:
            return self._are_apart({name: list(map(describe, paths)) for name, paths in some.items()}, _has_list_apart)

        return are_apart_by(digest) and are_apart_by(_identity)

    def confirm(self, cause: str, evidence: Evidence, reading: Reading, is_cut: bool) -> FoundSplit | None:
        """`is_cut` is whether more than the first samples shows that the data was cut into parts."""
        if not self.is_true_of_all(evidence.can_probe):
            return None
        reading = replace(reading, generators=evidence.generators)
        holding = probe(self._loader, reading)
        if holding is not None and not (is_cut or evidence.reads_by_world_size):
            # The samples also differ if each rank has all of them, in an order or with noise of its own.
            may_be_another_order = evidence.draws and not holding.is_whole
            may_be_other_noise = evidence.seeds_while_reading and reading.sampler is None
            holding = None if may_be_another_order or may_be_other_noise else holding
        if holding is not None and evidence.draws and len(holding.names) > 1:
            holding = holding.without_noise(probe(self._loader, replace(reading, seed=1)))
        if not self._are_apart(holding, _hold_other_samples):
            return None
        return FoundSplit(cause, self._lengths(), is_by_sampler=reading.sampler is not None)

    def _lengths(self) -> Lengths | None:
        """A script that works out its steps from `len` has to get the same number on all ranks."""
        try:
            own = len(self._loader)
        except Exception:  # On stock nobody may ask.
            own = None
        lengths = self._group.gather(own)
        if own is None or None in lengths:
            return None
        steps, rest = divmod(sum(filter(None, lengths)), len(lengths))
        return Lengths(own, steps + 1 if rest and not self._loader.drop_last else steps)


def _hold_other_samples(first: Holding | None, second: Holding | None) -> bool:
    return first is not None and second is not None and first.is_apart_from(second)


def _has_list_apart(first: dict[str, list[str]], second: dict[str, list[str]]) -> bool:
    return any(not mostly_same(first[name], second[name]) for name in first.keys() & second.keys())


def _name_first(path: str) -> tuple[str, str]:
    return os.path.basename(path), path


def _identity(path: str) -> str:
    """Equal for copies of a file. One that cannot be read here is known by its name."""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            head = file.read(_COMPARED_BYTES)
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _COMPARED_BYTES, 0))
            return f"{size} {zlib.crc32(head + file.read())}"
    return os.path.basename(path)
