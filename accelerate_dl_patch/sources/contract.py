"""The contract between a loader and whatever it reads.

A `Source` lives as long as its loader. It describes the data, and opens a `Reader` for each pass. A reader yields
batches, each with a *cursor* that names the place just after it. Cursors are made for every batch, so they are cheap;
only the one that a checkpoint asks for is completed, with the state that it takes to go on from there.

There are three sources: `indexed/`, `stream/` and `adapted/`. A new library needs no fourth; see `integrations/`.
"""

from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from ..checkpoint.decide import Resume
from ..checkpoint.layout import Layout
from ..checkpoint.position import InEpoch
from ..checkpoint.states import CarryOver, Cursor, Start
from .epochs import Reach

T = TypeVar("T")


class Relay(Protocol):
    """Carries values from rank 0, which never waits, to the other ranks."""

    is_sender: bool

    def share(self, number: int, own: T) -> T:
        """Rank 0's value with that number. It is this rank's own if rank 0 turns out to be elsewhere."""

    def collective_count(self) -> int:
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


@dataclass(frozen=True)
class OpenRequest:
    """A pass that is about to begin."""

    epoch: int
    read_ahead: int  # the most batches by which a cursor that is completed may lag
    reads: bool = True  # False on a rank that is sent its batches
    # These three are set if the pass began in an earlier run. The records are of the source's own kind.
    resume: Resume | None = None
    start: Any = None
    cursor: Any = None
    seek: bool = False  # whether to go to that cursor; if not, the same order begins from its top
    common_seed: Callable[[int], int] | None = None  # gives every rank the seed of rank 0
    reach: Reach = Reach.AS_STOCK  # of `epoch`, in the workers' copies of the dataset
    has_own_workers: bool = False  # that end with it, even if the loader's are persistent


@dataclass(slots=True)
class Item:
    batch: Any
    rows: int | None  # samples in the batch, where the source knows
    valid_fraction: float | None  # the leading fraction of them that is real; None if none is padding
    cursor: Any


@dataclass(frozen=True)
class PassFacts:
    """What a reader knows of its pass from the start."""

    replays: bool = False  # whether reaching its first item reads the data from the top
    seeking_note: str | None = None  # for the log line of a resume: what a seek still has to read
    shared_order: Any = None  # something that is equal on all ranks, unless they lose samples between them
    has_lost_the_order: bool = False  # whether this is the top of an epoch that began with other ranks or workers


class Reader(Protocol):
    """One pass over a source."""

    facts: PassFacts
    cursor: Any  # the place before the first item
    items: Generator[Item, None, None]  # Closing it lets go of the workers. `complete` goes on working.

    def complete(self, cursor: Any) -> tuple[Start, Cursor]:
        """What it takes to open the source again at a recent item's `cursor`: the pass's order, and the place in it."""

    def reopen(self, cursor: Any) -> bool:
        """After `items` has raised: make it go on from the latest item's `cursor`. False if it cannot seek there.

        It gets there as it does at a resume, and costs the model no random draw.
        """

    def caught_up(self, precisely: bool) -> None:
        """A resumed pass has read as far as the saved one had; if `precisely`, no further and in the same layout."""


class Allowance(NamedTuple):
    """What a collector may hold, beyond the items that its reader has yielded."""

    batches: int
    per_step: int  # This many are allowed whatever their size.
    on_news: Callable[[bool], None]  # called in its thread, with whether it has come as far as it may


class Collector(Protocol):
    """Fetches a reader's batches in a thread. A reader whose worker processes can run ahead has one as `collector`."""

    reads_leave_traces: bool  # whether the workers outlive the pass, so that one read too many changes the next

    def allow(self, allowance: Allowance) -> None:
        """Nothing is fetched early before the first call."""

    def preview(self, start: int, count: int) -> list[Item]:
        """Coming items, without their cursors. They are fewer unless all are there, and sure to be yielded."""


@runtime_checkable
class JumpingReader(Reader, Protocol):
    """The reader of a source that `jumps`."""

    def jump(self, batches: int) -> None:
        """Before the first item: pass over batches without reading them."""


@runtime_checkable
class ContinuingReader(Reader, Protocol):
    """The reader of a source that `continues_after_break`. It serves one pass after the other."""

    def begin_pass(self, cursor: Any) -> None:
        """A pass starts at `cursor`."""


@dataclass(frozen=True)
class Traits:
    """What is true of a source for as long as it lives."""

    seeks: bool = True  # whether it is known to reach a cursor without reading the data before it
    jumps: bool = False  # whether it can do that for any step
    continues_after_break: bool = False  # whether a new pass picks up where a broken-off one stopped
    knows_padding: bool = True  # whether `Item.valid_fraction` can be trusted


class Source(Protocol):
    """A loader's data, from one pass to the next."""

    loader: Any  # a `DataLoader`, or another library's loader
    traits: Traits

    def layout(self) -> Layout:
        """As of now, and as if this rank read for itself."""

    def epoch_samples(self) -> int | None:
        """How many samples all ranks get in an epoch, if that is known beforehand. It may raise as `len` does."""

    def set_epoch(self, epoch: int, reach: Reach) -> None:
        """When the script calls, and again as each pass begins. `reach` says which of its objects hear of it."""

    def open(self, request: OpenRequest) -> Reader | None:
        """Begin a pass. Unless it `reads`, this only draws the seeds that reading would, and returns None."""

    def carry_over(self) -> CarryOver:
        """What the next pass inherits from the earlier ones."""

    def check(self, resume: Resume) -> str | None:
        """Raises `IncompatibleError` if `resume` cannot be carried out, although the layouts allow it.

        If the pipeline has been edited in a way that the source can follow, it returns that in words.
        """

    def restore(self, resume: Resume, registered: Collection[Any], is_new_load: bool) -> None:
        """Take over the carry-over in `resume`, if it has one.

        Args:
            resume: What `decide` has returned, and `check` has accepted.
            registered: The objects that the script has registered to restore themselves.
            is_new_load: If so, what the script had set in its objects before no longer wins over the checkpoint. If
                not, this undoes a pass since that load.
        """

    def is_overridden_by_script(self, saved: InEpoch | None) -> bool:
        """Whether the script has told the sampler or the stream something else than in `saved`, as where to start."""
