"""Gathering a step's results when ranks hold padding, or different numbers of samples."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import batches
from . import progress
from .rendezvous import script_rendezvous
from .transport import connected_if_possible


class RealRows(NamedTuple):
    """How many leading rows of a result belong to the current batch's real samples."""

    valid_fraction: float | None = None
    short: tuple[int, int] | None = None  # for a short last batch: the usual number of rows, and its own

    def __call__(self, rows: int) -> int:
        if self.short and rows == self.short[0]:  # as from `loss.repeat(batch_size)`
            rows = self.short[1]
        return rows if self.valid_fraction is None else math.ceil(round(rows * self.valid_fraction, 6))


def _through_the_hosts(sizes: list[list[int]]) -> list[Any] | None:
    """Every rank's sizes. Gathering them on the device would make the host wait for it. None without gloo."""
    progress.calls[progress.METRICS] += 1
    rendezvous = script_rendezvous(all_are_here=True)
    transport = None if rendezvous is None else connected_if_possible(rendezvous)
    if transport is None:
        return None
    table = torch.zeros(transport.size, len(sizes), 2, dtype=torch.int64, device="cpu")
    table[transport.rank] = torch.tensor(sizes, device="cpu")
    transport.wait(transport.start_sum(table), bounded=True)
    return table.tolist()


def gather_real(tensors: Any, real_rows: RealRows, gather: Callable[[Any], Any]) -> Any:
    """Concatenate each rank's real rows, for every tensor in the structure."""
    found = [torch.atleast_1d(leaf) for _, leaf in batches.leaves(tensors)]
    if not found:
        return tensors
    sizes = [[len(leaf), real_rows(len(leaf))] for leaf in found]
    everyones = _through_the_hosts(sizes) or gather(torch.tensor([sizes], device=found[0].device)).tolist()
    by_leaf = iter(zip(*everyones, strict=True))

    def gather_leaf(leaf: torch.Tensor) -> torch.Tensor:
        sizes_by_rank = next(by_leaf)
        longest = max(rows for rows, _ in sizes_by_rank)
        if all(real == longest for _, real in sizes_by_rank):
            return gather(leaf)
        leaf = torch.atleast_1d(leaf)
        everything = gather(torch.cat([leaf, leaf.new_zeros(longest - len(leaf), *leaf.shape[1:])]))
        return torch.cat([everything[rank * longest :][:real] for rank, (_, real) in enumerate(sizes_by_rank)])

    return batches.map_leaves(gather_leaf, tensors)
