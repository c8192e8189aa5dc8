"""Two ranks whose shards differ in length, and a loop over them."""

from torch.utils.data import DataLoader

from accelerate_dl_patch import already_sharded
from tests.support.data import Stream
from tests.support.harness import (
    rank,
)


def unequal_shards():
    return already_sharded(DataLoader(Stream(*[(9, 0), (12, 9)][rank()])))


def train(accelerator, loader, each_step=lambda: None):
    seen = []
    for batch in loader:
        seen += accelerator.gather_for_metrics(batch).tolist()
        each_step()
    return sorted(seen)
