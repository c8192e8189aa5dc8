"""What it costs ranks to dispatch batches, and to agree on the end."""

import time
from functools import partial

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from accelerate_dl_patch import already_sharded
from accelerate_dl_patch.ranks.channel import Inbox
from tests.support.harness import on_ranks, rank, world_size

from .timing import accelerator_for, interleave, prepared_per_batch, training_step

SMALL, LARGE = (8, 1024), (32, 3, 224, 224)  # 32 KB and 19 MB


class Ready(IterableDataset):
    """Batches that cost nothing to read."""

    def __init__(self, shape, count):
        self.batch, self.count = torch.ones(shape), count

    def __iter__(self):
        return iter([self.batch] * self.count)


def _send_and_receive(shape, steps):
    batch = torch.ones(shape)
    dist.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        dist.send(batch, 1) if rank() == 0 else dist.recv(torch.empty(shape), 0)
    return (time.perf_counter() - start) / steps


def _dispatch(shape, steps):
    def loader():
        return DataLoader(Ready(shape, 2 * steps), None)

    contenders = {
        "bare send and receive": partial(_send_and_receive, shape, steps),
        "stock": partial(prepared_per_batch, loader, patched=False),
        "patched": partial(prepared_per_batch, loader, patched=True),
    }
    return interleave(contenders, 5)


def _agreement():
    def loader():
        return already_sharded(DataLoader(Ready((8,), 100), None))

    measure = partial(prepared_per_batch, loader, patched=True, pause=training_step)
    return interleave({"no agreement": partial(measure, even_batches=False), "agreement": measure}, 9)


def _bytes_received(patched):
    """Counted at the calls that receive a tensor, on a rank that does not read."""
    total, steps = [0], 10

    def counting(function):
        def call(*args, **kwargs):
            total[0] += sum(each.nbytes for each in args if torch.is_tensor(each))
            return function(*args, **kwargs)

        return call

    Inbox._receive = counting(Inbox._receive)
    dist.broadcast = dist.distributed_c10d.broadcast = counting(dist.broadcast)
    with accelerator_for(patched) as accelerator:
        for _ in accelerator.prepare(DataLoader(Ready(SMALL, steps * world_size()), None)):
            pass
    return total[0] // steps


def _in_group(function, *args):
    dist.init_process_group("gloo")
    return function(*args)


def run():
    def on_two(*call):
        return on_ranks(2, _in_group, *call, patched=False, timeout=900)[1]

    received = {
        f"{name}, {world} ranks": on_ranks(world, _bytes_received, patched, patched=False)[1]
        for name, patched in (("stock", False), ("patched", True))
        for world in (2, 4, 8)
    }
    return {
        "dispatch per step, 32 KB": on_two(_dispatch, SMALL, 400),
        "dispatch per step, 19 MB": on_two(_dispatch, LARGE, 30),
        "10 ms step": on_two(_agreement),
        "bytes received per step, 32 KB": received,
    }
