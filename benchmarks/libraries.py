"""Seconds per batch of another library's loader, as it is and prepared.

Token ids are the cheapest data that people train on, as there is nothing to decode. Bare integers show the fixed cost.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from tests import library_data as make
from tests.harness import alone

from .timing import accelerator_for, epochs_side_by_side, interleave, per_batch, summaries

SIZE, BATCH, TOKENS = 7_680, 32, 2048
SECONDS, FEWEST_ROUNDS, TURN = 10, 5, 10


def _compare(build, workers):
    with accelerator_for(True, stateful=True) as accelerator:
        loaders = {"native": build(BATCH, workers), "prepared": accelerator.prepare(build(BATCH, workers))}
        warm_up = epochs_side_by_side(loaders, TURN)
        rounds = max(FEWEST_ROUNDS, int(SECONDS / (sum(warm_up.values()) * SIZE / BATCH)))
        if workers:  # They would read ahead during the other's turn.
            return interleave({name: partial(per_batch, loader) for name, loader in loaders.items()}, 2 * rounds)
        return summaries([epochs_side_by_side(loaders, TURN) for _ in range(rounds)])


def _read_tokens(path, index):
    return {"id": index, "tokens": np.fromfile(path, np.int32, TOKENS, offset=4 * TOKENS * index)}


def _all_libraries(samples, tokens):
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        alone(partial(make.write_all, root, SIZE, tokens=tokens), patched=False, timeout=900)
        builders = {name: partial(getattr(make, name), root) for name in ("energon", "mosaic", "litdata", "webdataset")}
        reading = {"read": partial(_read_tokens, root / "tokens.bin")} if tokens else {}
        builders["nodes"] = partial(make.nodes, SIZE, **reading)
        return {
            f"{name}, {workers} workers, {samples}": alone(_compare, build, workers, patched=False, timeout=900)
            for name, build in builders.items()
            for workers in (0, 2)
        }


def run():
    return _all_libraries("tokens", TOKENS) | _all_libraries("integers", 0)
