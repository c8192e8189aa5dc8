"""Giving an unseeded stream the order that it had in an earlier run.

`shuffle()` without a seed draws one from the operating system, so a resumed script builds a stream with another order,
in which the saved position means nothing. The checkpoint therefore keeps the state of each generator in the pipeline,
and the new stream takes those over.

Swapping generators is not enough in newer versions of `datasets`, where `shuffle()` permutes the files below it there
and then. That permutation is undone and made again. Both go through the library's own method for it, so they reach
exactly the lists that it reached.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from copy import copy, deepcopy
from typing import Any

import numpy as np

from . import tree
from .streams import shallow_copy, steps_module, streams_in

Swaps = dict[str, np.random.Generator]  # for the state of each generator that has to go, its replacement

_LARGEST_CHOSEN_SEED = 2**64  # The operating system's have 128 bits.
_COPIES_KEEP_THEIR_SEED = np.lib.NumpyVersion(np.__version__) >= "2.0.0"


class _CannotReseed(Exception):
    """The earlier order cannot be known for sure."""


def seeds_of(dataset: Any) -> list[list[str]]:
    """For each stream, the state of each generator that has a say in its order. A split by rank leaves them alike."""
    return [_states_in(stream) for stream in streams_in(dataset)]


def is_unseeded(dataset: Any) -> bool:
    """Whether the operating system has chosen some stream's order, so that every process has another."""
    return any(_is_unseeded(generator) for stream in streams_in(dataset) for generator in _generators_of(stream))


def with_seeds(dataset: Any, saved: list[list[str]]) -> bool:
    """Give unseeded streams the order of the run that `saved` came from. Returns whether all have that order now.

    Call it before the dataset is split by file, and before workers take their copies of it.
    """
    streams = streams_in(dataset)
    if len(streams) != len(saved):
        return False
    outcomes = [_take_on(stream, seeds) for stream, seeds in zip(streams, saved, strict=True)]
    return all(outcomes)


def _states_in(stream: Any) -> list[str]:
    return [state_of(generator) for generator in _generators_of(stream)]


def _take_on(stream: Any, seeds: list[str]) -> bool:
    """Returns False, and leaves the stream as it was, if the script has chosen another seed or the order is unknown."""
    generators = _generators_of(stream)
    if len(generators) != len(seeds):
        return False
    try:
        swaps = _swaps_for(generators, seeds)
        if not swaps:
            return True
        trial = _reseeded_stream(stream, swaps)
    except _CannotReseed:
        return False
    if _states_in(trial) != list(seeds):
        return False
    vars(stream).update(vars(trial))
    return True


def state_of(generator: np.random.Generator) -> str:
    return json.dumps(generator.bit_generator.state, sort_keys=True, default=np.ndarray.tolist)


def _is_unseeded(generator: np.random.Generator) -> bool:
    bits: Any = generator.bit_generator
    entropy = getattr(bits._seed_seq, "entropy", None)
    if not isinstance(entropy, int) or entropy < _LARGEST_CHOSEN_SEED:
        return False
    if _COPIES_KEEP_THEIR_SEED:
        return True
    # In NumPy 1 every copy has fresh entropy, so it counts only if the state came from it.
    return state_of(np.random.Generator(type(bits)(entropy))) == state_of(generator)


def _generator_in(step: Any) -> np.random.Generator | None:
    generator = getattr(step, "generator", None)
    return generator if isinstance(generator, np.random.Generator) else None


def _generators_of(stream: Any) -> list[np.random.Generator]:
    root = getattr(stream, "_ex_iterable", None)
    shuffling = getattr(stream, "_shuffling", None)
    if root is None:
        return []
    if shuffling is None:
        return list(_generators_below(root))
    # In `datasets` 3 the stream has a generator of its own, which replaces most others at the start of a pass.
    own = shuffling.generator
    remaining = _generators_below(root.shuffle_data_sources(own))
    return [own, *(generator for generator in remaining if state_of(generator) != state_of(own))]


def _generators_below(step: Any) -> Iterator[np.random.Generator]:
    if (generator := _generator_in(step)) is not None:
        yield generator
    below = (generator for child in tree.children(step) for generator in _generators_below(child))
    if _is_in_pieces(step):
        # Each rank has other pieces, and so other generators. Seeded ones would make ranks that agree look different.
        below = (generator for generator in below if _is_unseeded(generator))
    yield from below


def _is_in_pieces(step: Any) -> bool:
    """Shuffling or sharding a concatenation cuts it into one piece for each file."""
    is_concatenation = isinstance(step, steps_module().VerticallyConcatenatedMultiSourcesExamplesIterable)
    return is_concatenation and all(part.num_shards == 1 for part in step.ex_iterables)


