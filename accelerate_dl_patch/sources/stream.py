"""Iterable datasets: each reader's state is kept every few batches, and a resume reads on from there."""

from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, repeat
from types import SimpleNamespace
from typing import Any

from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import DataLoader

from ..checkpoint.encoding import is_loadable
from ..messages import replaying, warn_once
from ..state import rng
from ..state.declared import declares_state
from ..state.drift import Drift, Values
from ..state.effects import counters_of
from ..state.frozen import Frozen
from ..state.generators import Generators, restore_generators
from ..state.nearby import nearby
from . import datapipes, hf_streams
from .base import REPLAY_ADVICE, TAPE_MEMORY, Cursor, Item, Source, State
from .share import Share
from .stream_reader import Spot, StreamReader, updated
from .workers import Task, Workers, pinner

SNAPSHOT_EVERY = 16  # batches of all readers together, and so the most that a resume reads again
_CATCH_UP_BATCHES = 8  # per task, so that the progress bar moves and the loader's timeout holds
_DRIFT_LIMIT = 100_000  # A longer list in a dataset is its data, not its state.


class StreamSource(Source):
    def __init__(self, loader: DataLoader, measures: bool) -> None:
        self.loader, self._measures = loader, measures
        self.common_seed: Callable[[int], int] | None = None  # gives all ranks the same seed for a DataPipe
        self.workers = Workers(loader)
        self.dataset: Any = loader.dataset
        self.stride: Any = None
        if type(self.dataset) is IterableDatasetShard:  # The readers stride, so that they can also seek.
            self.stride, self.dataset = self.dataset, vars(self.dataset)["dataset"]
        keeps_own = declares_state(self.dataset) or datapipes.is_datapipe(self.dataset)
        self.drift = None if keeps_own else Drift(self.dataset, limit=_DRIFT_LIMIT)
        self._seeder = nearby(SimpleNamespace(generator=loader.generator))
        self._counters = counters_of(loader.collate_fn)
        self.saved_values: Values = {}  # of the dataset, just before it was wound back to the start of the epoch
        self.legacies: tuple[Frozen | None, ...] = ()
        self._inherited = False
        self._local: StreamReader | None = None

    def __getstate__(self) -> State:
        return {**vars(self), "_local": None, "legacies": self._legacies(), "_inherited": True}

    @property
    def seekable(self) -> bool:
        return self.drift is None and not datapipes.is_datapipe(self.dataset)

    def _share(self) -> Share:
        share = Share(self.loader.batch_size or 1, drop_last=self.loader.drop_last)
        if self.stride is None:
            return share
        return replace(share, index=self.stride.process_index, count=self.stride.num_processes, pad=True)

    def layout(self) -> State:
        length = f"{self.dataset.n_shards} shards" if hf_streams.is_hf_stream(self.dataset) else None
        with suppress(TypeError, NotImplementedError):
            if self._measures and length is None:
                length = len(self.dataset)  # type: ignore[assignment]
        return {
            "kind": "stream",
            "batch_size": self.loader.batch_size,
            "workers": self.loader.num_workers,
            "length": length,
            "elastic": self.stride is None,
            "shares": self._share().count,
        }

    def _draw(self) -> int | None:
        """The draws of torch's `iter(loader)`, in its order. Returns a DataPipe's seed."""
        loader, launches = self.loader, not self.workers.carry_on
        piped = datapipes.is_datapipe(self.dataset)
        seed = rng.draw_seed(loader.generator) if piped else None
        if launches:
            self.workers.draw_seed()
        if piped and launches and loader.num_workers:
            rng.draw_seed(loader.generator)  # drawn after the workers have got theirs
        return seed

    def idle(self, epoch: int) -> None:
        self._draw()
        if not self.loader.num_workers:
            iter(self.dataset)  # It may hold a collective.

    def open(self, epoch: int, read_ahead: int, start: State | None, place: State | None, seek: bool) -> Cursor:
        loader, readers = self.loader, max(self.loader.num_workers, 1)
        restore, self._inherited = start is not None or self._inherited, False
        if start is None:
            seed = self._draw()
            if seed is not None and self.common_seed is not None:
                seed = self.common_seed(seed)
            generator = Generators(self._seeder).capture()
            start = {"pipe_seed": seed, "seeding": self.workers.seeding, "generator": generator}
            legacies = self.legacies if restore else self._legacies() if self._local else ()
            goals = [Spot(start=legacy) for legacy in legacies or [None] * readers]
        else:
            assert place is not None
            self.saved_values = self.drift.values() if self.drift and not loader.num_workers else {}
            self.workers.reset(start["seeding"])
            restore_generators(self._seeder, start["generator"])
            goals = [Spot(*spot) if seek else Spot(start=Spot(*spot).start) for spot in place["readers"]]
        if self.stride is not None and not hasattr(self.dataset, "set_epoch"):
            with suppress(AttributeError):  # as IterableDatasetShard does, to give all ranks one order
                self.dataset.generator.manual_seed(epoch)

        share = self._share()
        every = max(1, _snapshot_interval(loader) // (readers * share.count))
        reader = StreamReader(loader, self.dataset, share, every, self.drift, self._counters)
        self._local = None if loader.num_workers else reader
        pipe_setup = None if start["pipe_seed"] is None else (start["pipe_seed"], *datapipes.rank_and_world())
        openings = [(epoch, pipe_setup, goal, restore) for goal in goals]
        tape = rng.Tape(TAPE_MEMORY + every + read_ahead, place["tape"] if place else ())
        turn = place["turn"] if place and seek else 0
        return _StreamCursor(self, start, reader, share.total, openings, tape, turn)

    def _legacies(self) -> tuple[Frozen | None, ...]:
        if self._local is not None:
            return (self._local.legacy(),)
        return self.legacies if self.workers.carry_on or not self.loader.num_workers else ()

    def carry(self) -> State:
        seeding = self.workers.seeding if self.workers.carry_on else None
        return {"seeding": seeding, "readers": self._legacies(), "generator": Generators(self._seeder).capture()}

    def inherit(self, carry: State, exact: bool) -> None:
        fits = len(carry["readers"]) == max(self.loader.num_workers, 1)
        restore_generators(self._seeder, carry["generator"])
        self.workers.reset(carry["seeding"] if fits or exact else None)
        self.legacies, self._inherited, self._local = carry["readers"] if fits else (), True, None
        if fits and not self.loader.num_workers and (legacy := carry["readers"][0]):
            reader = StreamReader(self.loader, self.dataset, self._share(), 1, self.drift, self._counters)
            self.legacies = (reader.take_over(legacy),)


class _StreamCursor(Cursor):
    """Its marks are (each reader's spot, whose turn it is)."""

    def __init__(
        self,
        source: StreamSource,
        start: State,
        reader: StreamReader,
        per_batch: int,
        openings: list[tuple[Any, ...]],
        tape: rng.Tape,
        turn: int,
    ) -> None:
        self.start, self._source, self._reader, self._tape = start, source, reader, tape
        goals = tuple(opening[2] for opening in openings)
        self.mark, self._per_batch = (goals, turn), per_batch
        self._behind = max(-((goal.anchored - goal.samples) // per_batch) for goal in goals)
        self.replays = any(goal.samples >= per_batch and goal.anchor is None for goal in goals)
        if self.replays:
            warn_once(REPLAY_ADVICE)
        self.items = (self._from_workers if source.loader.num_workers else self._from_here)(openings, turn)

    def _rounds(self, count: int, unit: str) -> Any:
        return replaying(count, unit) if self.replays else range(count)

    def _from_here(self, openings: list[tuple[Any, ...]], turn: int) -> Generator[Item, None, None]:
        reader, run, pin = self._reader, self._tape.run, pinner(self._source.loader)
        reader.open(*openings[0])
        for _ in self._rounds(self._behind, "batch"):
            run(reader.spot.samples, reader.catch_up)
        self.mark = ((reader.spot,), 0)
        while (read := run(reader.spot.samples, reader.read, self._per_batch)) is not None:
            yield Item(pin(read.batch) if pin else read.batch, read.rows, read.keep, ((reader.spot,), 0))

    def _from_workers(self, openings: list[tuple[Any, ...]], turn: int) -> Generator[Item, None, None]:
        source, count = self._source, len(openings)
        rounds = -(-self._behind // _CATCH_UP_BATCHES)

        def tasks() -> Generator[Task, None, None]:
            yield from (("open_task", *opening) for opening in openings)
            yield from repeat(("catch_up_task", _CATCH_UP_BATCHES), rounds * count)
            yield from repeat(None, turn)
            yield from repeat(("read_task", source.loader.persistent_workers))

        replies = source.workers.run(self._reader, tasks())
        spots, legacies = [Spot()] * count, list[Frozen | None]([None] * count)
        try:
            for _ in chain([0], self._rounds(rounds, f"{_CATCH_UP_BATCHES * count} batches")):
                spots = [updated(spot, next(replies)[1].values[1]) for spot in spots]
            self.mark = (tuple(spots), turn)
            handed, running, worker = self.mark[0], set(range(count)), turn
            for batch, note in filter(None, replies):
                sizes, news, legacy = note.values
                spots[worker], legacies[worker] = updated(spots[worker], news), legacy or legacies[worker]
                following = (worker + 1) % count
                if sizes is not None:
                    handed = (*handed[:worker], spots[worker], *handed[worker + 1 :])
                    yield Item(batch, sizes[0], sizes[1], (handed, following))
                elif not (running := running - {worker}):
                    source.legacies = tuple(legacies)
                    return
                worker = following
        finally:
            replies.close()

    def place(self, mark: Any) -> State:
        spots, turn = mark
        return {
            "samples": sum(spot.samples for spot in spots),
            "readers": [tuple(spot._replace(head=_storable(spot.head))) for spot in spots],
            "turn": turn,
            "tape": self._tape.since(spots[0].anchored),
        }

    def caught_up(self) -> None:
        source, start = self._source, self._reader.spot.start
        if source.drift and source.saved_values and start:
            source.drift.redo_outside_changes(start.thaw()["drift"]["values"], source.saved_values)


def _snapshot_interval(loader: DataLoader) -> int:
    chosen = getattr(loader, "snapshot_every_n_steps", None)  # by a user of torchdata, whose default is 1
    return chosen if chosen and chosen > 1 else SNAPSHOT_EVERY


def _storable(head: Frozen | None) -> Frozen | None:
    if head is None or is_loadable(head):
        return head
    warn_once(
        "The samples that pad this stream's last batch cannot be stored, so a resumed epoch is padded with others. "
        "No real sample is affected. Pass their classes to torch.serialization.add_safe_globals to store them."
    )
    return None
