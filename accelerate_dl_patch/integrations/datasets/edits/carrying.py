"""From the state of an old tree of steps to that of an edited one.

Both trees are walked from the top, and each old step is emptied of its rows. Those wait in a `Carried` step, below the
steps that are new and above those that they have been through. Where the rest of the tree is unchanged, it keeps its
state as it is.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from datasets import iterable_dataset as steps

from ....errors import IncompatibleError
from ....messages import warn_inexact
from .. import tree
from .carried import BELOW, Carried, Row, state_with
from .emptying import Emptier, Held, warn_of_repeats
from .former import added_rebatch, unchanged, without_user_code
from .outline import CARRIED, CONCATENATION, FILTER, MAP, MIXTURE, PASSAGE, REBATCH, SHARDS, SHUFFLE, STRIDE, Outline
from .pairing import Pairing

_DRAWS = ("bit_generator_state", "bit_generator_index_offset")  # in a mixture's state


def carried_over(old: Outline, state: Any, new: Outline, prepare: Callable[[Any], None]) -> Any:
    """A copy of the new tree, with the state from which it goes on. `prepare` is as for `Emptier`."""
    pairing = Pairing(old, new)
    _warn_of_other_order(pairing)
    if pairing.is_unchanged(old, new):
        return tree.loaded(unchanged(old, new), state)
    as_tables = False  # Whatever reads tables at the top has a step of its own for that.
    return _Carrier(pairing, prepare).carry(Held(old, state, as_tables, []), new)


def _warn_of_other_order(pairing: Pairing) -> None:
    """It is no error, because a shuffle without a seed may be the cause, and reading from the top would not help."""
    for old, new in pairing.new_of.items():
        if old.is_reordering_of(new):
            warn_inexact(
                f"The files of {old.label} have another order than in the saved run, so samples of this epoch are lost "
                "or repeated. Keep the shuffle's seed until the epoch ends.",
                any_rank=True,
            )


class _Carrier:
    def __init__(self, pairing: Pairing, prepare: Callable[[Any], None]) -> None:
        self._pairing = pairing
        self._prepare = prepare
        self._emptier = Emptier(pairing, prepare)

    def carry(self, held: Held, new: Outline) -> Any:
        old = held.old
        pairing = self._pairing
        if held.state is None and not held.rows:
            return tree.loaded(tree.rebuilt(new.step), {})
        if new not in pairing.old_of:
            return self._added_step(held, new)
        if held.state is None:
            return self._after(held.rows, self.carry(held._replace(rows=[]), new), new)
        if (kept := self._unchanged(old, new)) is not None:
            as_tables = held.state["previous_state"] is not None if old.kind == REBATCH else held.as_tables
            return self._after(held.rows, tree.loaded(kept, held.state), new, as_tables)
        if old not in pairing.new_of:
            return self.carry(self._only_member(held, new) if old.kind == MIXTURE else self._emptier.emptied(held), new)
        if old.kind == SHARDS:
            return self._mixture(held, new)
        by_kind = {MAP: self._function, FILTER: self._function, MIXTURE: self._mixture}
        step = by_kind.get(old.kind, self._other_step)(held._replace(rows=[]), new)
        return self._after(held.rows, step, new)

    def _unchanged(self, old: Outline, new: Outline) -> Any | None:
        """Along with the steps that cut its tables, which hold their place in one."""
        if old.kind in (REBATCH, CARRIED):
            below = self._unchanged(old.child, new)
            return below and without_user_code(old, below)
        return unchanged(old, new) if self._pairing.is_unchanged(old, new) else None

    def _after(self, rows: list[Row], step: Any, new: Outline, as_tables: bool = False) -> Any:
        """A step that gives these rows, and then those of `step`, which is a copy of `new`."""
        if as_tables and not (isinstance(step, steps.RebatchedArrowExamplesIterable) and step.batch_size == 1):
            step = _over(added_rebatch(step, batch_size=1), step)
        carried = Carried(step, as_tables)
        if rows:
            rows = self._like_later_rows(rows, _over(carried, step)) if self._pairing.changes_maps else rows
            self._warn_of_new_functions(rows, new)
        return _over(carried, step, state_with(rows))

    def _like_later_rows(self, rows: list[Row], following: Any) -> list[Row]:
        """They have been through the old steps below this point, and have to share batches with those of the new."""
        trial = tree.loaded(tree.rebuilt(following), following.state_dict())
        self._prepare(trial)
        _, later = next(iter(trial), None) or next(iter(tree.loaded(trial, {})), rows[0])
        if missing := {name for _, row in rows for name in later.keys() - row.keys()}:
            raise IncompatibleError(
                "a map is added or removed before a shuffle or a batched map, and the rows that are past it lack the "
                f"columns {sorted(missing)}"
            )
        return [(key, {name: row[name] for name in later}) for key, row in rows]

    def _warn_of_new_functions(self, rows: list[Row], new: Outline) -> None:
        for each in self._pairing.added_functions.intersection(new.walk()):
            warn_inexact(
                f"At the checkpoint, {len(rows)} rows were already past the place of the new {each.kind} {each.label}, "
                "and do not go through it. All later rows do.",
                any_rank=True,
            )

    # Steps that only one of the trees has

    def _added_step(self, held: Held, new: Outline) -> Any:
        if new.kind == MIXTURE:
            return self._mixture_of(new, {self._pairing.member_for(new, held.old): held}, {})
        below = self.carry(held, new.child)
        step = tree.with_children(new.step, [below])
        return tree.loaded(step, below.state_dict()) if new.kind == PASSAGE else _over(step, below)

    def _only_member(self, held: Held, new: Outline) -> Held:
        kept = self._pairing.member_for(held.old, new)
        assert kept is not None
        return held._replace(old=held.old.children[kept], state=held.state["previous_states"][kept])

    # Steps that both have, with a change in them or below them

    def _function(self, held: Held, new: Outline) -> Any:
        old = held.old
        below, done = self._emptier.input_of_function(held)
        index = held.state["previous_state_example_idx"]
        batch = self._emptier.real(below.rows)
        if not (done and old.kind == MAP and old.settings["batched"] and self._resizes(new, batch)):
            rest = self.carry(below._replace(rows=self._emptier.real(below.rows[done:])), new.child)
            return _over(tree.with_children(new.step, [rest]), rest, {"previous_state_example_idx": index + done})

        # No result says which rows it is made of, so the map gets its batch again, and skips what it had given.
        if len(batch) < len(below.rows) or old.settings != new.settings:
            warn_of_repeats(old, done)
            done = 0
        undecoded = new.child.child if new.decodes else new.child
        rest = self._after(batch, self.carry(below._replace(rows=[]), undecoded), undecoded)
        own = {"previous_state": rest.state_dict(), "num_examples_since_previous_state": done}
        return _over(_reading(new, rest), rest, own | {"previous_state_example_idx": index})

    def _resizes(self, new: Outline, batch: list[Row]) -> bool:
        """Whether a batched map gives another number of rows than it takes, as one that packs tokens does."""
        step = tree.loaded(_reading(new, steps.ExamplesIterable(lambda: iter(deepcopy(batch)), {})), {})
        step.drop_last_batch = False
        self._prepare(step)
        return sum(1 for _ in step) != len(batch)

    def _mixture(self, held: Held, new: Outline) -> Any:
        old, state = held.old, held.state
        members: dict[int | None, Held] = {}
        own = {name: state[name] for name in _DRAWS if name in state} | {"is_exhausted": [False] * len(new.children)}
        for place, member in enumerate(old.children):
            other = place if old.kind == SHARDS else self._pairing.member_for(new, member)
            if other is None:
                continue
            members[other] = Held(member, state["previous_states"][place], held.as_tables, [])
            # A shuffle's shard may have more to give now. If not, it ends again at once.
            own["is_exhausted"][other] = state["is_exhausted"][place] and old.kind != SHARDS
            if place == state.get("ex_iterable_idx"):
                own["ex_iterable_idx"] = other
        if held.rows:  # They have to go through the new steps, which a shuffle has once for each of its files.
            members[0] = members[0]._replace(rows=held.rows)
        return self._mixture_of(new, members, own)

    def _mixture_of(self, new: Outline, members: dict[int | None, Held], own: dict[str, Any]) -> Any:
        at_top = Held(new, None, False, [])
        below = [self.carry(members.get(place, at_top), member) for place, member in enumerate(new.children)]
        own = own | {"previous_states": [member.state_dict() for member in below]}
        step = tree.with_children(new.step, below)
        return tree.loaded(step, {name: own[name] for name in own.keys() & step._init_state_dict().keys()})

    def _other_step(self, held: Held, new: Outline) -> Any:
        old, state = held.old, held.state
        if old.kind == SHUFFLE:
            below = self.carry(self._emptier.below_shuffle(held), new.child)
            return tree.loaded(tree.with_children(new.step, [below]), below.state_dict())
        if old.kind == STRIDE:
            below = self.carry(self._emptier.below_stride(held), new.child)
            step = tree.with_children(new.step, [below])
            return _over(step, below) if "stepped" in state else tree.loaded(step, below.state_dict())
        # The rest only count what passes, as `take` does.
        if BELOW in state:
            below = self.carry(Held(old.child, state[BELOW], held.as_tables, []), new.child)
            return tree.loaded(tree.with_children(new.step, [below]), state | {BELOW: below.state_dict()})
        parts = []
        for place, (part, now) in enumerate(zip(old.children, new.children, strict=True)):
            is_being_read = old.kind != CONCATENATION or place == state["ex_iterable_idx"]
            own = state["ex_iterables"][place] if is_being_read else None
            parts.append(self.carry(Held(part, own, held.as_tables, []), now))
        states = [part.state_dict() for part in parts]
        return tree.loaded(tree.with_children(new.step, parts), state | {"ex_iterables": states})


def _over(step: Any, below: Any, own: dict[str, Any] | None = None) -> Any:
    """`step`, at the top of its own count, while the step `below` it keeps its state."""
    return tree.loaded(step, {BELOW: below.state_dict(), **(own or {})})


def _reading(function: Outline, below: Any) -> Any:
    """A copy of a map that reads from `below`, through its own decoding."""
    decoded = tree.with_children(function.child.step, [below]) if function.decodes else below
    return tree.with_children(function.step, [decoded])
