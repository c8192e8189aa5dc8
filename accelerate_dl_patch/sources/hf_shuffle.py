"""A shuffle buffer for `datasets` that yields the stock order and keeps its content in the state.

At each checkpoint of its own, a buffer stores the inputs that it would have to be fed to get back there, its random
state, and its source's state. Resuming feeds it those inputs, then the source, and drops what was already yielded.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from functools import cache
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import iterable_dataset

from ..state.frozen import Frozen

Stock: Any = iterable_dataset.BufferShuffledExamplesIterable
_DRAWS = 1000  # `datasets` draws this many slots at a time
_CHUNK = 32

# Called as (inputs, random state, outputs of those inputs so far) whenever all inputs read so far are accounted for.
Keep = Callable[[tuple[Frozen, ...], Any, int], None]
Shuffle = Callable[[Iterator[Any], int, np.random.Generator, Keep], Iterator[Any]]


def _by_halves(inputs: Iterator[Any], size: int, random: np.random.Generator, keep: Keep) -> Iterator[Any]:
    """Fill the buffer, permute it, and give out the first half."""
    buffer: list[Any] = []
    while buffer := buffer + list(islice(inputs, size - len(buffer))):
        keep((Frozen(buffer),), random.bit_generator.state, 0)
        mixed = [buffer[place] for place in random.permutation(len(buffer)).tolist()]
        if len(buffer) < size:
            yield from mixed
            return
        yield from mixed[: size - size // 2]
        buffer = mixed[size - size // 2 :]


def _tables_by_halves(inputs: Iterator[Any], size: int, random: np.random.Generator, keep: Keep) -> Iterator[Any]:
    """The same on Arrow tables, which may overfill the buffer."""
    key, tables, rows = None, [], 0
    for entry in chain(inputs, [None]):
        if entry is not None:
            key, rows = entry[0], rows + len(entry[1])
            tables.append(entry[1])
        if rows >= size or (entry is None and rows):
            whole = pa.concat_tables(tables)
            keep((Frozen([(key, whole)]),), random.bit_generator.state, 0)
            mixed = whole.take(random.permutation(rows))
            given = rows if entry is None else rows - size // 2
            yield key, mixed.slice(0, given)
            tables, rows = [mixed.slice(given)], rows - given


def _by_replacing(inputs: Iterator[Any], size: int, random: np.random.Generator, keep: Keep) -> Iterator[Any]:
    """Each new example pushes a random one out of the buffer."""
    buffer = list(islice(inputs, size))
    period = -(-size // _DRAWS) * _DRAWS  # storing the whole buffer more often would outweigh the new examples
    state, stored, fresh, given = random.bit_generator.state, (Frozen(buffer),), [], 0
    keep(stored, state, 0)
    for example in inputs:
        if given % _DRAWS == 0:
            slots = random.integers(0, size, size=_DRAWS).tolist()
        slot = slots[given % _DRAWS]
        fresh.append(Frozen([example]))
        leaving, buffer[slot] = buffer[slot], example
        yield leaving
        given += 1
        if given == period:
            state, stored, fresh, given = random.bit_generator.state, (Frozen(buffer),), [], 0
        elif len(fresh) == _CHUNK:
            stored, fresh = (*stored, Frozen([item for one in fresh for item in one.thaw()])), []  # type: ignore[assignment]
        if not fresh:
            keep(stored, state, given)
    random.shuffle(buffer)
    yield from buffer


class _Stored(tuple[Frozen, ...]):
    """`datasets` copies a state for every example it interleaves; this part needs no copy."""

    def __deepcopy__(self, memo: object) -> "_Stored":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


class KeptBuffer(Stock):
    _state_dict: Any

    def _init_state_dict(self) -> dict[str, Any]:
        # The source's keys stay on top, so a stock state still loads. They are filled in at each checkpoint.
        self._source_keys = list(self.ex_iterable._init_state_dict())
        self._key = "shuffle_buffer" + "'" * sum(key.startswith("shuffle_buffer") for key in self._source_keys)
        buffer = {"inputs": None, "random": None, "yielded": 0}
        self._state_dict = {**dict.fromkeys(self._source_keys), self._key: buffer}
        return self._state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> Any:
        return super(Stock, self).load_state_dict(state_dict)  # without the warning about a lost buffer

    def __iter__(self) -> Iterator[Any]:
        return self._shuffled(lambda: iter(self.ex_iterable), _known_shuffle(arrow=False))

    if hasattr(Stock, "_iter_arrow"):

        def _iter_arrow(self) -> Iterator[Any]:
            return self._shuffled(lambda: self.ex_iterable.iter_arrow(), _known_shuffle(arrow=True))

    def _shuffled(self, source: Callable[[], Iterator[Any]], shuffle: Shuffle | None) -> Iterator[Any]:
        assert shuffle is not None
        random, state = deepcopy(self.generator), self._state_dict
        if not state:
            yield from shuffle(source(), self.buffer_size, random, lambda *_: None)
            return
        own = state[self._key]
        if any(state[key] is not None for key in self._source_keys):
            self.ex_iterable.load_state_dict({key: state[key] for key in self._source_keys})
        stored = [item for part in own["inputs"] or () for item in part.thaw()]
        if own["random"] is not None:
            random.bit_generator.state = own["random"]
        repeats, feeding, drained = own["yielded"], bool(stored), False

        def inputs() -> Iterator[Any]:
            nonlocal feeding, drained
            yield from stored
            feeding = False
            yield from source()
            drained = True

        def keep(parts: tuple[Frozen, ...], random_state: Any, yielded: int) -> None:
            # Sources differ in what a state from after their end means, so the checkpoint before it has to do.
            if not (feeding or drained):
                state.update(self.ex_iterable.state_dict())
                own.update(inputs=_Stored(parts), random=random_state, yielded=yielded)

        for output in islice(shuffle(inputs(), self.buffer_size, random, keep), repeats, None):
            own["yielded"] += 1
            yield output


def _keeping(method: Callable[..., Any]) -> Callable[..., Any]:
    def rebuild(self: KeptBuffer, *args: Any, **kwargs: Any) -> Any:
        rebuilt = method(self, *args, **kwargs)
        rebuilt.__class__ = KeptBuffer  # These methods name the stock class.
        return rebuilt

    return rebuild


for _name in ("shift_rngs", "shuffle_data_sources", "shard_data_sources", "reshard_data_sources"):
    if hasattr(Stock, _name):
        setattr(KeptBuffer, _name, _keeping(getattr(Stock, _name)))


class _Probe(list[Any]):
    def iter_arrow(self) -> Iterator[Any]:
        return iter(self)


@cache
def _known_shuffle(arrow: bool) -> Shuffle | None:
    """Whichever of our shuffles gives the installed version's order."""
    if arrow:
        probe = _Probe((key, pa.table({"x": [2 * key, 2 * key + 1]})) for key in range(40))
    else:
        probe = _Probe((key, key) for key in range(_DRAWS + 50))

    def values(outputs: Iterable[Any]) -> list[Any]:
        return [output.to_pydict() if arrow else output for _, output in outputs]

    try:
        stock = Stock(probe, buffer_size=7, generator=np.random.default_rng(0))
        wanted = values(stock._iter_arrow() if arrow else stock)
    except Exception:
        return None
    for shuffle in (_tables_by_halves if arrow else _by_halves, _by_replacing):
        if values(shuffle(iter(probe), 7, np.random.default_rng(0), lambda *_: None)) == wanted:
            return shuffle
    return None


def is_supported() -> bool:
    return bool(_known_shuffle(arrow=False) and (not hasattr(Stock, "_iter_arrow") or _known_shuffle(arrow=True)))
