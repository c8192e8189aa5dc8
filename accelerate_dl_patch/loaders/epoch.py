"""One pass over a loader: getting to its starting point, and knowing its position from then on."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from ..batches import fingerprint
from ..checkpoint.position import Position
from ..messages import inform, warn_once
from ..ranks.feed import Feed, Step
from ..sources.base import Source
from ..state import rng


@dataclass(frozen=True)
class Plan:
    """How a pass gets to its first step."""

    first_step: int = 0
    saved: Position | None = None  # a position in this same epoch
    seek: bool = False  # whether to go to it; else only its order is kept
    advance: int = 0  # steps to pass over from there, or from the top
    exact: bool = True  # whether this rank, in this layout, saved it


class Epoch:
    def __init__(self, number: int, source: Source, feed: Feed, plan: Plan) -> None:
        self.number, self.step, self.finished = number, plan.first_step, False
        self.keep: float | None = None
        self.last_rows: int | None = None
        self.closed = False
        self.feed, self._source, self._plan = feed, source, plan
        self._saved = plan.saved.under_way if plan.saved else None
        self._rng = self._saved["rng"] if self._saved else rng.capture()
        self._rerun = rng.Rerun(self._rng) if self._saved else None
        # Up to this step the earlier run has done the reading, and has paid for it in random draws.
        self.rerun_until = plan.saved.step if plan.saved and self._saved and not plan.seek else 0

    def start(self) -> None:
        plan, saved, feed, ahead = self._plan, self._saved, self.feed, self.feed.lookahead
        with self._rerun.active() if self._rerun else nullcontext():
            if ahead.cursor is None:
                ahead.open(self._open)
            if ahead.cursor is not None and (plan.saved is None or plan.saved.epoch != self.number):
                ahead.cursor.begin_pass(ahead.mark)
            if saved:
                feed.restore(saved["feed"])
            if plan.advance:
                feed.skip(plan.advance, self._source.seekable)
            elif saved and plan.seek:
                ahead.fill(max(saved["ahead"], 1) if plan.exact else 1)
                self._compare(saved["next_batch"] if plan.exact else None)
        if plan.seek and ahead.cursor is not None:
            ahead.cursor.caught_up()
        if (plan.first_step or plan.seek) and ahead.error is None:
            self._announce()
        feed.ready()

    def _open(self) -> Any:
        if not self.feed.reads:
            return self._source.idle(self.number)
        saved = self._saved if self._saved and self._saved["place"] else None
        start, place = (saved["start"], {**saved["place"], "exact": self._plan.exact}) if saved else (None, None)
        return self._source.open(self.number, self.feed.read_ahead, start, place, self._plan.seek)

    def _compare(self, wanted: int | None) -> None:
        ahead = self.feed.lookahead
        if wanted is not None and ahead.error is None and wanted != (ahead.items and fingerprint(ahead.items[0].batch)):
            warn_once(
                "The first batch after the resume differs from the one that the saved run had read next. The data has "
                "changed, or the pipeline has state that no checkpoint sees, such as an unseeded generator or an "
                "incomplete state_dict(). `python -m accelerate_dl_patch verify` shows which field differs.",
                any_rank=True,
            )

    def _announce(self) -> None:
        plan, cursor = self._plan, self.feed.lookahead.cursor
        read_through = plan.advance and self.feed.lookahead.taken_mark is not None
        if cursor is not None and (cursor.replays or (read_through and not plan.seek)):
            how = "replayed from the top of the epoch"
        else:
            how = f"sought, then read past {plan.advance} steps" if read_through else "sought"
        inform(f"Resuming at epoch {self.number}, step {plan.first_step}: {how}.")

    def rerun_step(self) -> Step | None:
        assert self._rerun is not None
        with self._rerun.active():
            return self.feed.step()

    def mark(self) -> Callable[[], dict[str, Any]]:
        """Remember this moment cheaply. The result gives the fields of its `Position`, now or a few steps later."""
        step, finished, closed, ahead = self.step, self.finished, self.closed, self.feed.lookahead
        cursor, mark = ahead.cursor, ahead.cursor and ahead.mark
        held = len(ahead.items) + (ahead.dry and ahead.error is None)  # finding the end is a read too
        upcoming = ahead.items[0] if ahead.items else None

        def fields() -> dict[str, Any]:
            place = cursor and cursor.place(mark)
            untouched = upcoming is not None and ahead.items and ahead.items[0] is upcoming
            under_way = {
                "rng": self._rng,
                "closed": closed,
                "start": cursor and cursor.start,
                "place": place,
                "ahead": held,
                "next_batch": fingerprint(ahead.items[0].batch) if untouched else None,
                "feed": self.feed.state(),
            }
            samples = place["samples"] if place else None
            return {
                "epoch": self.number,
                "step": step,
                "finished": finished,
                "samples": samples,
                "under_way": under_way,
            }

        return fields
