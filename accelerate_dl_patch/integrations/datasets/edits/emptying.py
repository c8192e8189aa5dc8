"""Taking out the rows that an old step holds, which leaves only the state of the step below it."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from ....errors import IncompatibleError
from ....messages import warn_inexact
from .. import tree
from .carried import BELOW, Row, rows_in, rows_of, rows_waiting_in
from .former import CannotRepeat, former, is_blank
from .outline import CARRIED, PASSAGE, REBATCH, SHUFFLE, STRIDE, Outline
from .pairing import Pairing


class Held(NamedTuple):
    """An old step, and where it was."""

    old: Outline
    state: Any  # None if it had not begun
    as_tables: bool  # how it was read
    rows: list[Row]  # that it had given, and that have yet to be used
    beyond: int = 0  # rows that were used beyond `state`; negative for those of its latest table that were not


class Emptier:
    def __init__(self, pairing: Pairing, prepare: Callable[[Any], None]) -> None:
        """`prepare` is called on each tree that is about to be read."""
        self._pairing = pairing
        self._prepare = prepare

    def real(self, rows: list[Row]) -> list[Row]:
        """Without the stand-ins for a dropped source's."""
        return [row for row in rows if not is_blank(row[1])] if self._pairing.drops_sources else rows

    def _former(self, old: Outline, state: Any) -> Any:
        step = tree.loaded(former(old, self._pairing), state)
        self._prepare(step)
        return step

    def emptied(self, held: Held) -> Held:
        """For a step with one child, and no counterpart."""
        old, state = held.old, held.state
        if old.kind == PASSAGE:
            return held._replace(old=old.child)
        if old.kind == CARRIED:
            return Held(old.child, state[BELOW], old.settings["as_tables"], held.rows + rows_waiting_in(state))
        if old.kind == REBATCH:
            return self._emptied_rebatch(held)
        below, done = self.input_of_function(held)
        return below._replace(rows=held.rows + self.real(below.rows[done:]))

    def _emptied_rebatch(self, held: Held) -> Held:
        below, state = held.old.child, held.state
        size = held.old.settings.get("batch_size")
        if state["previous_state"] is None:  # Read as rows, it only passes them on.
            return Held(below, state[BELOW], False, held.rows)
        if below.kind == STRIDE and size == 1 and "stepped" in state["previous_state"]:
            return Held(below, state["previous_state"], True, held.rows, state["num_chunks_since_previous_state"])
        step = self._former(below, state["previous_state"])
        if not step.iter_arrow:  # It has made a table of each row.
            return Held(below, state[BELOW], False, held.rows)
        rest = _rest_of_table(step.iter_arrow(), size, state)
        if below.kind == SHUFFLE and BELOW in state:  # That later state also has a dropped source's rows.
            return Held(below, state[BELOW], True, held.rows, -len(rest))
        return Held(below, step.state_dict(), True, held.rows + self.real(rest))

    def below_stride(self, held: Held) -> Held:
        """All ranks have to take up the stream at one row: the first of a group of which none has had its own."""
        old, state = held.old, held.state
        if "stepped" not in state:  # In `datasets` 3 it has no state of its own.
            return Held(old.child, state, False, [])
        if not held.as_tables:
            return Held(old.child, state[BELOW], False, [])
        groups = held.beyond + (state["stepped"] > old.settings["offset"])
        rows = max(groups * old.settings["step"] - state["stepped"], 0)
        row_by_row = Outline(REBATCH, [old.child], {"batch_size": 1})
        after_rows = {
            "previous_state": state[BELOW],
            "num_chunks_since_previous_state": rows,
            "cropped_chunk_length": 0,
        }
        return Held(row_by_row, after_rows, True, [])

    def input_of_function(self, held: Held) -> tuple[Held, int]:
        """The step below, with the rows that the function was working on, and how many of its results were used."""
        old, state = held.old, held.state
        if not state["previous_state"]:
            return Held(old.child, state[BELOW], False, []), 0
        below = old.child.child if old.decodes else old.child  # The new function will decode its own rows.
        before = Held(below, state["previous_state"], False, [])
        if not (done := state["num_examples_since_previous_state"]):
            return before, 0
        step = self._former(below, before.state)
        as_tables = old.decodes and bool(step.iter_arrow)
        count = old.settings.get("batch_size", 0) if old.settings["batched"] else done
        try:
            rows = list(islice(rows_of(step, as_tables), count if count > 0 else None))
        except CannotRepeat:
            warn_of_repeats(old, done)
            return before, 0
        return Held(below, step.state_dict(), as_tables, rows), done

    def below_shuffle(self, held: Held) -> Held:
        buffer = self._former(held.old, held.state)
        try:
            given, content = buffer.drain(held.as_tables)
        except CannotRepeat as error:
            raise IncompatibleError("what a shuffle buffer holds depends on a step or a source that is gone") from error
        if held.as_tables:
            unused = rows_in(*given)[held.beyond :] if held.beyond else []
            content = unused + [row for each in content for row in rows_in(*each)]
        return Held(held.old.child, buffer.ex_iterable.state_dict(), held.as_tables, self.real(content))


def _rest_of_table(tables: Iterator[Any], size: int | None, state: dict[str, Any]) -> list[Row]:
    """The state counts pieces of at most `size` rows. The last may have been used only in part."""
    pieces = state["num_chunks_since_previous_state"]
    for key, table in tables if pieces else ():
        used = 0
        for piece in table.to_reader(max_chunksize=size):
            pieces -= 1
            if not pieces:
                return rows_in(key, table.slice(used + (state["cropped_chunk_length"] or len(piece))))
            used += len(piece)
    return []


def warn_of_repeats(function: Outline, results: int) -> None:
    warn_inexact(
        f"The batched {function.kind} {function.label} was in the middle of a batch that the edited pipeline cannot "
        f"make again. It starts a new one at the same place, so up to {results} of its rows come a second time.",
        any_rank=True,
    )
