"""What differs between kinds of stream, and the table of those kinds.

The rest of `stream/` asks a `StreamKind`, and never what a dataset is. The defaults suit a user's own
`IterableDataset`. A kind that can also finish an epoch on another number of ranks has a `Resizer` of its own.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...checkpoint.layout import Layout, Pipeline
from ...state.declared import declares_state
from .resizer import Resizer


class OwnSplit(NamedTuple):
    """How data splits itself by rank."""

    cause: str  # for the log. If a `Resizer` can redo the split, this is also its name in checkpoints, and must stay.
    ranks: int | None  # None if that does not show. A split is redone only if this equals the world size.


class PipeSetup(NamedTuple):
    """For a stream that `draws_seed`."""

    seed: int
    rank: int
    world: int


@dataclass(frozen=True)
class StreamTraits:
    """What is true of one stream for as long as it lives."""

    keeps_own_state: bool  # If not, what it changes in its attributes is restored.
    goes_on_from_its_end: bool = True  # whether its next pass may depend on how the one before ended
    draws_seed: bool = False  # whether torch's iterator draws one more seed, which all workers and ranks share
    # Whether its state can be carried over to an edited pipeline. Reads cannot be repeated there, so such a state is
    # taken after every batch, also after the last.
    follows_edits: bool = False


@dataclass(frozen=True)
class Description:
    """By which a checkpoint knows its data."""

    label: str  # tells apart the streams of a script
    size: str | None = None  # something that changes with the data, for a stream that has no `len`
    whole_size: str | None = None  # the same for all ranks' data. A kind with a `Resizer` has to give it.
    seeking_note: str | None = None  # for the log line of a resume: what a seek still has to read
    pipeline: Pipeline | None = None  # for `StreamKind.edits`


class Edits(NamedTuple):
    """Of a pipeline, in words for the user."""

    changes: list[str]
    kept: str  # the sources that go on where they were


class StreamKind:
    """Each method takes the script's dataset, or a worker's copy of it."""

    resizer = Resizer()

    def matches(self, dataset: Any) -> bool:
        """Whether the dataset is of this kind. It is asked about every stream, so it must not import a library."""
        return True

    def traits(self, dataset: Any) -> StreamTraits:
        return StreamTraits(keeps_own_state=declares_state(dataset))

    def describe(self, dataset: Any) -> Description:
        """It opens no file."""
        return Description(type(dataset).__name__)

    def own_split(self, dataset: Any) -> OwnSplit | None:
        """None unless the dataset gives each rank only its own part, so that `prepare` must not split it again.

        One that is built for a single rank is not split.
        """
        return None

    def begin_pass(self, dataset: Any, setup: PipeSetup | None) -> bool:
        """Called before each `iter(dataset)`. Returns whether the dataset's `state_dict` can be trusted."""
        return True

    def reading(self, dataset: Any) -> AbstractContextManager[None]:
        """It is entered for each read of a pass whose state can be trusted."""
        return nullcontext()

    def state_to_keep(self, dataset: Any) -> Any:
        """If it `follows_edits`: a state for `load_state` that further reading leaves as it is. It has to be quick."""
        return dataset.state_dict()

    def edits(self, saved: Layout, layout: Layout) -> Edits:
        """Of two layouts with a `pipeline`. Raises `IncompatibleError` for a change that no state can follow."""
        return Edits([], "")

    def load_state(self, dataset: Any, state: Any) -> None:
        """Make the next pass, and no later one, begin at `state`, which is from the dataset's `state_dict`."""
        dataset.load_state_dict(state)


KINDS: list[StreamKind] = []  # The first that matches is used. `integrations/` fills it.


def kind_of(dataset: Any) -> StreamKind:
    return next((kind for kind in KINDS if kind.matches(dataset)), StreamKind())


def split_shown_by(dataset: Any) -> OwnSplit | None:
    """Every kind is asked, because one may wrap another."""
    splits = (kind.own_split(dataset) for kind in KINDS if kind.matches(dataset))
    return next(filter(None, splits), None)
