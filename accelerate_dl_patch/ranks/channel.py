"""The one-way line from rank 0 to the other ranks, on which steps travel before the script asks for them.

Rank 0 posts without waiting, and on each other rank a thread receives. A *draft* is a step that may yet turn out to be
the epoch's last. The message after it confirms it or replaces it.

The scripts' threads do all the waiting that can time out, and raise all errors. So a rank that is late, or has gone,
matters only to a script that asks for a step which it has not got.
"""

import os
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from ..background import Background
from . import wire
from .failure import Failure
from .feed import Step
from .transport import FOREVER, Conversation, Transport, hang_up

_LARGE_BYTES = 128 * 1024  # A smaller message takes no longer than the confirmation of its draft would.


class Kind(Enum):
    STEP = auto()  # which others follow
    DRAFT = auto()
    CONFIRMATION = auto()
    FINAL = auto()  # a last step, None for no step at all, or a `Failure`
    LEFT = auto()  # Rank 0 has left the loop.


class Parcel(NamedTuple):
    """Packed for the ranks of each model-parallel group."""

    kind: Kind
    messages: Mapping[int, wire.Message]

    @property
    def is_large(self) -> bool:
        return any(message.size >= _LARGE_BYTES for message in self.messages.values())


class Receipt(NamedTuple):
    sends: list[Any]  # gloo's, which keep their tensors alive
    error: RuntimeError | None


class _Endpoints:
    """A confirmation is tiny and a step is not, so each has an endpoint that expects its size."""

    def __init__(self) -> None:
        self._usual = wire.Endpoint()
        self._verdicts = wire.Endpoint()

    def after(self, kind: Kind | None) -> wire.Endpoint:
        return self._verdicts if kind is Kind.DRAFT else self._usual


class Outbox(Conversation):
    """`replicas` neighbouring ranks form one model-parallel group and get the same batch."""

    def __init__(self, transport: Transport, replicas: int) -> None:
        super().__init__(transport)
        self._group = transport.group
        self._owners = {rank: rank // replicas for rank in range(1, transport.size)}
        self._endpoints: dict[int, _Endpoints] = defaultdict(_Endpoints)
        self._latest: Kind | None = None
        self._asked = 0

    def count_step(self) -> None:
        super().count_step()
        self._asked += 1

    def pack(self, kind: Kind, contents: list[Any]) -> Parcel:
        """`contents` has an entry for each model-parallel group."""
        owners = set(self._owners.values())
        return Parcel(kind, {owner: wire.Message((kind.value, self._asked, contents[owner])) for owner in owners})

    def pack_for_all(self, kind: Kind, content: Any = None) -> Parcel:
        return Parcel(kind, dict.fromkeys(self._owners.values(), wire.Message((kind.value, self._asked, content))))

    def post(self, parcel: Parcel) -> Receipt:
        """It neither waits nor raises."""
        receipt = Receipt([], None)
        for rank, owner in self._owners.items():
            try:
                for tensor in self._endpoints[rank].after(self._latest).tensors(parcel.messages[owner]):
                    receipt.sends.append(self._group.send([tensor], rank, self._tag))
            except RuntimeError as error:
                receipt = Receipt(receipt.sends, error.with_traceback(None))
        self._latest = parcel.kind
        return receipt

    def wait(self, receipt: Receipt) -> None:
        """Until all ranks have it."""
        with self._transport.talking_to("a rank that it sends batches to"):
            while receipt.sends:
                receipt.sends.pop().wait(self._transport.timeout)
            if receipt.error is not None:
                raise receipt.error

    def finish(self, pending: Iterable[Receipt]) -> None:
        """gloo cannot take a message back, so those that nobody wants any more are seen through in the background."""
        self.close_but_keep_count()
        if self._latest is None:
            return
        sends = [send for receipt in pending for send in receipt.sends]
        if self._latest is not Kind.FINAL:
            sends += self.post(self.pack_for_all(Kind.LEFT)).sends
        if sends:
            Background("sender", lambda: _see_through(sends), lambda: hang_up(self._group)).let_finish()


def _see_through(sends: list[Any]) -> None:
    for send in sends:
        with suppress(RuntimeError):  # That rank has gone.
            send.wait(FOREVER)


class _LostError(Exception):
    """Its cause is gloo's error, which is thereby told from one of unpickling or pinning."""


class Inbox(Conversation):
    """`detach` pins or copies a batch as it arrives."""

    def __init__(self, transport: Transport, detach: Callable[[Any], Any] | None) -> None:
        super().__init__(transport)
        self._group = transport.group
        self._detach = detach
        self._process = os.getpid()
        self._arrivals: queue.SimpleQueue[Step | Failure | Exception | None] = queue.SimpleQueue()
        self._thread: Background | None = None
        self._changed = threading.Condition()
        self._asked = 0
        self._is_closed = False

    # In the script's thread

    def take(self) -> Step | None:
        self.count_step()
        with self._changed:
            self._asked += 1
            self._changed.notify()
        # Rank 0 is known to be in the loop, and may need hours to replay a stream up to the first batch.
        seconds = None if self._thread is None else self._transport.timeout.total_seconds()
        self._thread = self._thread or Background("receiver", self._work, self._hang_up)
        try:
            arrival = self._arrivals.get(timeout=seconds)
        except queue.Empty:
            self._hang_up()
            raise self._transport.lose("rank 0", "Timed out.") from None
        if isinstance(arrival, _LostError):
            raise self._transport.lose("rank 0", str(arrival)) from arrival.__cause__
        if isinstance(arrival, Exception):
            raise arrival
        return arrival.reraise() if isinstance(arrival, Failure) else arrival

    def finish(self) -> None:
        self.close_but_keep_count()
        if self._thread is not None and os.getpid() == self._process:
            self._stop_asking()
            self._thread.let_finish()
            self._arrivals = queue.SimpleQueue()

    def _stop_asking(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _hang_up(self) -> None:
        self._stop_asking()
        hang_up(self._group)

    # In the receiver's thread

    def _work(self) -> None:
        try:
            self._receive_all()
        except Exception as error:
            self._arrivals.put(error)

    def _receive_all(self) -> None:
        endpoints = _Endpoints()
        kind = None
        draft = None
        asked_by_rank_zero = 0
        while kind is not Kind.FINAL and self._catches_up_with(asked_by_rank_zero):
            number, asked_by_rank_zero, content = endpoints.after(kind).read(self._receive)
            kind = Kind(number)
            if kind is Kind.LEFT:
                raise _LostError("It has left the loop.")
            if self._is_closed:
                continue
            content = draft if kind is Kind.CONFIRMATION else self._detached(content)
            draft = content if kind is Kind.DRAFT else None
            if kind is not Kind.DRAFT:
                self._arrivals.put(content)
            del content  # It must not outlive the script's use of it.

    def _catches_up_with(self, asked: int) -> bool:
        """So this rank holds no more than rank 0 has read ahead, and rank 0 notices if it has left the loop alone."""
        with self._changed:
            self._changed.wait_for(lambda: self._asked >= asked or self._is_closed)
            return self._asked >= asked

    def _receive(self, tensor: torch.Tensor) -> None:
        try:
            self._group.recv([tensor], 0, self._tag).wait(FOREVER)
        except RuntimeError as error:
            raise _LostError(str(error)) from error

    def _detached(self, content: Any) -> Any:
        if self._detach is None or not isinstance(content, tuple):
            return content
        try:
            return self._detach(content[0]), *content[1:]
        except Exception as error:
            return error
