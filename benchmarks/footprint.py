"""Memory, checkpoint size and save time, at a usual size and at ten times that."""

import tempfile
import time
from functools import partial
from pathlib import Path

import datasets
import psutil
from torch.utils.data import DataLoader

from accelerate_dl_patch import FeistelSampler
from tests.support.harness import alone

from .timing import accelerator_for, summary


def _rows(shards, each):
    for shard in shards:
        yield from ({"id": shard * each + row, "tokens": list(range(row % 99, row % 99 + 128))} for row in range(each))


def _stream(size):
    rows = datasets.IterableDataset.from_generator(_rows, gen_kwargs={"shards": [0], "each": size})
    return DataLoader(rows.shuffle(seed=0, buffer_size=1000), 8, collate_fn=len)


LOADERS = {
    "shuffle=True": (1_000_000, lambda size: DataLoader(range(size), 32, shuffle=True)),
    "FeistelSampler": (1_000_000, lambda size: DataLoader(range(size), 32, sampler=FeistelSampler(size))),
    "datasets stream": (20_000, _stream),
}


def _epoch(make, patched):
    """Resident memory above the start of the epoch, sampled through it."""
    process, samples, saves = psutil.Process(), [], []
    with accelerator_for(patched) as accelerator, tempfile.TemporaryDirectory() as folder:
        loader = accelerator.prepare(make())
        before = process.memory_info().rss
        for step, _ in enumerate(loader):
            if step % 250 == 0:
                samples.append((process.memory_info().rss - before) / 1e6)
        result = {"peak MB, first tenth": max(samples[: len(samples) // 10]), "peak MB": max(samples)}
        for step, _ in enumerate(loader if patched else ()):
            if step >= 300:
                start = time.perf_counter()
                accelerator.save_state(folder)
                saves.append(1000 * (time.perf_counter() - start))
            if len(saves) == 9:
                size = sum(path.stat().st_size for path in Path(folder).rglob("dl_*"))
                return result | {"checkpoint KB": size / 1000, "save_state ms": summary(saves)["median"]}
    return result


def run():
    return {
        f"{name}, {size:,} samples, {'patched' if patched else 'stock'}": alone(
            _epoch, partial(make, size), patched, patched=False, timeout=900
        )
        for name, (usual, make) in LOADERS.items()
        for size in (usual, 10 * usual)
        for patched in ((False, True) if name == "shuffle=True" else (True,))
    }
