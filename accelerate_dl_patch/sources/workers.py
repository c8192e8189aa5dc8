"""torch's worker pool, driven task by task.

Tasks travel as the indices of a map-style dataset, which torch hands to its workers strictly in turn. That gives
each worker a command channel, and lets its state ride back with its batches. A pipeline that needs no commands can
also be iterated in the pool, as torch would iterate it.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, Protocol

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from torch.utils.data._utils import pin_memory, worker
from torch.utils.data._utils.worker import WorkerInfo

from ..messages import warn_once
from ..settings import settings
from ..state import rng
from .bad_samples import tally
from .faults import mark_as_passing, may_pass
from .replies import awaited, launch, shut_down

Task = tuple[Any, ...] | None  # a reader's method and its arguments; None passes the turn


class Fetcher(Protocol):
    """What takes the replies out of torch's iterator, in place of the script's thread."""

    def replies(self, replies: Any) -> Generator[Any, None, None]: ...

    def settle(self, replies: Any) -> None:
        """Called before the same workers begin another pass."""


class Note:
    """What a worker reports beside a batch. Being no container keeps it away from the pinning thread."""

    def __init__(self, content: Any, fault: ExceptionWrapper | None = None) -> None:
        self.content = content
        self._fault = fault
        self._bad_samples = tally.take_report()

    @property
    def may_raise(self) -> bool:
        return self._fault is not None or bool(self._bad_samples)

    def receive(self) -> None:
        """In the training process."""
        tally.receive(self._bad_samples)
        if self._fault is not None:
            try:
                self._fault.reraise()
            except Exception as error:
                mark_as_passing(error)
                raise


class _TaskDataset(Dataset[Any]):
    def __init__(self, reader: Any) -> None:
        self.reader = reader

    @property
    def dataset(self) -> Any:
        return self.reader.dataset

    def __getitem__(self, task: Task) -> Any:
        try:
            return task and getattr(self.reader, task[0])(*task[1:])
        except Exception as error:
            if not may_pass(error):
                raise
            # torch makes a `RuntimeError` of an error that it cannot build from a string, as many network errors are.
            info: Any = get_worker_info()
            return None, Note(None, fault=ExceptionWrapper(where=f"in DataLoader worker process {info.id}"))


@contextmanager
def as_worker(info: WorkerInfo | None) -> Iterator[None]:
    """Make `get_worker_info` return `info`, for a stream that was begun by a worker which no longer exists."""
    real = get_worker_info()
    worker._worker_info = info
    try:
        yield
    finally:
        worker._worker_info = real


def worker_info(index: int, count: int, seed: int, dataset: Any) -> WorkerInfo | None:
    """What torch gives worker `index` of `count`. The training process, for which `count` is 0, gets None."""
    return WorkerInfo(id=index, num_workers=count, seed=seed + index, dataset=dataset) if count else None


def start_worker(init: Callable[[int], None] | None, worker_id: int) -> None:
    """The `worker_init_fn` for a dataset of the patch's own, which has the script's as its `dataset`."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # what users' code expects to find there
    if init is not None:
        init(worker_id)


# The modules that fill the core's tables. A spawned worker would otherwise walk the script's objects in another way.
WORKER_IMPORTS: list[str] = []


def _set_up_worker(modules: list[str], skip_errors: int, init: Callable[[int], None] | None, worker_id: int) -> None:
    for module in modules:
        import_module(module)
    settings.skip_errors = skip_errors
    tally.is_in_worker = True
    if init is not None:
        init(worker_id)


def _unchanged(reply: Any) -> Any:
    return reply


class _Tasks:
    current: Iterator[Task] = iter(())
    fetcher: Fetcher | None = None  # of their replies
    is_running = False

    def __iter__(self) -> Iterator[Task]:
        return self.current


def drop_persistent_workers(loader: DataLoader) -> None:
    """Make a torch loader's next pass start new ones."""
    loader._iterator = None


def pinner(loader: DataLoader) -> Callable[[Any], Any] | None:
    """What pins a batch that was read without workers, if the loader asks for it."""
    if not (getattr(loader, "pin_memory", False) and torch.accelerator.is_available()):
        return None
    return None if str(torch.accelerator.current_accelerator()) == "mps" else pin_memory.pin_memory


def pinner_for_thread(loader: DataLoader) -> Callable[[Any], Any] | None:
    """The same for a new thread, which would otherwise open the first GPU on every rank."""
    pin = pinner(loader)
    if pin is None:
        return None
    device = torch.accelerator.current_device_index()

    def pin_on_device(batch: Any) -> Any:
        torch.accelerator.set_device_index(device)
        return pin(batch)

    return pin_on_device