def _swaps_for(generators: list[np.random.Generator], seeds: list[str]) -> Swaps:
    swaps = {}
    for generator, seed in zip(generators, seeds, strict=True):
        if state_of(generator) == seed:
            continue
        if not _is_unseeded(generator):
            raise _CannotReseed
        replacement = deepcopy(generator)  # It still counts as unseeded, should another checkpoint be loaded.
        try:
            replacement.bit_generator.state = json.loads(seed)
        except (TypeError, ValueError) as error:  # another kind of generator
            raise _CannotReseed from error
        swaps[state_of(generator)] = replacement
    return swaps


def _swapped(generator: np.random.Generator, swaps: Swaps) -> np.random.Generator:
    return swaps.get(state_of(generator), generator)


def _reseeded_stream(stream: Any, swaps: Swaps) -> Any:
    trial = shallow_copy(stream)
    permutes_at_once = not hasattr(stream, "_shuffling")
    trial._ex_iterable = _reseeded(stream._ex_iterable, swaps, permutes_at_once)
    if getattr(stream, "_shuffling", None) is not None:
        trial._shuffling = copy(stream._shuffling)
        trial._shuffling.generator = _swapped(stream._shuffling.generator, swaps)
    return trial


def _changes(step: Any, swaps: Swaps) -> bool:
    """Whether a generator in or below the step is swapped."""
    generators = (_generator_in(below) for below in tree.walk(step))
    return any(generator is not None and state_of(generator) in swaps for generator in generators)


def _reseeded(step: Any, swaps: Swaps, permutes_at_once: bool) -> Any:
    if not _changes(step, swaps):
        return step
    if permutes_at_once and isinstance(step, steps_module().BufferShuffledExamplesIterable):
        children = [_permuted_anew(step.ex_iterable, step.generator, swaps)]
    else:
        children = [_reseeded(child, swaps, permutes_at_once) for child in tree.children(step)]
    step = tree.with_children(step, children)
    if (generator := _generator_in(step)) is not None:
        step.generator = _swapped(generator, swaps)
    return step


class _Undo:
    """Passes for a generator. Its `shuffle` puts a list back as it was before the real one's."""

    def __init__(self, generator: np.random.Generator) -> None:
        self._generator = generator

    def shuffle(self, items: list[Any]) -> None:
        origins = list(range(len(items)))
        deepcopy(self._generator).shuffle(origins)
        for origin, item in zip(origins, list(items), strict=True):
            items[origin] = item


def _permuted_anew(step: Any, generator: np.random.Generator, swaps: Swaps) -> Any:
    """What a shuffle buffer would read from, had it and the steps below it been built with the new generators."""
    # Raised by `skip` and `take`, above which a shuffle leaves the files as they are.
    files_stay: Any = getattr(steps_module(), "DataSourcesShufflingDisallowed", ())
    try:
        unpermuted = step.shuffle_data_sources(_Undo(generator))
    except files_stay:
        return _reseeded(step, swaps, permutes_at_once=True)
    if any(_is_in_pieces(below) and _changes(below, swaps) for below in tree.walk(unpermuted)):
        raise _CannotReseed  # The pieces were cut from the wrong order, and nothing says which belonged together.
    if not _has_all_its_files(unpermuted):
        raise _CannotReseed  # Nothing says whether `shard()` or `reshard()` came before the shuffle or after it.
    reseeded = _reseeded(unpermuted, swaps, permutes_at_once=True)
    return reseeded.shuffle_data_sources(_swapped(generator, swaps))


def _has_all_its_files(step: Any) -> bool:
    """Compares the sources with what their builders were given. `to_iterable_dataset` keeps no such record."""
    sources_by_builder = defaultdict(list)
    for source in tree.sources(step):
        reader = getattr(source, "generate_tables_fn", None) or getattr(source, "generate_examples_fn", None)
        if hasattr(getattr(reader, "__self__", None), "config"):
            sources_by_builder[reader.__self__].append(source)  # type: ignore[union-attr]
    return all(_are_complete(sources, builder.config) for builder, sources in sources_by_builder.items())


def _are_complete(sources: list[Any], config: Any) -> bool:
    """Whether these sources of one builder together read what its `config` lists."""
    if getattr(config, "gen_kwargs", None) is not None:
        lengths = [len(given) for given in config.gen_kwargs.values() if isinstance(given, list)]
        return sum(source.num_shards for source in sources) == max(lengths, default=1)
    if not config.data_files:
        return True
    splits = [sorted(map(str, files)) for files in config.data_files.values()]
    return any(sorted(_paths_under(name, sources)) in splits for name in sources[0].kwargs)


def _paths_under(name: str, sources: list[Any]) -> Iterator[str]:
    for source in sources:
        if isinstance(source.kwargs[name], list):
            yield from (str(entry) for entry in source.kwargs[name] if isinstance(entry, str))
