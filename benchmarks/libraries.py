"""Seconds per batch of another library's loader, as it is and prepared."""

import tempfile
from functools import partial
from pathlib import Path

from tests import library_data as make
from tests.harness import alone

from .timing import accelerator_for, interleave, per_batch

SIZE, BATCH = 3_840, 32


def _compare(build):
    with accelerator_for(True, stateful=True) as accelerator:
        native = build()
        loaders = {"native": native, "prepared": accelerator.prepare(native)}  # one loader, so one set of workers
        return interleave({name: partial(per_batch, loader) for name, loader in loaders.items()}, 11)


def run():
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        alone(make.write_all, root, SIZE, patched=False, timeout=900)
        builders = {name: partial(getattr(make, name), root) for name in ("energon", "mosaic", "litdata", "webdataset")}
        builders["nodes"] = partial(make.nodes, 10 * SIZE)
        return {
            f"{name}, {workers} workers": alone(_compare, partial(build, BATCH, workers), patched=False, timeout=900)
            for name, build in builders.items()
            for workers in (0, 2)
        }
