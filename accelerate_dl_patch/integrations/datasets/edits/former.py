"""Building the old tree of steps again, from its outline and the parts of the new one.

A saved state may lie some rows before the position: a batched `map` names the start of its batch, and a step that cuts
tables the start of its table. Only the old tree leads from there to the same rows. Where a part of it is gone, a
stand-in keeps the count.
"""

import inspect
import json
from collections.abc import Callable, Iterator
from itertools import islice, repeat
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import iterable_dataset as steps

from ....errors import IncompatibleError
from .. import rebatch, tree
from .carried import Carried
from .outline import CARRIED, FILTER, MAP, MIXTURE, PASSAGE, REBATCH, Outline
from .pairing import Pairing


class CannotRepeat(Exception):
    """The old rows depended on something that is gone."""


def is_blank(example: dict[str, Any]) -> bool:
    """Whether it stands in for a row of a dropped source."""
    return all(value is None for value in example.values())


def unchanged(old: Outline, new: Outline) -> Any:
    """A copy of the new step that the old one's state fits. Only the steps that the patch has added tell them apart."""
    if old.is_added:
        return without_user_code(old, unchanged(old.child, new))
    if not new.children:
        return tree.rebuilt(new.step)
    return tree.with_children(new.step, list(map(unchanged, old.children, new.children)))


def without_user_code(old: Outline, below: Any) -> Any:
    """A `CARRIED` or `REBATCH` step."""
    settings = old.settings
    if old.kind == CARRIED:
        return Carried(below, settings["as_tables"])
    return added_rebatch(below, **{"batch_size": None, **settings})


def added_rebatch(below: Any, **settings: Any) -> Any:
    step = rebatch.patched(rebatch.Stock(below, **settings))
    step.is_added = True
    return step


def former(old: Outline, pairing: Pairing) -> Any:
    """The old step, as far as it takes to get the same rows. It raises `CannotRepeat` if it finds that it does not."""
    new = pairing.new_of.get(old)
    if new is not None and pairing.is_unchanged(old, new):
        return unchanged(old, new)
    if old.kind == MIXTURE and old.children:
        return _former_mixture(old, pairing)
    below = [former(child, pairing) for child in old.children]
    if old.kind in (CARRIED, REBATCH):
        return without_user_code(old, *below)
    if old.kind == PASSAGE:  # It decides how the step below is read. Only a function that is kept minds the rest.
        return steps.FormattedExamplesIterable(below[0], None, None, {}) if old.settings["formats"] else below[0]
    if new is None:
        return _removed_function(old, *below)
    step = tree.with_children(new.step, below)
    vars(step).update({name: value for name, value in old.settings.items() if name in vars(step)})
    if old.kind in (MAP, FILTER):
        if old.decodes and new.decodes:
            step.ex_iterable = tree.with_children(new.child.step, [step.ex_iterable.ex_iterable])
        step.function = _sparing(step.function, step) if pairing.drops_sources else step.function
    return step


def _removed_function(old: Outline, below: Any) -> Any:
    """A map is taken to give one row for each, which leaves the count as it was."""
    settings = {name: old.settings.get(name) for name in ("batched", "batch_size", "drop_last_batch")}
    return steps.MappedExamplesIterable(below, _cannot_repeat if old.kind == FILTER else _no_change, **settings)


def _no_change(example: Any) -> dict[str, Any]:
    return {}


def _cannot_repeat(example: Any) -> None:
    raise CannotRepeat


def _sparing(function: Callable[..., Any], step: Any) -> Callable[..., Any]:
    """Keeps the stand-ins for a dropped source's rows away from the user's code."""
    if inspect.iscoroutinefunction(function):
        return function
    is_batched = step.batched
    keeps_count = not is_batched and not isinstance(step, steps.FilteredExamplesIterable)
    columns = step.input_columns

    def spare(*args: Any, **kwargs: Any) -> Any:
        inputs = args[0] if columns is None else dict(zip(columns, args, strict=False))
        rows = steps._batch_to_examples(inputs) if is_batched else [inputs]
        if not any(map(is_blank, rows)):
            return function(*args, **kwargs)
        if not keeps_count:
            raise CannotRepeat
        return {}

    return spare


def _former_mixture(old: Outline, pairing: Pairing) -> Any:
    kept = {member: former(member, pairing) for member in old.children if pairing.new_of.keys() & member.sources()}
    like = next(iter(kept.values()))
    members = [kept.get(member) or _Dropped(like, member.has_tables) for member in old.children]
    strategy = old.settings["stopping_strategy"]
    if "weights" not in old.settings:
        return steps.CyclingMultiSourcesExamplesIterable(members, strategy)
    generator = np.random.default_rng()
    try:
        generator.bit_generator.state = json.loads(old.draws)
    except ValueError as error:  # It was another kind of generator.
        raise IncompatibleError("a mixture is edited, whose generator is not NumPy's default") from error
    return steps.RandomlyCyclingMultiSourcesExamplesIterable(members, generator, old.settings["weights"], strategy)


class _Dropped(steps._BaseExamplesIterable):
    """Blank rows without end, in the form that another member of the mixture gives."""

    num_shards = 1
    _sleep_on_threads_shutdown = False

    def __init__(self, like: Any, has_tables: bool) -> None:
        super().__init__()
        self._like = like
        self._has_tables = has_tables

    @property
    def is_typed(self) -> bool:
        return self._like.is_typed

    @property
    def features(self) -> Any:
        return self._like.features

    def _init_state_dict(self) -> None:
        """Any saved state can be loaded over None."""

    def load_state_dict(self, state_dict: Any) -> None:
        pass

    def state_dict(self) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return repeat(("dropped", {}))

    @property
    def iter_arrow(self) -> Any:
        return self._iter_arrow if self._has_tables else None

    def _iter_arrow(self) -> Iterator[Any]:
        from_the_top = tree.rebuilt(self._like)
        from_the_top._init_state_dict()
        for _, table in islice(from_the_top.iter_arrow(), 1):
            yield from repeat(("dropped", pa.Table.from_pylist([{}], table.schema)))
