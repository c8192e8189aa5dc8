"""Values that rank 0 leaves in the store for the other ranks, without waiting for them.

Any rank may be alone in what it does. So a value is filed under the place in the script at which it is needed, and a
rank waits for it only until rank 0 is seen to have gone past.
"""

import inspect
import os
import traceback
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

from ..checkpoint.files import digest
from ..sources.contract import Relay
from . import progress
from .board import Board, RankStatus
from .rendezvous import Call, Rendezvous, script_rendezvous

T = TypeVar("T")

_MOST_KEPT = 8192  # values that not all ranks have taken, as after a pass of rank 0 alone
_MOST_REPEATED = 64
_LATEST = "relay/latest"
_CALLERS = 4
# A progress bar takes other lines on the ranks that do not show it.
_GO_BETWEENS = ("accelerate", "accelerate_dl_patch", "contextlib", "rich", "torch", "tqdm")


def script_place() -> str:
    """A name for the script's lines that have led here. Nodes may keep the script in different folders."""
    lines = (
        (os.path.basename(frame.f_code.co_filename), line)
        for frame, line in traceback.walk_stack(inspect.currentframe())
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _GO_BETWEENS
    )
    return digest(list(islice(lines, _CALLERS)))


@dataclass
class _RelayCounts:
    """Of this rank's relays."""

    prepares: Counter[str] = field(default_factory=Counter)  # by place
    passes: Counter[str] = field(default_factory=Counter)  # by place, since the latest collective
    collective_count: int = -1
    sent: deque[str] = field(default_factory=deque)


_histories: "WeakKeyDictionary[Board, _RelayCounts]" = WeakKeyDictionary()


def for_prepare(subject: str) -> Relay | None:
    """Ranks may prepare a loader one after the other, as under `main_process_first`, so collectives have no say."""
    rendezvous = script_rendezvous()
    if rendezvous is None:
        return None
    prepares = _histories.setdefault(rendezvous.board, _RelayCounts()).prepares
    place = f"{subject}/{script_place()}"
    prepares[place] += 1
    return _StoreRelay(rendezvous, f"relay/{place}/{prepares[place]}", occasion=None, last_number=0)


def for_pass(subject: str, last_number: float) -> Relay | None:
    """After `last_number`, each rank keeps its own values."""
    rendezvous = script_rendezvous()
    if rendezvous is None:
        return None
    history = _histories.setdefault(rendezvous.board, _RelayCounts())
    if history.collective_count != progress.collective_count():
        history.collective_count = progress.collective_count()
        history.passes.clear()
    occasion = f"{subject}/{history.collective_count}"
    place = f"{occasion}/{script_place()}"
    history.passes[place] += 1
    return _StoreRelay(rendezvous, f"relay/{place}/{history.passes[place]}", occasion, last_number)


class _StoreRelay(Relay):
    def __init__(self, rendezvous: Rendezvous, name: str, occasion: str | None, last_number: float) -> None:
        """`occasion` is what ranks have in common that begin the same pass in different branches of the script."""
        self.is_sender = rendezvous.rank == 0
        self._rendezvous = rendezvous
        self._board = rendezvous.board
        self._name = name
        self._occasion = occasion
        self._last_number = last_number
        self._is_first = True
        self._is_from_other_branch = False
        self._is_alone = False
        self._recent: dict[int, Any] = {}  # for the reads that one rank repeats after a fault

    def collective_count(self) -> int:
        return progress.collective_count()

    def share(self, number: int, own: T) -> T:
        if number in self._recent:
            return self._recent[number]
        if self._is_alone or number > self._last_number or self._board.is_store_gone:
            return own
        shared = None
        with suppress(dist.DistError):  # Without torchrun, the store ends with rank 0.
            shared = self._send(number, own) if self.is_sender else self._receive(number)
        self._is_first = False
        self._is_alone = shared is None
        if shared is None:
            return own
        self._recent[number] = shared
        if len(self._recent) > _MOST_REPEATED:
            del self._recent[next(each for each in self._recent if each)]  # The pass's opening is always repeated.
        return shared

    def _send(self, number: int, value: T) -> T:
        keys = self._board.keys
        sent = _histories[self._board].sent
        sent.append(f"{self._name}/{number}")
        keys.put(sent[-1], value)
        if self._is_first and self._occasion is not None:
            keys.put(_LATEST, (self._occasion, self._name))
        if len(sent) > _MOST_KEPT:
            self._delete(sent.popleft())
        return value

    def _receive(self, number: int) -> Any:
        keys = self._board.keys
        key = f"{self._name}/{number}"
        self._wait_for(key)
        if self._board.is_store_gone:
            return None
        value = keys.get(key)
        if value is None:
            return self._from_other_branch(number) if self._is_first else None
        if not self._is_from_other_branch and keys.add(f"{key}/taken", 1) == self._board.size - 1:
            self._delete(key)
        return value

    def _wait_for(self, key: str) -> None:
        has_gone_past = self._rendezvous.has_gone_past()

        def is_settled(status: RankStatus) -> bool:
            return self._board.keys.has(key) or has_gone_past(status)

        list(self._rendezvous.statuses([0], is_settled, Call("", "choose the order of the data")))

    def _from_other_branch(self, number: int) -> Any:
        """This may also be a peek before that pass, so the values are left for whoever else needs them."""
        occasion, name = self._board.keys.get(_LATEST) or ("", "")
        if occasion != self._occasion:
            return None
        self._name = name
        self._is_from_other_branch = True
        return self._board.keys.get(f"{name}/{number}")

    def _delete(self, key: str) -> None:
        self._board.keys.remove(key)
        self._board.keys.delete(f"{key}/taken")
