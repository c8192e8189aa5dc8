"""Rank 0 reads, and sends every other rank its own batch.

Stock joins a step's batches, broadcasts the whole and slices it on every rank, which works for tensors of one shape
only. Sending each batch as it is works for anything that pickles, and an error can travel the same way.

An *ordinary* step has all its batches, and is not the last. Such steps are sent as soon as they have been read, which
is while the script trains on earlier ones. All others are left to the script's thread, when it asks for them.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ..checkpoint.encoding import is_loadable
from ..checkpoint.position import Padding
from ..sources.contract import Allowance, Collector, Item
from .channel import Inbox, Kind, Outbox, Parcel, Receipt
from .failure import Failure
from .feed import Feed, Lookahead, Step
from .regroup import Regrouper

_STEPS_IN_USE = 2  # The script lets go of its own batch only once it has the next.
_MOST_STEPS_AHEAD = 256  # A script that skips batches by `continue` is seen to take thousands at once.


@dataclass
class _Sent:
    """A step that is on its way, and has not been handed out."""

    own: Step | None = None
    is_draft: bool = False
    receipts: list[Receipt] = field(default_factory=list)


class Sender(Feed):
    """Without an outbox, there is no other rank. `detach` copies this rank's own batch, if that is still to do."""

    def __init__(
        self,
        lookahead: Lookahead,
        outbox: Outbox | None,
        per_step: int,
        drop_last: bool,
        regrouper: Regrouper,
        detach: Callable[[Any], Any] | None,
    ) -> None:
        super().__init__(lookahead)
        self._outbox = outbox
        self.reads_for_others = outbox is not None
        self._regrouper = regrouper
        self._detach = detach
        self.per_step = per_step
        self.read_ahead = 2 * per_step
        self._fewest = per_step if drop_last else 1
        self._process = os.getpid()
        self._lock = threading.RLock()  # of the lookahead, the outbox and the fields below
        self._sent: deque[_Sent] = deque()
        self._spent: deque[list[Any]] = deque()  # past steps and their items, for the collector's thread to free
        self._is_worth_a_draft = False  # as the latest step was
        self._is_running = False  # from the first step until the last

    @property
    def _collector(self) -> Collector | None:
        return getattr(self.lookahead.reader, "collector", None)

    def padding(self) -> Padding | None:
        head = self._regrouper.head
        return Padding(head if is_loadable(head) else None)

    def restore_padding(self, padding: Padding) -> None:
        self._regrouper.head = padding.head
        self._regrouper.begun = True

    def _has_step(self) -> bool:
        """The batches before an error make none."""
        self.lookahead.fill(self.per_step)
        return len(self.lookahead.items) >= (self.per_step if self.lookahead.error else self._fewest)

    def _is_last(self, group: list[Item]) -> bool:
        """Stock reads the whole next step to find out. A collector can do most of that while the script trains."""
        lookahead = self.lookahead
        lookahead.fill(len(group) + (self._fewest if self._collector else self.per_step))
        return len(lookahead.items) - len(group) < self._fewest and lookahead.error is None

    def _peek(self) -> list[Item]:
        return list(islice(self.lookahead.items, self.per_step))

    def discard(self) -> bool:
        if not self._has_step():
            return False
        group = self._peek()
        try:
            self._regrouper.note(group)
        except Exception as error:
            self.lookahead.error = error
        for _ in group:
            self.lookahead.take()
        return True

    def step(self) -> Step | None:
        with self._lock:
            self._is_running = False
            if self._outbox is not None:
                self._outbox.count_step()
            try:
                group = self._send_this_step()
            except Exception as error:
                self._send_to_all(self._current(), Kind.FINAL, Failure(error, 0))
                self._see_delivered()
                raise
            step = self._see_delivered()
            for _ in group:
                self.lookahead.take()
            self._is_running = step is not None and not step[2]
        if self._is_running:
            self._work_ahead(spent=[step, *group])
        return step

    def _current(self) -> _Sent:
        if not self._sent:
            self._sent.append(_Sent())
        return self._sent[0]

    def _send_this_step(self) -> list[Item]:
        """Or what is left to send of it. Returns its batches."""
        if not self._has_step():
            if self.lookahead.error is not None:
                raise self.lookahead.error
            self._send_to_all(self._current(), Kind.FINAL)
            return []
        group = self._peek()
        if self._is_last(group):
            self._send(self._current(), Kind.FINAL, group)
        elif not self._sent:
            self._send(self._current(), Kind.STEP, group)
        elif self._sent[0].is_draft:
            self._send_to_all(self._sent[0], Kind.CONFIRMATION)
        return group

    def _see_delivered(self) -> Step | None:
        if self._outbox is not None:
            for receipt in self._sent[0].receipts:
                self._outbox.wait(receipt)
        return self._sent.popleft().own

    def _send(self, sent: _Sent, kind: Kind, group: list[Item]) -> None:
        """If this raises, nothing has been sent."""
        last = kind is Kind.FINAL
        parts, rows = self._regrouper.parts(group, last)
        steps = [(batch, valid_fraction, last, rows if last else None) for batch, valid_fraction in parts]
        own = steps[0] if self._detach is None else (self._detach(steps[0][0]), *steps[0][1:])
        if self._outbox is not None:
            parcel = self._outbox.pack(kind, steps)
            self._is_worth_a_draft = parcel.is_large
            self._post(self._outbox, sent, parcel)
        sent.own = own

    def _send_to_all(self, sent: _Sent, kind: Kind, content: Any = None) -> None:
        if self._outbox is not None:
            self._post(self._outbox, sent, self._outbox.pack_for_all(kind, content))

    @staticmethod
    def _post(outbox: Outbox, sent: _Sent, parcel: Parcel) -> None:
        sent.receipts.append(outbox.post(parcel))
        sent.is_draft = parcel.kind is Kind.DRAFT

    # Working ahead

    def _work_ahead(self, spent: list[Any]) -> None:
        collector = self._collector
        steps = min(self.window, _MOST_STEPS_AHEAD)
        if collector is None or self.lookahead.exhausted:
            self._send_ahead(may_draft=self._is_worth_a_draft)
        elif self._outbox is not None or steps > 1:  # Else torch's own prefetching is enough.
            unread_by_stock = self.per_step - len(self.lookahead.items)
            batches = unread_by_stock if collector.reads_leave_traces else steps * self.per_step
            self._spent.append(spent)
            collector.allow(Allowance(batches, self.per_step, self._on_news))

    def _on_news(self, has_all: bool) -> None:
        """In the collector's thread. Giving back a large batch's shared memory takes as long as sending it."""
        spent = self._spent
        while len(spent) > _STEPS_IN_USE:
            spent.popleft()
        for step_and_items in list(spent):
            del step_and_items[1:]
        self._send_ahead(may_draft=has_all)

    def _send_ahead(self, may_draft: bool) -> None:
        """Send the ordinary steps that have been read."""
        if self._outbox is None or self._regrouper.runs_users_code or not self._lock.acquire(blocking=False):
            return
        try:
            while self._is_running and self._send_one_ahead(may_draft):
                pass
        finally:
            self._lock.release()

    def _send_one_ahead(self, may_draft: bool) -> bool:
        start = len(self._sent) * self.per_step
        if self._sent and self._sent[-1].is_draft:
            if not self._has_step_at(start):
                return False
            self._send_to_all(self._sent[-1], Kind.CONFIRMATION)
        is_ordinary = self._has_step_at(start + self.per_step)
        group = self._upcoming(start, self.per_step) if is_ordinary or may_draft else []
        if len(group) < self.per_step:
            return False
        sent = _Sent()
        try:
            self._send(sent, Kind.STEP if is_ordinary else Kind.DRAFT, group)
        except Exception:  # It will be raised again when the step is due.
            return False
        self._sent.append(sent)
        return True

    def _has_step_at(self, start: int) -> bool:
        return bool(self._upcoming(start + self._fewest - 1, 1))

    def _upcoming(self, start: int, count: int) -> list[Item]:
        """Coming batches. They are fewer unless all have been read."""
        read = self.lookahead.items
        items = list(islice(read, start, start + count))
        if self._collector is not None and len(items) < count:
            items += self._collector.preview(max(start - len(read), 0), count - len(items))
        return items

    def close(self) -> None:
        if os.getpid() != self._process:  # A forked child shares the sockets, and must not write to them.
            return
        with self._lock:
            self._is_running = False
            if self._outbox is not None:
                self._outbox.finish(receipt for sent in self._sent for receipt in sent.receipts)
            self._sent.clear()
            self._spent = deque()


class SoleReader(Feed):
    """What is left of a `Sender` that has nothing to send, to collect or to cut."""

    def step(self) -> Step | None:
        self.lookahead.fill(1)
        rows = self.lookahead.items[0].rows if self.lookahead.items else None
        if (step := super().step()) is None:
            return None
        batch, valid_fraction, last, _ = step
        return batch, valid_fraction, last, rows if last else None


class Receiver(Feed):
    reads = False

    def __init__(self, lookahead: Lookahead, inbox: Inbox) -> None:
        super().__init__(lookahead)
        self._inbox = inbox

    def step(self) -> Step | None:
        return self._inbox.take()

    def close(self) -> None:
        self._inbox.finish()
