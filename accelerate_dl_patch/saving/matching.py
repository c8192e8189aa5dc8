"""Which saved position belongs to which of a script's loaders.

A resumed script may prepare its loaders in another order, later, or not at all. So they are paired by what their
layouts have in common, and by their order only where that does not tell.
"""

from collections.abc import Mapping, Sequence
from itertools import product

from ..checkpoint.decide import has_same_data
from ..checkpoint.layout import Layout
from ..checkpoint.position import Position


def _resemblance(layout: Layout, position: Position) -> tuple[bool, ...]:
    """A greater result is likelier. It begins with whether the data is the same."""
    saved = position.layout
    if saved is None:
        return (True,)
    is_same = has_same_data(saved, layout) or layout.has_other_mix_than(saved)
    return is_same, layout.label == saved.label, layout.batch_size == saved.batch_size


def match(layouts: Sequence[Layout], saved: Mapping[int, Position]) -> dict[int, int]:
    """For each loader that has a position, the number under which that was saved."""

    def likelihood(pair: tuple[int, int]) -> tuple[tuple[bool, ...], bool]:
        loader, number = pair
        return _resemblance(layouts[loader], saved[number]), loader == number

    pairs: dict[int, int] = {}
    # The sort is stable, so equally likely pairs stay in the order of `prepare`.
    for loader, number in sorted(product(range(len(layouts)), sorted(saved)), key=likelihood, reverse=True):
        is_free = loader not in pairs and number not in pairs.values()
        if is_free and _resemblance(layouts[loader], saved[number])[0]:
            pairs[loader] = number
    # The rest have other data now. They are the same loaders only if none is missing.
    loaders_left = [loader for loader in range(len(layouts)) if loader not in pairs]
    numbers_left = [number for number in saved if number not in pairs.values()]
    if len(loaders_left) == len(numbers_left):
        pairs.update(zip(loaders_left, numbers_left, strict=True))
    return pairs


def match_late(layout: Layout, waiting: Mapping[int, Position]) -> list[int]:
    """For a loader that is prepared after the load: the numbers that it stands for. The last has its position."""
    resemblances = {number: _resemblance(layout, position) for number, position in waiting.items()}
    best = max(resemblances.values())
    alike = sorted(number for number, resemblance in resemblances.items() if resemblance == best and best[0])
    # A script that prepares a new loader for each epoch, and keeps the old ones, goes on with the last.
    rebuilt = [number for number in alike if waiting[number].loop.is_rebuilt]
    if rebuilt and rebuilt[0] == alike[0]:
        return rebuilt
    is_recorded = all(waiting[number].loop.totals is not None for number in alike)
    interrupted = [number for number in alike if waiting[number].is_mid_epoch and waiting[number].trains is not False]
    if interrupted and not is_recorded:
        return [number for number in alike if number <= interrupted[-1]]
    return alike[:1]
