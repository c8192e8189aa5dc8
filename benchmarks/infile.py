"""Seconds from a load to the first batch, against the position in one large file.

Every contender gets the same records, each in its own format, and reads them in order from a warm page cache.
"""

import contextlib
import json
import random
import tempfile
import time
from collections import deque
from functools import partial
from itertools import islice
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from torch.utils.data import DataLoader

import tests.support.library_data  # noqa: F401  It lets Mosaic import without torchvision.
from tests.support import large_files
from tests.support.harness import alone

from .timing import accelerator_for, interleave

ROWS = 50_000
WIDTH = 4000  # bytes in a record, so the file has 200 MB
GROUP = 1000  # rows in a Parquet row group and in an Arrow record batch
BATCH = 32
ROUNDS = 5
FRACTIONS = (0.1, 0.5, 0.9)
SUFFIXES = ("jsonl", "parquet", "arrow")
CHUNK = 10 << 20  # the default of `datasets` for JSON


def _write(folder):
    from array_record.python.array_record_module import ArrayRecordWriter
    from streaming import MDSWriter

    noise = random.Random(0)
    records = [{"id": row, "text": noise.randbytes(WIDTH // 2).hex()} for row in range(ROWS)]
    large_files.write_jsonl(folder / "data.jsonl", records, GROUP)
    large_files.write_arrow(folder / "data.arrow", records, GROUP)
    pq.write_table(pa.Table.from_pylist(records), folder / "data.parquet", row_group_size=GROUP, compression="none")
    with MDSWriter(out=str(folder / "mds"), columns={"id": "int", "text": "str"}, size_limit=2**30) as writer:
        for record in records:
            writer.write(record)
    # One record to a group is what Grain advises for random access.
    with contextlib.closing(ArrayRecordWriter(str(folder / "data.array_record"), "group_size:1,uncompressed")) as file:
        for record in records:
            file.write(json.dumps(record).encode())


def _until_first(restore, step):
    """Times `restore`, which returns the batches, and checks that the first of them is the right one."""
    start = time.perf_counter()
    batches = iter(restore())
    first = next(batches)
    seconds = time.perf_counter() - start
    assert first["id"][0] == step * BATCH
    return seconds


def _prepared(accelerator, stream):
    # A new stream for each loader, so that the patch's changes to one never reach a stock contender.
    return accelerator.prepare(DataLoader(stream.with_format(None), BATCH))


def _states(patched, stream, steps):
    """The loader's state after each of the steps."""
    with accelerator_for(patched, stateful=True) as accelerator:
        loader = _prepared(accelerator, stream)
        batches = iter(loader)
        states = {}
        done = 0
        for step in steps:
            deque(islice(batches, step - done), 0)
            states[step] = loader.state_dict()
            done = step
        return states


def _accelerate(patched, stream, state, step):
    with accelerator_for(patched, stateful=True) as accelerator:
        loader = _prepared(accelerator, stream)

        def restore():
            loader.load_state_dict(state)
            return loader

        return _until_first(restore, step)


def _grain(folder, step):
    import grain

    source = grain.sources.ArrayRecordDataSource(str(folder / "data.array_record"))
    batches = grain.MapDataset.source(source).map(json.loads).batch(BATCH)
    # Without reader threads, which is Grain's quickest way to a first batch.
    data = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))

    def restore():
        iterator = iter(data)
        iterator.set_state({"next_index": step})
        return iterator

    return _until_first(restore, step)


def _mosaic(loader, step):
    def restore():
        state = {"epoch": 0, "sample_in_epoch": step * BATCH, "num_canonical_nodes": 1, "shuffle_seed": 1}
        loader.load_state_dict(state)
        return loader

    loader.dataset.next_epoch = 0
    seconds = _until_first(restore, step)
    loader.dataset._iterator.exit()  # Its threads would go on, at the cost of the next contenders.
    return seconds


def _zephon_pipeline(folder):
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    # It reads Mosaic's files. A resume replays the current chunk of work, so small chunks are its quickest way.
    data = Dataset.from_path("data", str(folder / "mds"))
    work = StaticMixtureWorkSource([data], {"data": 1.0}, chunk_size=BATCH, shuffle_shards=False)
    return Pipeline(work).batch(microbatch_size=BATCH)


def _zephon_state(folder, step):
    pipeline = _zephon_pipeline(folder)
    with contextlib.closing(iter(pipeline)) as batches:
        deque(islice(batches, step), 0)
        return pipeline.checkpoint()


def _zephon(folder, state, step):
    pipeline = _zephon_pipeline(folder)
    with contextlib.ExitStack() as stack:  # Its threads would go on, at the cost of the next contenders.

        def restore():
            pipeline.restore(state)
            batches = stack.enter_context(contextlib.closing(iter(pipeline)))
            return ({"id": [record.payload["id"] for record in batch.records]} for batch in batches)

        return _until_first(restore, step)


def _measure(folder):
    from streaming import StreamingDataLoader, StreamingDataset

    datasets.config.HF_HUB_OFFLINE = True
    mosaic = StreamingDataLoader(StreamingDataset(local=str(folder / "mds"), batch_size=BATCH), batch_size=BATCH)
    steps = [int(fraction * ROWS) // BATCH for fraction in FRACTIONS]
    contenders = {step: {"Grain": partial(_grain, folder, step)} for step in steps}
    for step in steps:
        contenders[step]["Mosaic"] = partial(_mosaic, mosaic, step)
        contenders[step]["Zephon"] = partial(_zephon, folder, _zephon_state(folder, step), step)
    for suffix in SUFFIXES:
        stream = large_files.stream([folder / f"data.{suffix}"], folder / "cache", CHUNK)
        for name, patched in (("stock", False), ("patched", True)):
            for step, state in _states(patched, stream, steps).items():
                contenders[step][f"{name}, {suffix}"] = partial(_accelerate, patched, stream, state, step)
    return {
        f"one 200 MB file, at {fraction:.0%}": interleave(contenders[step], ROUNDS)
        for fraction, step in zip(FRACTIONS, steps, strict=True)
    }


def run():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        alone(_write, folder, patched=False, timeout=900)
        return alone(_measure, folder, patched=False, timeout=900)
