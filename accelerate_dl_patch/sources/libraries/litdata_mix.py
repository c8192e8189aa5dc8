"""LitData's datasets that mix others.

A `CombinedStreamingDataset`'s own state resumes to other batches than the saved run went on to: it pools the workers'
counts, and does not redo the choices that were made. So each worker goes through its choices again, and reads nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from ..base import started
from .adapter import derives_from


def cycles_on(dataset: Any) -> bool:
    """Whether an epoch begins where the one before has ended."""
    return (
        derives_from(dataset, "litdata.streaming", "ParallelStreamingDataset")
        and dataset.is_cycling()
        and dataset.resume
    )


def ends_all_parts(dataset: Any) -> bool:
    return not hasattr(dataset, "_datasets") or getattr(dataset, "_iterate_over_all", False)


def can_skip(loader: Any) -> bool:
    dataset = loader.dataset
    combined = derives_from(dataset, "litdata.streaming", "CombinedStreamingDataset")
    if not (combined and hasattr(loader, "_num_samples_yielded_wrapper")):
        return False
    # A subclass's own iteration may need the samples.
    methods = [type(dataset).__iter__, *(type(part).__next__ for part in dataset._datasets)]
    known = all(hasattr(part, "has_triggered_download") for part in dataset._datasets)
    if loader.num_workers:  # Only a replay brings a worker's generators back, and the user's code may draw from them.
        known = known and not any(hasattr(part, "transform") for part in dataset._datasets)
        methods += [
            getattr(loader.collate_fn, "collate_fn", None),
            *(type(part).__getitem__ for part in dataset._datasets),
        ]
    return known and all(getattr(method, "__module__", "").startswith(("litdata.", "torch.")) for method in methods)


def is_even(loader: Any, samples: int) -> bool:
    """Whether all workers have given the same share of `samples`, in whole batches."""
    workers = max(loader.num_workers, 1)
    return [sum(counts) * workers for counts in loader._num_samples_yielded_wrapper.values()] == [samples] * workers


def batches_after(loader: Any, samples: int) -> Iterator[Any]:
    """A pass without its first `samples`, which are an even share of each worker's."""
    batches, init = iter(loader), loader.worker_init_fn
    if samples and not loader.num_workers:
        _skip_once(loader.dataset, samples)
    if not (samples and loader.num_workers):
        return batches
    loader.worker_init_fn = partial(_start_worker, init, samples // loader.num_workers)
    try:
        return started(batches)
    finally:
        loader.worker_init_fn = init


def _start_worker(init: Callable[[int], None] | None, samples: int, worker_id: int) -> None:
    if init is not None:
        init(worker_id)
    info: Any = get_worker_info()
    _skip_once(info.dataset, samples)


def _skip_once(dataset: Any, samples: int) -> None:
    """Make the next `iter(dataset)` pass over `samples`."""
    kind = type(dataset)

    def skipping(self: Any) -> Iterator[Any]:
        self.__class__ = kind
        mixer = iter(self)
        with ExitStack() as undo:
            for part in {id(part): part for part in self._datasets}.values():
                part.__getitem__ = id  # Its `__next__` looks the method up on the instance.
                undo.callback(delattr, part, "__getitem__")
                undo.callback(setattr, part, "has_triggered_download", False)  # so that downloads start from here
            for _ in range(samples):
                next(mixer)
        return mixer

    dataset.__class__ = type(kind.__name__, (kind,), {"__iter__": skipping})
