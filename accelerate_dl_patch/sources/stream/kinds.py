"""The table of the kinds of stream.

To add one, subclass `StreamKind` in a file of its own and give it a row. The first row that matches a stream is used.
"""

from typing import Any

from .datapipes import DataPipeKind
from .datasets.kind import DatasetsKind
from .kind import OwnSplit, StreamKind

KINDS = (
    DataPipeKind(),
    DatasetsKind(),
    StreamKind(),  # any other
)


def kind_of(dataset: Any) -> StreamKind:
    return next(kind for kind in KINDS if kind.matches(dataset))


def own_split(dataset: Any) -> OwnSplit | None:
    """Every row is asked, because one kind may wrap another."""
    splits = (kind.own_split(dataset) for kind in KINDS if kind.matches(dataset))
    return next(filter(None, splits), None)
