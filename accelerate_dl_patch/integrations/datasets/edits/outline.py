"""A tree of `datasets` steps as plain data: all that another run has to know of it, apart from its functions."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from datasets import iterable_dataset as steps

from .. import seeds, tree
from ..entries import entries_of, name_of, path_of

# `Outline.kind`. Any other step has its class's name.
SOURCE = "source"
MAP = "map"
FILTER = "filter"
SHUFFLE = "shuffle"
MIXTURE = "mixture"
CONCATENATION = "concatenation"
SHARDS = "shards"  # several of a stream's files, which a shuffle reads in turn
STRIDE = "stride"  # every nth row, which is how `split_dataset_by_node` splits too few files
REBATCH = "rebatch"
PASSAGE = "passage"  # It has no state of its own, and only formats rows or selects their columns.
CARRIED = "carried"

_KINDS = {
    "FilteredExamplesIterable": FILTER,
    "MappedExamplesIterable": MAP,
    "BufferShuffledExamplesIterable": SHUFFLE,
    "CyclingMultiSourcesExamplesIterable": MIXTURE,
    "VerticallyConcatenatedMultiSourcesExamplesIterable": CONCATENATION,
    "InterleavedShardsExamplesIterable": SHARDS,
    "StepExamplesIterable": STRIDE,
    "RebatchedArrowExamplesIterable": REBATCH,
    "FormattedExamplesIterable": PASSAGE,
    "SelectColumnsIterable": PASSAGE,
    "Gate": SOURCE,  # It only keeps some of a source's files back.
    "Carried": CARRIED,
}
# The attributes that decide what a step's state means.
_SETTINGS = (
    *("batch_size", "drop_last_batch", "force_convert_to_arrow", "as_tables"),
    *("buffer_size", "max_input_shards", "stopping_strategy", "n", "step", "offset"),
)
_NAMES = 2  # places in a source's `marks`
_ORDER = 3
_STORED = ("settings", "label", "marks", "shards", "is_added", "has_tables", "draws")
_LARGEST = 2**28  # bytes of JSON


@dataclass(eq=False)
class Outline:
    kind: str
    children: list["Outline"]
    settings: dict[str, Any]
    label: str = ""  # for the user: a source's first file, or a function's name
    # Checksums. A source's: of its files' paths, of their folders and names, of their names, and of the order of those.
    # A function has one, of its code.
    marks: list[int] = field(default_factory=list)
    shards: int = 0
    is_added: bool = False  # by the patch, at an earlier edit in this epoch
    has_tables: bool = False  # whether it can be read as tables
    draws: str = ""  # the state that a mixture's generator starts from
    step: Any = None  # that it describes, if that is of this run

    @property
    def child(self) -> "Outline":
        (only,) = self.children
        return only

    @property
    def decodes(self) -> bool:
        """Of a function: whether the step below is there to decode its rows."""
        return self.child.kind == PASSAGE and self.child.settings["formats"]

    def walk(self) -> Iterator["Outline"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def sources(self) -> list["Outline"]:
        return [each for each in self.walk() if each.kind == SOURCE]

    def is_reordering_of(self, other: "Outline") -> bool:
        """Whether both are cut from the same files, and have other ones of those or another order."""
        is_same_data = self.kind == SOURCE and self.marks[_NAMES] == other.marks[_NAMES]
        return is_same_data and self.marks[_ORDER] != other.marks[_ORDER]

    def packed(self) -> bytes:
        return zlib.compress(json.dumps(self._plain(), default=int).encode(), 1)

    def _plain(self) -> list[Any]:
        children = [child._plain() for child in self.children]
        return [self.kind, children, *(getattr(self, name) for name in _STORED)]


def unpacked(packed: bytes) -> Outline:
    def outline(kind: str, children: list[Any], *rest: Any) -> Outline:
        return Outline(kind, [outline(*child) for child in children], **dict(zip(_STORED, rest, strict=True)))

    return outline(*json.loads(zlib.decompressobj().decompress(packed, _LARGEST)))


def outline_of(step: Any, whole: Any = None) -> Outline:
    """Of a whole stream's tree, or of one that is cut from `whole`. A source is then known by its origin in that."""
    origins: dict[tuple[int, int], Outline] = {}
    for source in outline_of(whole).sources() if whole is not None else ():
        (leaf,) = tree.sources(source.step)
        origins |= {_origin_key(leaf, entry): source for entry in entries_of(leaf)}
    return _outline(step, origins)


