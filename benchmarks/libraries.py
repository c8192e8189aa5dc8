"""Seconds per batch of another library's loader, as it is and prepared.

Token ids are the cheapest data that people train on, as there is nothing to decode. Bare integers show the fixed cost.
"""

import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from tests import library_data as make
from tests.harness import alone

from .timing import accelerator_for, epochs_side_by_side, interleave, per_batch, summaries

LIBRARIES = ("energon", "mosaic", "litdata", "webdataset", "nodes")
SIZE, BATCH, TOKENS = 7_680, 32, 2048
ROUNDS, TURN = 30, 20
# Short turns are steadier than whole epochs. But workers and Mosaic's threads go on during the other's turn, and
# Energon freezes the garbage collector for the whole process.
IDLE_BETWEEN_BATCHES = {("litdata", 0), ("webdataset", 0), ("nodes", 0)}


def _compare(build, side_by_side):
    with accelerator_for(True, stateful=True) as accelerator:
        if side_by_side:
            # Two equal loaders differ by up to 2% for as long as they live, so each round has a pair of its own.
            pairs = ({"native": build(), "prepared": accelerator.prepare(build())} for _ in range(ROUNDS + 1))
            return summaries([epochs_side_by_side(pair, TURN) for pair in pairs][1:])
        native = build()
        loaders = {"native": native, "prepared": accelerator.prepare(native)}
        return interleave({name: partial(per_batch, loader) for name, loader in loaders.items()}, ROUNDS)


def _read_tokens(path, index):
    return {"id": index, "tokens": np.fromfile(path, np.int32, TOKENS, offset=4 * TOKENS * index)}


def _measure(samples, tokens, cases):
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        alone(partial(make.write_all, root, SIZE, tokens=tokens), patched=False, timeout=900)
        builders = {name: partial(getattr(make, name), root) for name in LIBRARIES}
        reading = {"read": partial(_read_tokens, root / "tokens.bin")} if tokens else {}
        builders["nodes"] = partial(make.nodes, SIZE, **reading)
        return {
            f"{name}, {workers} workers, {samples}": alone(
                _compare,
                partial(builders[name], BATCH, workers),
                (name, workers) in IDLE_BETWEEN_BATCHES,
                patched=False,
                timeout=900,
            )
            for name, workers in cases
        }


def run():
    quickest = [("litdata", 0), ("nodes", 0)]
    return _measure("tokens", TOKENS, product(LIBRARIES, (0, 2))) | _measure("integers", 0, quickest)
