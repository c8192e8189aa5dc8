"""LitData's datasets that mix others.

A `CombinedStreamingDataset`'s own state resumes to other batches than the saved run went on to: it pools the workers'
counts, and does not redo the choices that were made. So our state is only a number of samples, and at a resume each
worker goes through its choices again from the top of the epoch, with the reading switched off.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from ...sources.iterators import started
from ...state.walk import derives_from


def cycles_on(dataset: Any) -> bool:
    """Whether an epoch begins where the one before has ended."""
    if not derives_from(dataset, "litdata.streaming", "ParallelStreamingDataset"):
        return False
    return dataset.is_cycling() and dataset.resume


def ends_all_parts(dataset: Any) -> bool:
    """Whether an epoch reads every part to its end. Only then do the parts count the same epochs as the loader."""
    is_mix = hasattr(dataset, "_datasets")
    return not is_mix or getattr(dataset, "_iterate_over_all", False)


def can_skip(loader: Any) -> bool:
    """Whether `batches_after` gives the batches that reading would."""
    dataset = loader.dataset
    if not derives_from(dataset, "litdata.streaming", "CombinedStreamingDataset"):
        return False
    parts = dataset._datasets
    has_known_internals = hasattr(loader, "_num_samples_yielded_wrapper") and all(
        hasattr(part, "has_triggered_download") for part in parts
    )
    if not has_known_internals:
        return False
    # A subclass's own iteration may need the samples.
    if not _are_library_code([type(dataset).__iter__, *(type(part).__next__ for part in parts)]):
        return False
    # Only a replay brings a worker's generators back, and the user's code may draw from them.
    return not (loader.num_workers and _runs_user_code(loader))


def _runs_user_code(loader: Any) -> bool:
    parts = loader.dataset._datasets
    if any(hasattr(part, "transform") for part in parts):
        return True
    collate = getattr(loader.collate_fn, "collate_fn", None)  # LitData wraps it.
    return not _are_library_code([collate, *(type(part).__getitem__ for part in parts)])


def _are_library_code(functions: list[Any]) -> bool:
    return all(getattr(function, "__module__", "").startswith(("litdata.", "torch.")) for function in functions)


def is_even(loader: Any, samples: int) -> bool:
    """Whether all workers have given the same share of `samples`, in whole batches."""
    workers = max(loader.num_workers, 1)
    shares = [sum(counts_by_part) for counts_by_part in loader._num_samples_yielded_wrapper.values()]
    return len(shares) == workers and all(share * workers == samples for share in shares)


def batches_after(loader: Any, samples: int) -> Iterator[Any]:
    """A pass without its first `samples`, which are an even share of each worker's."""
    batches = iter(loader)  # a generator, so nothing has started yet
    if not samples:
        return batches
    if not loader.num_workers:
        _skip_once(loader.dataset, samples)
        return batches
    init = loader.worker_init_fn
    loader.worker_init_fn = partial(_start_worker, init, samples // loader.num_workers)
    try:
        return started(batches)  # The workers have to start while the loader has our function.
    finally:
        loader.worker_init_fn = init


def _start_worker(init: Callable[[int], None] | None, samples: int, worker_id: int) -> None:
    if init is not None:
        init(worker_id)
    info: Any = get_worker_info()
    _skip_once(info.dataset, samples)


def _skip_once(dataset: Any, samples: int) -> None:
    """Make the next `iter(dataset)` pass over `samples`.

    It is torch that calls `iter`, and Python looks `__iter__` up on the class. So the dataset gets a subclass, which
    removes itself when it is called.
    """
    kind = type(dataset)

    def skipping(self: Any) -> Iterator[Any]:
        self.__class__ = kind
        mixer = iter(self)
        with _reading_nothing(self._datasets):
            for _ in range(samples):
                next(mixer)
        return mixer

    dataset.__class__ = type(kind.__name__, (kind,), {"__iter__": skipping})


@contextmanager
def _reading_nothing(parts: list[Any]) -> Iterator[None]:
    distinct = {id(part): part for part in parts}.values()  # A mix may hold a dataset twice.
    with ExitStack() as undo:
        for part in distinct:
            # Its `__next__` looks this method up on the instance. Any quick function of one argument will do.
            part.__getitem__ = id
            undo.callback(delattr, part, "__getitem__")
            undo.callback(setattr, part, "has_triggered_download", False)  # so that downloads start from here
        yield
