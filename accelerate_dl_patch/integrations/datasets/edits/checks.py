"""What every rank can tell from two layouts, before any reading: the edits, and whether they can be followed.

`datasets` cuts a mixture into no more pieces than its smallest source has files. So a source that is added or dropped
can change how the others are divided among ranks and workers, and a worker's place in those then means nothing.
"""

from collections.abc import Iterator
from typing import Any

from ....checkpoint.layout import Layout, Pipeline
from ....errors import IncompatibleError
from ....sources.stream.kind import Edits
from .outline import SHARDS, SOURCE, Outline, outline_of, unpacked
from .pairing import Pairing, listed


def outlines_of(trees: list[Any]) -> Pipeline:
    """Of the streams in one dataset."""
    outlines = [outline_of(each) for each in trees]
    sources = {source.marks[0] for each in outlines for source in each.sources()}
    return Pipeline(tuple(each.packed() for each in outlines), tuple(sorted(sources)))


def edits_between(saved: Layout, layout: Layout, is_by_node: bool) -> Edits:
    assert saved.pipeline is not None and layout.pipeline is not None
    before, now = saved.pipeline.outlines, layout.pipeline.outlines
    if len(before) != len(now):
        raise IncompatibleError(f"the dataset was made of {len(before)} streams and is of {len(now)}")
    changes: list[str] = []
    kept: list[Outline] = []
    for old, new in zip(map(unpacked, before), map(unpacked, now), strict=True):
        pairing = Pairing(old, new)
        _check_same_split(old, new, pairing, saved, is_by_node)
        changes += pairing.changes
        kept += [source for source in new.sources() if source in pairing.old_of]
    return Edits(changes, listed(kept))


def _check_same_split(old: Outline, new: Outline, pairing: Pairing, saved: Layout, is_by_node: bool) -> None:
    ranks = saved.world if saved.split else 1
    before, now = (dict(_cuts_in_whole(each, ranks, saved.workers or 0, is_by_node)) for each in (old, new))
    for source, cuts in before.items():
        if source in pairing.new_of and now[pairing.new_of[source]] != cuts:
            raise IncompatibleError(
                f"the smallest source had {old.shards} files and has {new.shards}, so datasets divides {source.label} "
                "among ranks, workers and shuffle buffers in another way"
            )


def _cuts_in_whole(whole: Outline, ranks: int, workers: int, is_by_node: bool) -> Iterator[tuple[Outline, list[int]]]:
    is_by_rows = is_by_node and whole.shards % ranks > 0
    by_rank = 1 if is_by_rows else min(ranks, whole.shards)
    return _cuts(whole, [by_rank, min(by_rank * max(workers, 1), whole.shards)])


def _cuts(outline: Outline, pieces: list[int]) -> Iterator[tuple[Outline, list[int]]]:
    """For each source, how many pieces it is in after each cut."""
    if outline.kind == SOURCE:
        yield outline, pieces
    if outline.kind == SHARDS:
        pieces = [*pieces, min(pieces[-1] * outline.settings["max_input_shards"], outline.shards)]
    for child in outline.children:
        yield from _cuts(child, pieces)
