"""Gathering a step's results when ranks hold padding, or different numbers of samples."""

from collections.abc import Callable
from typing import Any

import torch

from .. import batches


def gather_real(tensors: Any, keep: int | None, gather: Callable[[Any], Any]) -> Any:
    """Concatenate each rank's first `keep` rows, for every tensor in the structure."""
    found = [torch.atleast_1d(leaf) for _, leaf in batches.leaves(tensors)]
    if not found:
        return tensors
    sizes = [[len(leaf), len(leaf) if keep is None else min(keep, len(leaf))] for leaf in found]
    by_leaf = iter(zip(*gather(torch.tensor([sizes], device=found[0].device)).tolist(), strict=True))

    def gather_leaf(leaf: torch.Tensor) -> torch.Tensor:
        sizes_by_rank = next(by_leaf)
        longest = max(rows for rows, _ in sizes_by_rank)
        if all(real == longest for _, real in sizes_by_rank):
            return gather(leaf)
        leaf = torch.atleast_1d(leaf)
        everything = gather(torch.cat([leaf, leaf.new_zeros(longest - len(leaf), *leaf.shape[1:])]))
        return torch.cat([everything[rank * longest :][:real] for rank, (_, real) in enumerate(sizes_by_rank)])

    return batches.map_leaves(gather_leaf, tensors)
