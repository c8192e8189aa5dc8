"""Rank 0 reads, and sends every other rank its own batch.

Stock joins a step's batches, broadcasts the whole and slices it on every rank, which works for tensors of one shape
only. Sending each batch as it is works for anything that pickles, and an error can travel the same way.
"""

from collections.abc import Callable
from itertools import islice
from typing import Any

from ..checkpoint.encoding import is_loadable
from ..checkpoint.position import Padding
from ..sources.contract import Item
from . import wire
from .failure import Failure
from .feed import Feed, Lookahead, Step
from .regroup import Regrouper
from .transport import Messenger, Transport


class Sender(Feed):
    """`replicas` neighbouring ranks form one model-parallel group and get the same batch."""

    def __init__(
        self,
        lookahead: Lookahead,
        transport: Transport | None,
        replicas: int,
        per_step: int,
        drop_last: bool,
        regrouper: Regrouper,
    ) -> None:
        super().__init__(lookahead)
        self._replicas = replicas
        self._regrouper = regrouper
        self._messenger = Messenger(transport) if transport else None
        self._others = range(1, transport.size if transport else 1)
        self._addressed = {rank // replicas for rank in self._others}
        self.per_step = per_step
        self.read_ahead = 2 * per_step
        self._fewest = per_step if drop_last else 1

    def padding(self) -> Padding | None:
        head = self._regrouper.head
        return Padding(head if is_loadable(head) else None)

    def restore_padding(self, padding: Padding) -> None:
        self._regrouper.head = padding.head
        self._regrouper.begun = True

    def _has_step(self, after: int = 0) -> bool:
        """Whether a step follows the first `after` batches. The batches before an error make none."""
        self.lookahead.fill(after + self.per_step)
        return len(self.lookahead.items) - after >= (self.per_step if self.lookahead.error else self._fewest)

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
        if self._messenger is not None:
            self._messenger.count_step()
        group: list[Item] = []
        try:
            if self._has_step():
                group = self._peek()
                last = not self._has_step(after=len(group)) and self.lookahead.error is None
                parts, rows = self._regrouper.parts(group, last)
                steps: list[Step | None] = [
                    (batch, valid_fraction, last, rows if last else None) for batch, valid_fraction in parts
                ]
            elif self.lookahead.error is not None:
                raise self.lookahead.error
            else:
                steps = [None] * (len(self._others) + 1)
            packed = {owner: wire.Message(steps[owner]) for owner in self._addressed}
        except Exception as error:
            self._send(dict.fromkeys(self._addressed, wire.Message(Failure(error, 0))))
            raise
        self._send(packed)
        for _ in group:
            self.lookahead.take()
        return steps[0]

    def close(self) -> None:
        if self._messenger is not None:
            self._messenger.close()

    def _send(self, packed: dict[int, wire.Message]) -> None:
        if self._messenger is not None:
            self._messenger.send((rank, packed[rank // self._replicas]) for rank in self._others)


class Receiver(Feed):
    reads = False

    def __init__(self, lookahead: Lookahead, transport: Transport, pin: Callable[[Any], Any] | None) -> None:
        super().__init__(lookahead)
        self._messenger = Messenger(transport)
        self._pin = pin
        self._begun = False

    def step(self) -> Step | None:
        self._messenger.count_step()
        # Rank 0 is known to be in the loop, and may need hours to replay a stream up to the first batch.
        step = self._messenger.receive(0, bounded=self._begun)
        self._begun = True
        return (self._pin(step[0]), *step[1:]) if step and self._pin else step

    def close(self) -> None:
        self._messenger.close()
