"""A shuffle buffer for `datasets` that yields the stock order and keeps its content in the state.

The stock buffer leaves its content and its generator out of the state, so a resume loses the buffered samples. They
are local variables of its loop, which is why the loop is ours here. Each of the three loops below gives the order of
some version, draw for draw, and a trial shows which one is installed.

At each checkpoint of its own, a buffer stores the inputs that it would have to be fed to get back there, its random
state, and its source's state. Resuming feeds it those inputs, then the source, and drops what was already yielded.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import iterable_dataset

from ...state.snapshot import Snapshot
from . import tree

Stock: Any = iterable_dataset.BufferShuffledExamplesIterable
_KEY = "shuffle_buffer"
_DRAWS = 1000  # `datasets` draws this many slots at a time
_EXAMPLES_PER_PART = 32

# Called as (inputs, random state, outputs of those inputs so far) whenever all inputs read so far are accounted for.
Keep = Callable[[tuple[Snapshot, ...], Any, int], None]
# Called as (inputs, size of the buffer, generator, keep).
Shuffle = Callable[[Iterator[Any], int, np.random.Generator, Keep], Iterator[Any]]


def _by_halves(inputs: Iterator[Any], size: int, random: np.random.Generator, keep: Keep) -> Iterator[Any]:
    """Fill the buffer, permute it, and give out the first half."""
    leaving = size - size // 2
    buffer = list(islice(inputs, size))
    while buffer:
        keep((Snapshot(buffer),), random.bit_generator.state, 0)
        mixed = [buffer[place] for place in random.permutation(len(buffer)).tolist()]
        if len(buffer) < size:  # The inputs have ended.
            yield from mixed
            return
        yield from mixed[:leaving]
        buffer = mixed[leaving:] + list(islice(inputs, leaving))


def _tables_by_halves(inputs: Iterator[Any], size: int, random: np.random.Generator, keep: Keep) -> Iterator[Any]:
    """The same on Arrow tables, which may overfill the buffer."""
    key = None
    tables: list[Any] = []
    rows = 0

    def mix() -> Any:
        whole = pa.concat_tables(tables)
        keep((Snapshot([(key, whole)]),), random.bit_generator.state, 0)
        return whole.take(random.permutation(rows))

    for key, table in inputs:
        tables.append(table)
        rows += len(table)
        if rows >= size:
            mixed = mix()
            leaving = rows - size // 2
            yield key, mixed.slice(0, leaving)
            tables = [mixed.slice(leaving)]
            rows -= leaving
    if rows:
        yield key, mix()


def _by_replacing(inputs: Iterator[Any], size: int, random: np.random.Generator, keep: Keep) -> Iterator[Any]:
    """Each new example pushes a random one out of the buffer."""
    buffer = list(islice(inputs, size))
    # The whole buffer is stored once in a period, and in between only the new examples. A shorter period would
    # outweigh those. It ends where the generator has no draws in hand.
    period = math.ceil(size / _DRAWS) * _DRAWS
    random_state = random.bit_generator.state
    stored: tuple[Snapshot, ...] = (Snapshot(buffer),)
    fresh: list[Snapshot] = []  # Each is frozen as it comes, because later steps may change an example in place.
    given = 0
    keep(stored, random_state, 0)
    for example in inputs:
        if given % _DRAWS == 0:
            slots = random.integers(0, size, size=_DRAWS).tolist()
        slot = slots[given % _DRAWS]
        fresh.append(Snapshot([example]))
        leaving = buffer[slot]
        buffer[slot] = example
        yield leaving
        given += 1
        if given == period:
            random_state = random.bit_generator.state
            stored = (Snapshot(buffer),)
            fresh = []
            given = 0
        elif len(fresh) == _EXAMPLES_PER_PART:
            stored = (*stored, Snapshot([item for one in fresh for item in one.thaw()]))
            fresh = []
        if not fresh:
            keep(stored, random_state, given)
    random.shuffle(buffer)
    yield from buffer


class _BufferParts(tuple[Snapshot, ...]):
    """`datasets` copies a state for every example it interleaves; this part needs no copy."""

    def __deepcopy__(self, memo: object) -> "_BufferParts":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def _keep_nothing(inputs: tuple[Snapshot, ...], random_state: Any, yielded: int) -> None:
    """For a pass without a state."""


class KeptBuffer(Stock):
    _state_dict: Any  # `datasets` copies and loads nested dicts, so the buffer's part is one too.

    def _init_state_dict(self) -> dict[str, Any]:
        # The source's keys stay on top, so a stock state still loads. They are filled in at each checkpoint.
        self._source_keys = list(self.ex_iterable._init_state_dict())
        buffers_below = sum(key.startswith(_KEY) for key in self._source_keys)
        self._key = _KEY + "'" * buffers_below
        self._state_dict = dict.fromkeys(self._source_keys)
        self._state_dict[self._key] = {"inputs": None, "random": None, "yielded": 0}
        return self._state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> Any:
        return super(Stock, self).load_state_dict(state_dict)  # without the warning about a lost buffer

    def __iter__(self) -> Iterator[Any]:
        return self._shuffled(lambda: iter(self.ex_iterable), _known_shuffle(arrow=False))

    if hasattr(Stock, "_iter_arrow"):

        def _iter_arrow(self) -> Iterator[Any]:
            return self._shuffled(lambda: self.ex_iterable.iter_arrow(), _known_shuffle(arrow=True))

    def drain(self, as_tables: bool) -> tuple[Any, list[Any]]:
        """After a load: the last output before the state, and all that the buffer holds. It reads no further."""
        own = self._state_dict[self._key]
        repeats = own["yielded"]
        own["yielded"] = 0
        is_behind = True

        def source() -> Iterator[Any]:
            inputs = self.ex_iterable.iter_arrow() if as_tables else iter(self.ex_iterable)
            while is_behind and (item := next(inputs, None)) is not None:
                yield item

        outputs = self._shuffled(source, _known_shuffle(as_tables))
        given = deque(islice(outputs, repeats), maxlen=1)
        is_behind = False
        return next(iter(given), None), list(outputs)

    def _shuffled(self, source: Callable[[], Iterator[Any]], shuffle: Shuffle | None) -> Iterator[Any]:
        assert shuffle is not None
        random = deepcopy(self.generator)
        state = self._state_dict
        if not state:
            yield from shuffle(source(), self.buffer_size, random, _keep_nothing)
            return

        source_state = {key: state[key] for key in self._source_keys}
        if any(value is not None for value in source_state.values()):
            self.ex_iterable.load_state_dict(source_state)
        own = state[self._key]
        if own["random"] is not None:
            random.bit_generator.state = own["random"]
        stored = deque(item for part in own["inputs"] or () for item in part.thaw())
        repeats = own["yielded"]
        feeding = bool(stored)
        drained = False

        def inputs() -> Iterator[Any]:
            nonlocal feeding, drained
            while stored:
                yield stored.popleft()  # Otherwise a second buffer's worth stays in memory for the whole pass.
            feeding = False
            yield from source()
            drained = True

        def keep(parts: tuple[Snapshot, ...], random_state: Any, yielded: int) -> None:
            # Sources differ in what a state from after their end means, so the checkpoint before it has to do.
            if not (feeding or drained):
                state.update(self.ex_iterable.state_dict())
                own.update(inputs=_BufferParts(parts), random=random_state, yielded=yielded)

        outputs = shuffle(inputs(), self.buffer_size, random, keep)
        for output in islice(outputs, repeats, None):
            own["yielded"] += 1
            yield output


tree.keep_class(KeptBuffer, Stock)


class _Probe(list[Any]):
    """A source to try a buffer on."""

    def iter_arrow(self) -> Iterator[Any]:
        return iter(self)


@cache
def _known_shuffle(arrow: bool) -> Shuffle | None:
    """Whichever of our shuffles gives the installed version's order, on tables or on examples."""
    candidates: list[Shuffle]
    if arrow:
        probe = _Probe((key, pa.table({"x": [2 * key, 2 * key + 1]})) for key in range(40))
        candidates = [_tables_by_halves, _by_replacing]
    else:
        probe = _Probe((key, key) for key in range(_DRAWS + 50))
        candidates = [_by_halves, _by_replacing]

    def values(outputs: Iterable[Any]) -> list[Any]:
        if arrow:
            return [table.to_pydict() for _, table in outputs]
        return [example for _, example in outputs]

    try:
        stock = Stock(probe, buffer_size=7, generator=np.random.default_rng(0))
        wanted = values(stock._iter_arrow() if arrow else stock)
    except Exception:  # A version whose buffer is built or fed in another way is one that we do not know.
        return None
    for shuffle in candidates:
        if values(shuffle(iter(probe), 7, np.random.default_rng(0), _keep_nothing)) == wanted:
            return shuffle
    return None


def is_supported() -> bool:
    """Whether `KeptBuffer` can give the installed version's order."""
    if hasattr(Stock, "_iter_arrow") and _known_shuffle(arrow=True) is None:
        return False
    return _known_shuffle(arrow=False) is not None
