"""The calls by which the patch follows what the ranks do together. Each goes on to the original, unchanged."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from ..patches import Function
from ..process import is_distributed
from ..ranks import progress
from ..ranks.board import close_board, current_board


def opening_the_board(stock: Function) -> Function:
    """For `PartialState.__init__`, which starts the process group unless the script has."""

    @functools.wraps(stock)
    def __init__(*args: Any, **kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return stock(*args, **kwargs)
        was_distributed = is_distributed()
        stock(*args, **kwargs)
        current_board(all_are_here=not was_distributed)
        return None

    return __init__


def closing_the_board(stock: Function) -> Function:
    """For `destroy_process_group`."""

    @functools.wraps(stock)
    def destroy_process_group(group: Any = None, *args: Any, **kwargs: Any) -> Any:
        if group is None or group is dist.group.WORLD:
            close_board()
        return stock(group, *args, **kwargs)

    return destroy_process_group


def counting(stock: Function) -> Function:
    """For a gather or barrier of Accelerate's."""

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            progress.calls[progress.GATHERS] += 1
            current_board(all_are_here=True)
        return stock(*args, **kwargs)

    return call


def after_wrapping(stock: Function) -> Function:
    """For `prepare_model`. All ranks build a `DistributedDataParallel` together."""

    @functools.wraps(stock)
    def prepare_model(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = stock(self, model, *args, **kwargs)
        if prepared is not model and isinstance(prepared, torch.nn.parallel.DistributedDataParallel):
            current_board(all_are_here=True)
        return prepared

    return prepare_model
