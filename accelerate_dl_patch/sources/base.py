"""The contract between a loader and whatever it reads."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any

from . import epochs

State = dict[str, Any]

# How many reads before the position keep their random state, for sources that can only start over.
TAPE_MEMORY = 64

REPLAY_ADVICE = (
    "This stream has no state to seek by, so it is read again from the top of the epoch. To resume at once, give "
    "the dataset or its iterator state_dict() and load_state_dict()."
)


def only_next(iterator: Any) -> Iterator[Any]:
    """`islice` and `for` call `iter` again, which restarts an object that resets itself there and returns `self`."""
    return chain(map(next, repeat(iterator)))  # `chain` stays at its end, where `map` would ask again.


def started(batches: Iterator[Any]) -> Iterator[Any]:
    """The same batches, with the first one read now. That is when a lazy loader seeds and starts its workers."""
    return chain(list(islice(batches, 1)), batches)


@dataclass(slots=True)
class Item:
    batch: Any
    rows: int | None  # samples in the batch, where the source knows
    keep: float | None  # the leading fraction of them that is real; None if none is padding
    mark: Any  # the place just after this batch: cheap, and never changed


class Cursor(ABC):
    """One pass over a source."""

    start: State  # all that decides this pass's order
    mark: Any  # the place before the first item
    items: Generator[Item, None, None]  # Closing it lets go of workers. `place` goes on working.
    replays = False  # whether reaching that place read the data from the top

    @abstractmethod
    def place(self, mark: Any) -> State:
        """What `Source.open` needs to continue at a recent `mark`. Its key "samples" counts those before it."""

    def jump(self, batches: int) -> bool:
        """Before the first item: pass over batches without reading them, if that is possible."""
        return False

    def begin_pass(self, mark: Any) -> None:  # noqa: B027
        """A pass starts at `mark`, which is the top unless the source `continues`."""

    def caught_up(self) -> None:  # noqa: B027
        """After a seek: the pass has read as far as the saved one had."""


class Source(ABC):
    """A loader's data, from one pass to the next."""

    loader: Any
    continues = False  # whether a new pass picks up where a broken-off one stopped
    knows_padding = True  # whether `Item.keep` can be trusted

    @property
    def seekable(self) -> bool:
        return True

    def set_epoch(self, epoch: int, asked: bool = True) -> None:
        """`asked` is false if a pass is beginning, and true if the script has called."""
        epochs.set_epoch(self.loader, epoch, asked)

    @abstractmethod
    def layout(self) -> State:
        """What a position depends on: "kind", "batch_size", "workers", "length", "shares" and "elastic"."""

    @abstractmethod
    def open(self, epoch: int, read_ahead: int, start: State | None, place: State | None, seek: bool) -> Cursor:
        """Begin a new pass, or again the one that began with `start` and got to `place`, and `seek` there.

        `read_ahead` bounds how far `Cursor.place` may lag. `place["exact"]` is false if another rank or another
        layout wrote it; then only the samples can be kept, not the random draws.
        """

    def idle(self, epoch: int) -> None:  # noqa: B027
        """On a rank that does not read: do what opening a pass does to the rest of the process."""

    @abstractmethod
    def carry(self) -> State:
        """What the next pass inherits from the earlier ones."""

    @abstractmethod
    def inherit(self, carry: State, exact: bool) -> None:
        """Take over what `carry` returned in an earlier run."""