def _origin_key(source: Any, entry: Any) -> tuple[int, int]:
    """Sharding and shuffling leave a source's reader and its entries the same objects."""
    return id(getattr(source, "generate_tables_fn", None) or getattr(source, "generate_examples_fn", None)), id(entry)


def _outline(step: Any, origins: dict[tuple[int, int], Outline]) -> Outline:
    kind = _kind_of(step)
    settings = {name: vars(step)[name] for name in _SETTINGS if vars(step).get(name) is not None}
    children = [] if kind == SOURCE else [_outline(child, origins) for child in tree.children(step)]
    if kind == CONCATENATION and not origins:  # A shuffle without a seed gives its parts another order in every run.
        children.sort(key=lambda child: [source.marks[_NAMES] for source in child.sources()])
    outline = Outline(kind, children, settings, is_added=getattr(step, "is_added", False), step=step)
    outline.has_tables = bool(step.iter_arrow)
    # A step with one child has as many shards, and asking would go through the whole tree below.
    outline.shards = children[0].shards if children and hasattr(step, "ex_iterable") else tree.shards_of(step)
    if kind == SOURCE:
        _describe_source(outline, origins)
    elif kind in (MAP, FILTER):
        _describe_function(outline)
    elif kind == PASSAGE:
        settings["formats"] = isinstance(step, steps.FormattedExamplesIterable)
    elif kind == MIXTURE and isinstance(step, steps.RandomlyCyclingMultiSourcesExamplesIterable):
        weights = step.probabilities
        settings["weights"] = [1 / len(children)] * len(children) if weights is None else list(map(float, weights))
        outline.draws = seeds.state_of(step.generator) if origins else ""
    return outline


def _kind_of(step: Any) -> str:
    if getattr(step, "is_of_shards", False):
        return SHARDS
    if not (hasattr(step, "ex_iterable") or hasattr(step, "ex_iterables")):
        return SOURCE
    names = [kind.__name__ for kind in type(step).__mro__]
    return next((_KINDS[name] for name in names if name in _KINDS), names[0].removesuffix("ExamplesIterable").lower())


def _checksum(value: Any) -> int:
    return zlib.crc32(repr(value).encode())


def _describe_source(outline: Outline, origins: dict[tuple[int, int], Outline]) -> None:
    (source,) = tree.sources(outline.step)
    entries = entries_of(source)
    reader = getattr(source, "generate_examples_fn", None)
    generator = getattr(getattr(getattr(reader, "__self__", None), "config", None), "generator", None)
    made_by = getattr(generator, "__name__", "")
    paths = [name_of(entry).split("/") for entry in entries]
    names = [path[-1] for path in paths]
    ends = [sorted(paths), sorted(path[-2:] for path in paths), sorted(names), names]
    outline.marks = [_checksum((made_by, each)) for each in ends]
    is_files = bool(entries) and path_of(entries[0]) is not None and not made_by  # A generator may be given samples.
    outline.label = "/".join(min(paths)[-2:]) if is_files else made_by or "a table"
    if entries and (origin := origins.get(_origin_key(source, entries[0]))):
        outline.marks[:_ORDER] = origin.marks[:_ORDER]
        outline.label = origin.label


def _describe_function(outline: Outline) -> None:
    step = outline.step
    function = getattr(step, "mask_function", step.function)
    while isinstance(function, partial):
        function = function.func
    outline.label = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", None)
    constants = code and [each for each in code.co_consts if isinstance(each, (int, float, str))]
    outline.marks = [_checksum((outline.label, code and (code.co_code, code.co_names), constants))]
    outline.settings.update(batched=bool(step.batched), with_indices=bool(step.with_indices))
    outline.settings["takes_tables"] = bool(step.formatting and step.formatting.is_table)
