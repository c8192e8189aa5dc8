"""Seconds per batch of another library's loader, as it is and prepared.

Token ids are the cheapest data that people train on, as there is nothing to decode. Bare integers show the fixed cost.
"""

import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from tests.support import library_data as make
from tests.support.harness import alone, on_ranks

from .timing import accelerator_for, epochs_side_by_side, interleave, per_batch, summaries, training_step

LIBRARIES = ("energon", "mosaic", "litdata", "webdataset", "nodes")
SIZE, BATCH, TOKENS = 7_680, 32, 2048
ROUNDS, TURN = 16, 20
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


def _compare_on_ranks(build):
    with accelerator_for(True, stateful=True) as accelerator:
        native = build()
        loaders = {"native": native, "prepared": accelerator.prepare(native)}

        def epoch(loader):
            accelerator.wait_for_everyone()
            return per_batch(loader, training_step)

        return interleave({name: partial(epoch, loader) for name, loader in loaders.items()}, ROUNDS // 2)


def _read_tokens(path, index):
    return {"id": index, "tokens": np.fromfile(path, np.int32, TOKENS, offset=4 * TOKENS * index)}


def _builders(root, tokens):
    root.mkdir()
    alone(partial(make.write_all, root, SIZE, tokens=tokens), patched=False, timeout=900)
    reading = {"read": partial(_read_tokens, root / "tokens.bin")} if tokens else {}
    builders = {name: partial(getattr(make, name), root) for name in LIBRARIES}
    return builders | {"nodes": partial(make.nodes, SIZE, **reading)}


def _on_one(builders, name, workers):
    build, side_by_side = partial(builders[name], BATCH, workers), (name, workers) in IDLE_BETWEEN_BATCHES
    return alone(_compare, build, side_by_side, patched=False, timeout=900)


def _on_two(builders, name):
    return on_ranks(2, _compare_on_ranks, partial(builders[name], BATCH, 0), patched=False, timeout=900)[0]


def run():
    report = {}
    with tempfile.TemporaryDirectory() as folder:
        tokens, integers = _builders(Path(folder, "tokens"), TOKENS), _builders(Path(folder, "integers"), 0)
        for name, workers in product(LIBRARIES, (0, 2)):
            report[f"{name}, {workers} workers, tokens"] = _on_one(tokens, name, workers)
        for name in LIBRARIES:
            report[f"{name}, two ranks, 10 ms step"] = _on_two(tokens, name)
        for name in ("litdata", "nodes"):  # the quickest
            report[f"{name}, 0 workers, integers"] = _on_one(integers, name, 0)
    return report