class Workers:
    """A loader's worker processes, and the random state that seeded them."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader
        self._pool: DataLoader | None = None
        self._tasks = _Tasks()
        self.seeding: bytes | None = None
        self._serve_one_pass = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None, "_tasks": _Tasks()}

    @property
    def are_persistent(self) -> bool:
        return self._loader.persistent_workers and not self._serve_one_pass

    @property
    def are_busy(self) -> bool:
        """Whether persistent workers are inside a pass, so that another pass needs new ones."""
        return self._pool is not None and self._tasks.is_running

    @property
    def carry_on(self) -> bool:
        """Whether the next pass goes on with workers that are, or in an earlier run were, alive."""
        return self.seeding is not None and self.are_persistent

    def begin_pass(self, has_own: bool) -> None:
        """`has_own` is `OpenRequest.has_own_workers`."""
        if has_own or self._serve_one_pass:
            self.reset(None)
        self._serve_one_pass = has_own

    def inherit(self, seeding: bytes | None) -> None:
        self._serve_one_pass = False
        self.reset(seeding)

    def draw_seed(self) -> None:
        generator = self._loader.generator
        self.seeding = rng.next_seed_source(generator)
        rng.draw_seed(generator)

    def reset(self, seeding: bytes | None) -> None:
        self._pool = None
        self._tasks = _Tasks()
        self.seeding = seeding

    @property
    def base_seed(self) -> int:
        """What torch adds each worker's number to."""
        assert self.seeding is not None
        return rng.draw_seed(rng.worker_seeder(self.seeding))

    def run(
        self, reader: Any, tasks: Generator[Task, None, None], bare: bool = False, fetcher: Fetcher | None = None
    ) -> Generator[Any, None, None]:
        """The replies to `tasks`, in order. Task `i` goes to worker `i % num_workers`, and to its copy of `reader`.

        `bare` workers serve one pass, and are not given to the user's `worker_init_fn`.
        """
        pool = self._pool
        seeding = self.seeding
        if pool is None or self.are_busy:
            self._tasks = _Tasks()
            pool = self._build(_TaskDataset(reader), self._tasks, bare)
        feed = self._tasks
        self._pool = None  # until they have answered, in case one has died since the pass before
        if feed.fetcher is not None:
            feed.fetcher.settle(pool._iterator)
        feed.current = tasks
        feed.fetcher = fetcher
        replies = launch(pool)
        fetched = awaited(replies) if fetcher is None else fetcher.replies(replies)
        self._pool = pool if pool.persistent_workers else None
        feed.is_running = True
        try:
            for reply in fetched:
                if reply is not None:
                    reply[1].receive()
                yield reply
                if pool.persistent_workers and self.seeding is seeding:  # A nested pass may have put others in place.
                    self._pool, self._tasks = pool, feed
        except Exception:
            self._pool = None
            self.seeding = seeding  # New workers may take over, and a nested pass may have drawn another.
            raise
        finally:
            fetched.close()
            feed.is_running = False
            if fetcher is None:  # A fetcher may need more of them to settle.
                tasks.close()
            if self._pool is not pool:
                shut_down(replies)

    def iterate(self, dataset: IterableDataset[Any]) -> Iterator[Any]:
        """The items of each worker's copy of `dataset`, in turn. Persistent workers keep the copies that they have.

        Unlike in `run`, a worker that has come to its end gets no more turns. Without workers, this process reads.
        """
        pool = self._build(dataset) if self._pool is None else self._pool
        self._pool = pool if pool.persistent_workers else None
        return awaited(launch(pool)) if pool.num_workers else iter(pool)

    def _build(self, dataset: Dataset[Any], tasks: _Tasks | None = None, bare: bool = False) -> DataLoader:
        """A loader that yields the items of `dataset` as they are, from workers that are set up as the script's."""
        loader = self._loader
        assert self.seeding is not None
        if not getattr(loader, "in_order", True):
            warn_once("in_order=False is ignored: batches that arrive in any order cannot be resumed exactly.")
        init = None if bare else partial(start_worker, loader.worker_init_fn)
        return DataLoader(
            dataset,
            batch_size=None,
            sampler=tasks,
            collate_fn=_unchanged,
            generator=rng.worker_seeder(self.seeding),
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            worker_init_fn=partial(_set_up_worker, WORKER_IMPORTS, settings.skip_errors, init),
            persistent_workers=self.are_persistent and not bare,
        )
