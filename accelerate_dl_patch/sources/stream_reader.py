"""Reading one copy of an iterable dataset, in a worker or in the training process."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from ..errors import CheckpointError
from ..state import rng
from ..state.declared import declares_state
from ..state.drift import Drift
from ..state.effects import SideEffects
from ..state.frozen import Frozen
from . import datapipes, epochs, hf_streams
from .base import only_next
from .share import Share
from .workers import Note


class Spot(NamedTuple):
    """Where one reader is: `samples` into the pass, of which those after `anchored` have to be read again."""

    samples: int = 0
    anchored: int = 0
    anchor: Frozen | None = None  # the dataset's own state
    head: Frozen | None = None  # the first global batch, which pads the last one
    start: Frozen | None = None  # what this copy inherited from earlier passes


class Read(NamedTuple):
    batch: Any
    rows: int | None
    keep: float | None


class StreamReader:
    def __init__(
        self, loader: Any, dataset: Any, share: Share, every: int, drift: Drift | None, counters: Drift
    ) -> None:
        self.dataset, self._collate, self._batched = dataset, loader.collate_fn, loader.batch_size is not None
        self._share, self._every, self._counters = share, every, counters
        self._drift = drift  # None for a dataset that declares its state
        self._samples: Iterator[Any] | None = None
        self._epoch = 0
        self.spot, self.ended = Spot(), False

    def open(self, epoch: int, pipe_setup: tuple[int, int, int] | None, goal: Spot, restore: bool) -> None:
        """Begin a pass at the anchor before `goal`; `catch_up` reads the rest of the way."""
        self._effects = SideEffects(self._collate, self._counters)
        start = goal.start or self.legacy()
        if restore and goal.start is not None:
            legacy = goal.start.thaw()
            self._inherit(legacy, reposition=goal.anchor is None)
            if "generators" not in legacy:  # `take_over` has seen to the rest.
                start = Frozen(self.legacy().thaw() | legacy)
        if pipe_setup is not None:
            datapipes.configure(self.dataset, *pipe_setup)
        self._begin(epoch, goal._replace(start=start))
        self._reported = Spot()

    def _begin(self, epoch: int, goal: Spot) -> None:
        epochs.set_dataset_epoch(self.dataset, epoch, asked=False)
        self._trusted = hf_streams.make_resumable(self.dataset)
        anchor = goal.anchor.thaw() if goal.anchor else {}
        if "dataset" in anchor:
            hf_streams.load_state_once(self.dataset, anchor["dataset"])
        iterator = iter(self.dataset)
        self._samples = only_next(iterator)
        if "iterator" in anchor:
            iterator.load_state_dict(anchor["iterator"])
        if anchor:
            self._effects.restore(anchor)
        self._stateful = {"dataset": self.dataset} if declares_state(self.dataset) else {}
        if iterator is not self.dataset and declares_state(iterator):
            self._stateful["iterator"] = iterator
        self._epoch, self._goal, self.ended = epoch, goal.samples, False
        self._until_anchor = self._every if anchor else 1
        self.spot = goal._replace(samples=goal.anchored)

    def legacy(self) -> Frozen:
        """What this copy of the dataset passes on to its next pass."""
        # A declared state from after the end may mean "finished" or "start over". Walking up to the end is safe.
        walk = self._drift is None and self.spot.anchor is not None and not hf_streams.is_hf_stream(self.dataset)
        ending = (self._epoch, tuple(self.spot._replace(head=None, start=None)), self.ended) if walk else None
        return Frozen({"drift": self._drift and self._drift.capture(), "ending": ending, **self._effects.capture()})

    def _inherit(self, legacy: dict[str, Any], reposition: bool) -> None:
        if self._drift and legacy.get("drift"):
            self._drift.restore(legacy["drift"])
        if legacy["ending"] and reposition:
            epoch, spot, ended = legacy["ending"]
            with rng.Rerun(rng.capture()).active():
                self._begin(epoch, Spot(*spot))
                assert self._samples is not None
                for _ in islice(self._samples, self._goal - self.spot.samples + ended):
                    pass
        if "generators" in legacy:
            self._effects.restore(legacy)

    def take_over(self, legacy: Frozen) -> Frozen:
        """Restore now what needs no reading, so that what the script sets next is kept. Returns the rest."""
        self._effects, state = SideEffects(self._collate, self._counters), legacy.thaw()
        self._inherit(state, reposition=False)
        return Frozen({"ending": state["ending"]})

    @property
    def behind(self) -> bool:
        return self.spot.samples < self._goal and not self.ended

    def catch_up(self) -> None:
        """Read one batch again. It is collated too, because collators draw random numbers."""
        missing = self._goal - self.spot.samples
        # Less than a batch is missing after a short one, which met the end, or under another batch size.
        self.read(min(missing, self._share.total))
        if self.ended and self.spot.samples < self._goal:
            raise CheckpointError(
                f"The stream ended after {self.spot.samples} samples, but the checkpoint was taken after {self._goal}. "
                "Resume with the dataset that it was taken on, or start the epoch anew."
            )

    def read(self, count: int) -> Read | None:
        if self.ended:
            return None
        assert self._samples is not None
        samples = list(islice(self._samples, count))
        spot, share = self.spot, self._share
        self.ended = len(samples) < count
        head = spot.head or (Frozen(samples) if share.pad and not share.drop_last else None)
        dealt = share.of(samples, _thawed(head, samples) if len(samples) < share.total else ())
        result = None
        if dealt is not None and self._batched:
            result = Read(self._collate(dealt[0]), len(dealt[0]), dealt[1])
        elif dealt is not None:
            result = Read(self._collate(dealt[0][0]), None, dealt[1])
        position = spot.samples + len(samples)
        self._until_anchor -= 1
        if self._until_anchor <= 0 and self._stateful and self._trusted and len(samples) == share.total:
            states = {name: owner.state_dict() for name, owner in self._stateful.items()}
            self.spot = Spot(position, position, Frozen(states | self._effects.capture()), head, spot.start)
            self._until_anchor = self._every
        else:
            self.spot = Spot(position, spot.anchored, spot.anchor, head, spot.start)
        return result

    # The tasks of a worker. Each answers with a batch or None, and with what has changed about its spot.

    def open_task(self, *args: Any) -> tuple[None, Note]:
        self.open(*args)
        return None, self._report(None)

    def catch_up_task(self, batches: int) -> tuple[None, Note]:
        for _ in range(batches):
            if self.behind:
                self.catch_up()
        return None, self._report(None)

    def read_task(self, lasting: bool) -> tuple[Any, Note]:
        was_over = self.ended
        read = self.read(self._share.total)
        legacy = self.legacy() if lasting and self.ended and not was_over else None
        return read and read.batch, self._report(read, legacy)

    def _report(self, read: Read | None, legacy: Frozen | None = None) -> Note:
        old, new = self._reported, self.spot
        self._reported = new
        anchor = new.anchor.without(old.anchor) if new.anchor and new.anchor is not old.anchor else None
        head, start = (None if now is before else now for now, before in zip(new[3:], old[3:], strict=True))
        return Note(read and read[1:], Spot(new.samples, new.anchored, anchor, head, start), legacy)


def updated(spot: Spot, news: Spot) -> Spot:
    """A worker's spot after a report from it."""
    anchor = news.anchor.rejoin(spot.anchor) if news.anchor else spot.anchor
    return Spot(news.samples, news.anchored, anchor, news.head or spot.head, news.start or spot.start)


def _thawed(head: Frozen | None, instead: list[Any]) -> list[Any]:
    return head.thaw() if head is not None and head.is_whole else instead
