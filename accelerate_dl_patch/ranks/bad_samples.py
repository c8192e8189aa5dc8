"""The bad samples of all ranks, as a list in the store. A rank looks at it only when it has something to add."""

import time
from collections.abc import Collection
from contextlib import suppress
from weakref import WeakKeyDictionary

import torch.distributed as dist

from .board import Board, current_board
from .rendezvous import timeout

_LIST = "bad samples"
_read_up_to: "WeakKeyDictionary[Board, int]" = WeakKeyDictionary()


def exchange(keys: Collection[int]) -> set[int]:
    """`Tally.exchange`. It waits for no other rank's script."""
    board = current_board()
    news: set[int] = set()
    if board is None:
        return news
    deadline = time.monotonic() + timeout().total_seconds()
    while not (board.keys.is_open or board.is_store_gone or time.monotonic() > deadline):
        time.sleep(0.01)  # Rank 0's thread has yet to name this job's keys.
    if board.is_store_gone or not board.keys.is_open:
        return news
    with suppress(dist.DistError):  # Without torchrun, the store ends with rank 0.
        number = board.keys.add(_LIST, 1)
        board.keys.put(f"{_LIST}/{number}", list(keys))
        for earlier in range(_read_up_to.get(board, 0) + 1, number):
            news.update(board.keys.get_all([f"{_LIST}/{earlier}"])[0])  # If it is not there yet, it is about to be.
        _read_up_to[board] = number
    return news
