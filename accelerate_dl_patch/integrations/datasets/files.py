"""Which files a `datasets` stream has yet to begin, and making a copy of it read only some of its files.

This is how new ranks get work in the middle of an epoch. A file is known by its number in the stream. The library
deals files to ranks, workers and shuffle buffers anew at the start of each pass, so the lists must stay whole until
then. A `Gate` above each source leaves files out only when that source is read.
"""

from collections.abc import Iterator
from copy import copy
from itertools import chain
from typing import Any

from datasets import iterable_dataset as steps
from torch.utils.data import get_worker_info

from ...sources.stream.resizer import FileLimit, FileQueue, ReachedFence
from . import rebatch, shuffle, tree
from .seeking.source import SeekingSource

# Steps whose rows are the same whichever files are read together. Any other keeps a stream in one piece.
_SOURCES = (steps.ExamplesIterable, steps.ArrowExamplesIterable, SeekingSource)
_SHARE_THEIR_STATE = (steps.FormattedExamplesIterable, steps.SelectColumnsIterable, shuffle.KeptBuffer)
_CUT_TABLES = (rebatch.Stock, rebatch.CountedOnce)
_Concatenation = steps.VerticallyConcatenatedMultiSourcesExamplesIterable
_Interleaving = getattr(steps, "InterleavedShardsExamplesIterable", None)  # which `shuffle` adds in `datasets` 5


class _InOnePiece(Exception):
    pass


class Gate(steps._BaseExamplesIterable):
    """Passes on what one source yields from the files within a limit. It has no state of its own."""

    def __init__(self, source: Any, first_number: int, limit: FileLimit) -> None:
        super().__init__()
        self.ex_iterable = source
        self._limit = limit
        lists = [value for value in source.kwargs.values() if isinstance(value, list)]
        # Sharding and shuffling move a list's entries about, and leave each the same object.
        self._name = next((name for name, value in source.kwargs.items() if _tells_files_apart(value)), None)
        self.is_usable = self._name is not None or not any(len(entries) > 1 for entries in lists)
        entries = source.kwargs[self._name] if self._name else []
        self._numbers = {id(entry): first_number + place for place, entry in enumerate(entries)}
        self._first_number = first_number

    def _all_files(self) -> list[int]:
        if self._name is None:
            return [self._first_number]
        return [self._numbers[id(entry)] for entry in self.ex_iterable.kwargs[self._name]]

    def files(self) -> list[int]:
        """Those that it reads, in their order."""
        return [number for number in self._all_files() if self._limit.admits(number)]

    def _read(self, as_tables: bool) -> Iterator[Any]:
        numbers = self._all_files()
        places = [place for place, number in enumerate(numbers) if self._limit.admits(number)]
        if places:
            source = copy(self.ex_iterable)  # It shares the original's state.
            if len(places) < len(numbers):
                source.kwargs = {name: _at(places, value) for name, value in source.kwargs.items()}
            yield from source.iter_arrow() if as_tables else source
        if self._limit.fenced.intersection(numbers):
            raise ReachedFence

    def __iter__(self) -> Iterator[Any]:
        return self._read(as_tables=False)

    @property
    def iter_arrow(self) -> Any:
        return self.ex_iterable.iter_arrow and (lambda: self._read(as_tables=True))

    def _init_state_dict(self) -> Any:
        self._state_dict = self.ex_iterable._init_state_dict()
        return self._state_dict

    @property
    def num_shards(self) -> int:
        return self.ex_iterable.num_shards

    def shuffle_data_sources(self, *args: Any, **kwargs: Any) -> Any:
        return tree.with_children(self, [self.ex_iterable.shuffle_data_sources(*args, **kwargs)])

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> Any:
        source = self.ex_iterable
        places = source.split_shard_indices_by_worker(num_shards, index, contiguous=contiguous)
        if type(source) not in _SOURCES or len(places) < 2:
            return tree.with_children(self, [source.shard_data_sources(num_shards, index, contiguous=contiguous)])
        # The library's way to the same result makes a dict for every file, and a takeover shards a hundred times.
        part = copy(source)
        part.kwargs = {name: _at(places, value) for name, value in source.kwargs.items()}
        part._state_dict = None
        return tree.with_children(self, [part])


