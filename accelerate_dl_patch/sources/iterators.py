"""Ways in which users' iterators need more care than Python gives them."""

import inspect
from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import Any


def only_next(iterator: Any) -> Iterator[Any]:
    """`islice` and `for` call `iter` again, which restarts an object that resets itself there and returns `self`."""
    return chain(map(next, repeat(iterator)))  # `chain` stays at its end, where `map` would ask again.


def is_one_shot(value: Any) -> bool:
    """Whether it is an iterator whose place no attribute shows, such as a generator or an open file."""
    return isinstance(value, Iterator) and not inspect.isfunction(type(value).__next__)


def started(batches: Iterator[Any]) -> Iterator[Any]:
    """The same batches, with the first one read now. That is when a lazy loader seeds and starts its workers."""
    return chain(list(islice(batches, 1)), batches)
