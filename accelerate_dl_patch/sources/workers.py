"""torch's worker pool, driven task by task.

Tasks travel as the indices of a map-style dataset, which torch hands to its workers strictly in turn. That gives
each worker a command channel, and lets its state ride back with its batches.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info
from torch.utils.data._utils import pin_memory, signal_handling

from ..messages import warn_once
from ..state import rng

Task = tuple[Any, ...] | None  # a reader's method and its arguments; None passes the turn


class Note:
    """What a worker reports beside a batch. Being no container keeps it away from the pinning thread."""

    def __init__(self, *values: Any) -> None:
        self.values = values


class _Host(Dataset[Any]):
    def __init__(self, reader: Any) -> None:
        self.reader = reader

    def __getitem__(self, task: Task) -> Any:
        return task and getattr(self.reader, task[0])(*task[1:])


def _start_worker(init: Callable[[int], None] | None, worker_id: int) -> None:
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.reader.dataset)  # what users' code expects to find there
    if init is not None:
        init(worker_id)


def _unchanged(reply: Any) -> Any:
    return reply


@contextmanager
def _raising_deaths(replies: Any) -> Iterator[None]:
    """While we wait for workers. One that dies as it sends leaves half a reply, and only a signal ends that wait."""
    signal_handling._set_worker_pids(id(replies), tuple(worker.pid for worker in replies._workers))
    try:
        for worker in replies._workers:
            if worker.exitcode:
                raise RuntimeError(f"DataLoader worker (pid {worker.pid}) exited unexpectedly, with {worker.exitcode}.")
        yield
    finally:
        signal_handling._remove_worker_pids(id(replies))


class _Tasks:
    current: Iterator[Task] = iter(())

    def __iter__(self) -> Iterator[Task]:
        return self.current


def pinner(loader: DataLoader) -> Callable[[Any], Any] | None:
    """What pins a batch that was read without workers, if the loader asks for it."""
    if not (getattr(loader, "pin_memory", False) and torch.accelerator.is_available()):
        return None
    return None if str(torch.accelerator.current_accelerator()) == "mps" else pin_memory.pin_memory


class Workers:
    """A loader's worker processes, and the random state that seeded them."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader
        self._pool: DataLoader | None = None
        self._tasks = _Tasks()
        self.seeding: bytes | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None, "_tasks": _Tasks()}

    @property
    def carry_on(self) -> bool:
        """Whether the next pass goes on with workers that are, or in an earlier run were, alive."""
        return self.seeding is not None and self._loader.persistent_workers

    def draw_seed(self) -> None:
        generator = self._loader.generator
        self.seeding = rng.generator_bytes(generator or torch.default_generator)
        rng.draw_seed(generator)

    def reset(self, seeding: bytes | None) -> None:
        self._pool, self._tasks, self.seeding = None, _Tasks(), seeding

    def run(self, reader: Any, tasks: Generator[Task, None, None]) -> Generator[Any, None, None]:
        """The replies to `tasks`, in order. Task `i` goes to worker `i % num_workers`."""
        if self._pool is None:
            self._tasks = _Tasks()
        pool, feed = self._build(reader) if self._pool is None else self._pool, self._tasks
        self._pool = pool if pool.persistent_workers else None
        feed.current = tasks
        with _raising_deaths(pool._iterator) if pool._iterator is not None else nullcontext():
            replies: Any = iter(pool)
        if getattr(replies, "_worker_pids_set", False):
            # torch's signal handler would raise a worker's death anywhere, also where no other rank hears of it.
            signal_handling._remove_worker_pids(id(replies))
            replies._worker_pids_set = False
        try:
            while feed.current is tasks:
                try:
                    with _raising_deaths(replies):
                        reply = next(replies)
                except StopIteration:
                    return
                except Exception:
                    self._pool = None
                    raise
                yield reply
            raise RuntimeError("A loader with persistent_workers=True cannot be iterated twice at the same time.")
        finally:
            tasks.close()
            if self._pool is not pool:
                replies._shutdown_workers()

    def _build(self, reader: Any) -> DataLoader:
        loader = self._loader
        assert self.seeding is not None
        if not getattr(loader, "in_order", True):
            warn_once("in_order=False is ignored: batches that arrive in any order cannot be resumed exactly.")
        return DataLoader(
            _Host(reader),
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_unchanged,
            worker_init_fn=partial(_start_worker, loader.worker_init_fn),
            generator=rng.set_generator(torch.Generator(), self.seeding),
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )
