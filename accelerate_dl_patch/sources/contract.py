"""The contract between a loader and whatever it reads.

A `Source` lives as long as its loader. It describes the data, and opens a `Reader` for each pass. A reader yields
batches, each with a *cursor* that names the place just after it. Cursors are made for every batch, so they are cheap;
only the one that a checkpoint asks for is completed, with the state that it takes to go on from there.

Callers use nothing but these two protocols. Where the kind of data matters to them, they find it in the `Layout`.
"""

from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ..checkpoint.layout import Layout
from ..checkpoint.position import InEpoch
from ..checkpoint.resume import Resume
from ..checkpoint.states import CarryOver, Cursor, Start
from .epochs import Reach

T = TypeVar("T")

# How many reads before the position keep their random state, for sources that can only start over.
LOGGED_READS = 64

REPLAY_ADVICE = (
    "This stream has no state to seek by, so it is read again from the top of the epoch. To resume at once, give "
    "the dataset or its iterator state_dict() and load_state_dict(), and copy checkpoints with their .cache folder."
)


class Relay(Protocol):
    """Carries values from rank 0, which never waits, to the other ranks."""

    is_sender: bool

    def share(self, number: int, own: T) -> T:
        """Rank 0's value with that number. It is this rank's own if rank 0 turns out to be elsewhere."""

    def moment(self) -> int:
        """Changes with every collective."""


@dataclass(frozen=True)
class Sharding:
    """What `prepare` knows of how the data was split, and a source could not find out."""

    own_part: tuple[int, int] | None = None  # (index, count), if each rank reads a part of its own
    whole: Any = None  # the stream from which that part was cut by file
    is_declared: bool = False  # whether it is split in a way that only the script knows
    may_dispatch: bool = True  # False with `dispatch_batches=False`
    measures: bool = True  # whether a stream may be asked for its length
    relays: Callable[[], Relay | None] | None = None  # if each pass has to have the order of rank 0

    def relay_for_pass(self) -> Relay | None:
        return None if self.relays is None else self.relays()


@dataclass(frozen=True)
class Opening:
    """A pass that is about to begin."""

    epoch: int
    read_ahead: int  # the most batches by which a cursor that is completed may lag
    resume: Resume | None = None  # if the pass began in an earlier run; its position has a start and a cursor
    seek: bool = False  # whether to go to that cursor; if not, the same order begins from its top
    common_seed: Callable[[int], int] | None = None  # gives every rank the seed of rank 0
    reach: Reach = Reach.AS_STOCK  # of `epoch`, in the workers' copies of the dataset
    has_own_workers: bool = False  # that end with it, even if the loader's are persistent

    @property
    def start(self) -> Any:
        return None if self._saved is None else self._saved.start

    @property
    def cursor(self) -> Any:
        return None if self._saved is None else self._saved.cursor

    @property
    def _saved(self) -> InEpoch | None:
        return None if self.resume is None else self.resume.position.in_epoch


@dataclass(slots=True)
class Item:
    batch: Any
    rows: int | None  # samples in the batch, where the source knows
    keep: float | None  # the leading fraction of them that is real; None if none is padding
    cursor: Any


class Reader(Protocol):
    """One pass over a source."""

    cursor: Any  # the place before the first item
    items: Generator[Item, None, None]  # Closing it lets go of the workers. `complete` goes on working.
    replays: bool = False  # whether reaching that place reads the data from the top
    shared_order: Any = None  # something that is equal on all ranks, unless they lose samples between them
    has_lost_the_order: bool = False  # whether this is the top of an epoch that began with other ranks or workers

    @property
    def start(self) -> Start:
        """All that decides this pass's order."""

    def complete(self, cursor: Any) -> Cursor:
        """What it takes to open the source again at a recent item's cursor."""

    def jump(self, batches: int) -> bool:
        """Before the first item: pass over batches without reading them. False if that is not possible."""
        return False

    def begin_pass(self, cursor: Any) -> None:
        """A pass starts at `cursor`, which is the top unless the source `continues_after_break`."""
        return

    def caught_up(self, precisely: bool) -> None:
        """A resumed pass has read as far as the saved one had; if `precisely`, no further and in the same layout."""


class Source(Protocol):
    """A loader's data, from one pass to the next."""

    loader: Any
    seeks: bool = True  # whether it is known to reach a cursor without reading the data before it
    jumps: bool = False  # whether it can do that for any step
    continues_after_break: bool = False  # whether a new pass picks up where a broken-off one stopped
    knows_padding: bool = True  # whether `Item.keep` can be trusted
    state_methods: Collection[str] = ()  # of the loader inside, which know nothing of the batches read ahead

    def layout(self) -> Layout: ...

    def set_epoch(self, epoch: int, reach: Reach) -> None:
        """When the script calls, and again as each pass begins."""

    def open(self, opening: Opening) -> Reader: ...

    def carry_over(self) -> CarryOver:
        """What the next pass inherits from the earlier ones."""

    def forget_the_script(self) -> None:
        """At a load: what the script had set in its objects during earlier passes no longer wins over a checkpoint."""
        return

    def inherit(self, resume: Resume, registered: Collection[Any]) -> None:
        """Take over an earlier run's carry-over. The script has `registered` some objects to restore themselves."""

    def idle(self, opening: Opening) -> None:
        """On a rank that does not read: do what opening a pass does to the rest of the process."""
        return

    def obstacle_to(self, resume: Resume) -> str | None:
        """Why `resume` cannot be carried out, although the layouts allow it."""
        return None

    def epoch_samples(self) -> int | None:
        """How many samples all ranks get in an epoch, if that is known beforehand."""
        return None

    def own_draws(self) -> Any:
        """The state of the generators that the dataset and the collator keep."""
        return None

    def is_steered_by_script(self, saved: InEpoch | None) -> bool:
        """Whether the script has told the sampler or the stream something new, such as where to start."""
        return False

    def load_own_state(self, state: Any) -> bool:
        """Take a state that the loader inside has made. False if it makes none."""
        return False

    def seeking_note(self) -> str | None:
        """For the log line of a resume: what a seek still has to read."""
        return None
