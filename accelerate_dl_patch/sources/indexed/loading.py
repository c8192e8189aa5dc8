"""Loading the samples of one batch from a map-style dataset, and finding the one that cannot be loaded."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

from ..bad_samples import tally
from ..faults import add_note, may_pass


def load_each(dataset: Any, indices: Sequence[Any], left_out: list[int]) -> list[Any]:
    """The places of the bad samples among `indices` are added to `left_out`."""
    samples = []
    for place, index in enumerate(indices):
        try:
            samples.append(dataset[index])
        except Exception as error:
            _leave_out(error, dataset, index)
            left_out.append(place)
    return samples


def load_at_once(load: Callable[[Any], Any], dataset: Any, indices: Sequence[Any], left_out: list[int]) -> Any:
    """The same for a dataset that takes all the indices in one call. None if no sample is left."""
    try:
        return load(indices)
    except Exception as error:
        bad = {} if may_pass(error) else _errors_of(load, indices)
        if not bad:
            add_note(error, f"The batch has the indices {describe(indices)}.")
            raise
        for place in bad:
            _leave_out(error if place == min(bad) else bad[place], dataset, indices[place])
    left_out += bad
    good = [index for place, index in enumerate(indices) if place not in bad]
    return load(good) if good else None


def _errors_of(load: Callable[[Any], Any], indices: Sequence[Any]) -> dict[int, Exception]:
    errors = {}
    for place, index in enumerate(indices):
        try:
            load([index])
        except Exception as error:
            errors[place] = error
    return errors


def _leave_out(error: Exception, dataset: Any, index: Any) -> None:
    index = _plain(index)
    kind = type(dataset).__name__
    tally.leave_out(error, f"index {describe(index)} of the {kind}", (kind, _length_of(dataset), index))


def _length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except Exception:  # With its own sampler a dataset needs no length, and the sample's error is the one to raise.
        return None


def _plain(indices: Any) -> Any:
    return indices.tolist() if hasattr(indices, "tolist") else indices


_short = reprlib.Repr()
_short.maxlist = 64
_short.maxstring = _short.maxother = 200


def describe(indices: Any) -> str:
    return _short.repr(_plain(indices))
