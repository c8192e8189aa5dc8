"""The orders in which the versions of `datasets` empty a shuffle buffer.

Each function gives the order of some version, draw for draw, and `shuffle.py` finds out by trial which one is
installed. Unlike the library's loops, these report their checkpoints through `keep`.
"""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from ...state.snapshot import Snapshot

DRAWS = 1000  # `datasets` draws this many slots at a time
_EXAMPLES_PER_PART = 32

# Called as (inputs, random state, outputs of those inputs so far) whenever all inputs read so far are accounted for.
Keep = Callable[[tuple[Snapshot, ...], Any, int], None]
# Called as (inputs, size of the buffer, generator, keep).
Shuffle = Callable[[Iterator[Any], int, np.random.Generator, Keep], Iterator[Any]]


def by_halves(inputs: Iterator[Any], size: int, random: np.random.Generator, keep: Keep) -> Iterator[Any]:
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


def tables_by_halves(inputs: Iterator[Any], size: int, random: np.random.Generator, keep: Keep) -> Iterator[Any]:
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


def by_replacing(inputs: Iterator[Any], size: int, random: np.random.Generator, keep: Keep) -> Iterator[Any]:
    """Each new example pushes a random one out of the buffer."""
    buffer = list(islice(inputs, size))
    # The whole buffer is stored once in a period, and in between only the new examples. A shorter period would
    # outweigh those. It ends where the generator has no draws in hand.
    period = math.ceil(size / DRAWS) * DRAWS
    random_state = random.bit_generator.state
    stored: tuple[Snapshot, ...] = (Snapshot(buffer),)
    fresh: list[Snapshot] = []  # Each is frozen as it comes, because later steps may change an example in place.
    given = 0
    keep(stored, random_state, 0)
    for example in inputs:
        if given % DRAWS == 0:
            slots = random.integers(0, size, size=DRAWS).tolist()
        slot = slots[given % DRAWS]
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