def _tells_files_apart(value: Any) -> bool:
    return isinstance(value, list) and 0 < len(value) == len(set(map(id, value)))


def _at(places: list[int], value: Any) -> Any:
    return [value[place] for place in places] if isinstance(value, list) else value


def limit_files(stream: Any, limit: FileLimit) -> None:
    """`stream` is a copy that has not been read."""
    next_number = 0

    def gated(step: Any) -> Any:
        nonlocal next_number
        if type(step) not in _SOURCES:
            return step
        gate = Gate(step, next_number, limit)
        next_number += step.num_shards
        return gate

    stream._ex_iterable = tree.rebuilt(stream._ex_iterable, gated)


def keep_shard(stream: Any, count: int, index: int) -> None:
    """What `stream.shard` gives, but in place, and through the gates' quicker way."""
    limit_files(stream, FileLimit())
    part = stream._ex_iterable.shard_data_sources(count, index, contiguous=True)
    stream._ex_iterable = tree.rebuilt(part, lambda step: step.ex_iterable if type(step) is Gate else step)


def file_queues(stream: Any, state: Any) -> list[FileQueue] | None:
    """For a stream that has had `limit_files`. None if its files cannot be read apart."""
    pipeline = stream._prepare_ex_iterable_for_iteration()
    worker = get_worker_info()
    if worker is not None:
        if worker.id >= pipeline.num_shards:
            return None
        pipeline = pipeline.shard_data_sources(worker.num_workers, worker.id, contiguous=False)
    try:
        return list(_queues(pipeline, _part(state, "examples_iterable")))
    except (_InOnePiece, KeyError):  # The latter is a state of a version that is not known here.
        return None


def _part(state: Any, key: str) -> Any:
    """A state is None until its step has begun."""
    return None if state is None else state[key]


def _queues(step: Any, state: Any) -> Iterator[FileQueue]:
    """Walks a pipeline and its state side by side."""
    kind = type(step)
    if kind is Gate and step.is_usable and type(step.ex_iterable) in _SOURCES:
        current = _part(state, "shard_idx") or 0
        yield FileQueue(step.files(), begun=current + 1)
    elif kind in _SHARE_THEIR_STATE:
        yield from _queues(step.ex_iterable, state)
    elif _goes_row_by_row(step):
        yield from _queues(step.ex_iterable, _part(state, "examples_iterable"))
    elif kind is _Concatenation:
        yield from _queues_in_a_row(step, state)
    elif kind is _Interleaving:
        yield from chain(*_queues_of_each(step._interleave_shards(), _part(state, "previous_states")))
    else:
        raise _InOnePiece


def _queues_of_each(step: Any, states: list[Any] | None) -> list[list[FileQueue]]:
    children = tree.children(step)
    return [list(_queues(*each)) for each in zip(children, states or [None] * len(children), strict=True)]


def _queues_in_a_row(step: Any, state: Any) -> Iterator[FileQueue]:
    """Of a concatenation. The parts after the present one have begun no file."""
    begun = (_part(state, "ex_iterable_idx") or 0) + 1
    by_part = _queues_of_each(step, _part(state, "ex_iterables"))
    yield from chain(*by_part[:begun])
    yield FileQueue([file for queue in chain(*by_part[begun:]) for file in queue.files], begun=0)


def _goes_row_by_row(step: Any) -> bool:
    """A batched `map` may join rows, and would join others if it were given other files."""
    kind = type(step)
    if kind in _CUT_TABLES:
        return not step.drop_last_batch
    if kind is steps.FilteredExamplesIterable:
        return not step.with_indices
    return kind is steps.MappedExamplesIterable and not step.with_indices and not step.batched
