"""Patching the state of the step that cuts tables to one size, in the versions of `datasets` that get it wrong.

That step counts the chunks that it has taken from its source. When a batch ends in the middle of a chunk and the step
is resumed there, `datasets` 3 counts that chunk a second time. The state is then one chunk ahead until the next batch,
and a second resume from it would leave rows out.
"""

from collections.abc import Iterator
from functools import cache
from itertools import chain, islice
from typing import Any

import pyarrow as pa
from datasets import iterable_dataset as steps

from . import states, tree

Stock: Any = steps.RebatchedArrowExamplesIterable
_CHUNKS = "num_chunks_since_previous_state"


class CountedOnce(Stock):
    def _iter_arrow(self) -> Iterator[Any]:
        state = self._state_dict
        counts_twice = bool(state and state["cropped_chunk_length"])
        for output in super()._iter_arrow():
            # The count is zero for the last, short batch.
            if counts_twice and state[_CHUNKS]:
                state[_CHUNKS] -= 1
            counts_twice = False
            yield output


tree.keep_class(CountedOnce, Stock)


def _tables() -> Iterator[Any]:
    for key in range(4):
        yield key, pa.table({"x": range(3 * key, 3 * key + 3)})


def _survives_two_resumes(kind: Any) -> bool:
    """Whether a step of this class gives all rows if it is resumed after each batch."""
    rows = []
    try:
        step = kind(steps.ArrowExamplesIterable(_tables, {}), 4)
        step._init_state_dict()
        for _ in range(3):
            _, table = next(step.iter_arrow())
            rows += table["x"].to_pylist()
            step.load_state_dict(step.state_dict())
    except Exception:  # A wrong count can lead beyond the end of a chunk, or of the source.
        return False
    return rows == list(range(12))


@cache
def _has_the_fault() -> bool:
    return not _survives_two_resumes(Stock) and _survives_two_resumes(CountedOnce)


def patched(step: Any) -> Any:
    """`step` is one that no other stream shares."""
    if miscounts(step):
        step.__class__ = CountedOnce
    return step


class Linked(Stock):
    """In `datasets` 5, a resumed step's state would go on showing its source's as it was at the load."""

    state_dict = states.of_step

    def _iter_arrow(self) -> Iterator[Any]:
        tables = super()._iter_arrow()
        return chain(map(self._link, islice(tables, 1)), tables)

    def _link(self, first: Any) -> Any:
        self._state_dict["examples_iterable"] = self.ex_iterable._state_dict
        return first


def keep_linked(step: Any) -> None:
    """For a step that is about to be read."""
    if type(step) is Stock:
        step.__class__ = Linked


def miscounts(step: Any) -> bool:
    """Whether the step should become a `CountedOnce`. Batches of one row never end inside a chunk."""
    return type(step) is Stock and step.batch_size != 1 and _has_the_fault()
