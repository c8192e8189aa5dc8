"""The rows of a `datasets` stream that cannot be decoded, mapped or filtered."""

import gc
import importlib
import io
import json
import tempfile
import weakref
from functools import partial
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import accelerate_dl_patch
from tests.support.faults import gathered, told_by
from tests.support.harness import alone, make_accelerator, messages, on_ranks
from tests.support.hf_streams import Wrapper, generated

pytestmark = [pytest.mark.matrix, pytest.mark.usefixtures("quick_and_offline")]

ROWS = 20  # in each of two files


def files(folder, text=str, **options):
    paths = [folder / f"part{part}.jsonl" for part in range(2)]
    for part, path in enumerate(paths):
        rows = ({"id": each, "text": text(each)} for each in range(ROWS * part, ROWS * part + ROWS))
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return load("json", paths, folder, chunksize=150, **options)


def load(kind, paths, folder, **options):
    names = list(map(str, paths))
    return datasets.load_dataset(kind, data_files=names, split="train", streaming=True, cache_dir=folder, **options)


def check(bad, numbers):
    if bad.intersection(numbers):
        raise OSError("cannot identify image file")


def asynchronous(bad):
    async def function(row):
        check(bad, [row["id"]])
        return {}

    return function


STEPS = {
    "map": lambda stream, bad: stream.map(lambda row: check(bad, [row["id"]]) or {}),
    "map of a column": lambda stream, bad: stream.map(
        lambda number, index: check(bad, [number]) or {"other": 1}, with_indices=True, input_columns="id"
    ),
    "batched map": lambda stream, bad: stream.map(
        lambda ids: check(bad, ids) or {"other": ids}, input_columns="id", batched=True, batch_size=7
    ),
    "filter": lambda stream, bad: stream.filter(lambda row: not check(bad, [row["id"]])),
    "batched filter": lambda stream, bad: stream.filter(
        lambda batch: check(bad, batch["id"]) or [True] * len(batch["id"]), batched=True, batch_size=7
    ),
    "async map": lambda stream, bad: stream.map(asynchronous(bad)),
}
SHAPES = {
    "plain": lambda stream, step: step(stream),
    "after a shuffle": lambda stream, step: step(stream.shuffle(seed=0, buffer_size=12)),
    "before a shuffle": lambda stream, step: step(stream).shuffle(seed=0, buffer_size=12),
    "after a map": lambda stream, step: step(stream.map(lambda _: {"more": [1]})),
}


def error_in(stream, workers=0):
    return told_by(OSError, list, make_accelerator().prepare(DataLoader(stream, 3, num_workers=workers)))


@pytest.mark.parametrize("shape", SHAPES)
def test_an_error_names_the_file_and_the_row(shape, tmp_path):
    def run():
        return [error_in(SHAPES[shape](files(tmp_path), partial(step, bad={33}))) for step in STEPS.values()]

    for told in alone(run):
        assert f"The sample is row 13 of {tmp_path}/part1.jsonl, with {{'id': 33, " in told
        assert "It stops the data at step" in told


def test_a_worker_names_it_too_and_a_generators_row_has_its_shard():
    told = alone(lambda: error_in(STEPS["map"](generated(), {33}), workers=2))
    assert "The sample is row 3 of the shard `3`" in told


def test_a_row_that_cannot_be_found_again_is_named_by_its_fields(tmp_path):
    def run():
        changed = files(tmp_path).shuffle(seed=0, buffer_size=4).map(lambda row: {"text": "other"})
        return error_in(STEPS["batched map"](changed, {33}))

    told = alone(run)
    assert "The sample is the row with {'id': 33, 'text': 'other'}, which comes before " in told


def test_a_file_that_cannot_be_parsed_is_named_and_is_not_passed_over(tmp_path):
    def run():
        accelerate_dl_patch.apply(skip_errors=5)
        stream = files(tmp_path)
        (tmp_path / "part1.jsonl").write_text("{]\n")
        with pytest.raises(ValueError) as caught:
            list(make_accelerator().prepare(DataLoader(stream, 3)))
        return caught.value.__notes__

    assert f"The stream has been read up to row 0 of {tmp_path}/part1.jsonl." in alone(run)


@settings(max_examples=12, phases=["explicit", "generate"], suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    step=st.sampled_from(list(STEPS)),
    shape=st.sampled_from(list(SHAPES)),
    bad=st.sets(st.integers(0, 2 * ROWS - 1), min_size=1, max_size=4),
    workers=st.sampled_from([0, 0, 2]),
    world=st.integers(1, 2),
    dispatches=st.booleans(),
    cut=st.integers(1, 5),
)
@example("batched map", "plain", set(range(7, 15)), 0, 1, True, 2)
def test_bad_rows_at_seeded_places_cost_no_good_one(step, shape, bad, workers, world, dispatches, cut):
    def run(**options):
        accelerate_dl_patch.apply(skip_errors=len(bad))
        loader = DataLoader(stream.select_columns("id"), 3, num_workers=workers)
        return gathered(lambda: loader, dispatch_batches=dispatches, **options)

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        stream = SHAPES[shape](files(folder), lambda each: STEPS[step](each, bad))
        first, *others = on_ranks(world, lambda: run(save=(cut, folder / "saved")))
        assert all(other == first for other in others)
        for epoch in first:
            assert sorted(each for batch in epoch for each in batch) == sorted(set(range(2 * ROWS)) - bad)
        assert on_ranks(world, lambda: run(load=folder / "saved"))[0] == [first[0][cut:], first[1]]


def test_equal_rows_count_one_by_one(tmp_path):
    def run(most):
        accelerate_dl_patch.apply(skip_errors=most)
        stream = files(tmp_path, text=lambda number: None if number % 10 == 5 else "text").select_columns("text")
        loader = make_accelerator().prepare(DataLoader(stream.map(lambda row: {"length": len(row["text"])})))
        return [sum(1 for _ in loader) for _ in range(2)]

    assert alone(run, 4) == [36, 36]
    assert "one more than skip_errors=3" in alone(told_by, TypeError, run, 3)


@pytest.mark.parametrize("shape", ["plain", "after a shuffle"])
def test_rows_that_differ_only_in_a_list_are_told_apart_also_after_a_resume(shape, tmp_path):
    def loader():
        rows = [{"tokens": [each, 1], "source": "web"} for each in range(60)]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "tokens.parquet", row_group_size=16)
        stream = load("parquet", [tmp_path / "tokens.parquet"], tmp_path)

        def step(each):
            return each.map(lambda row: check(set(range(7, 60, 10)), row["tokens"][:1]) or {"id": row["tokens"][0]})

        return DataLoader(SHAPES[shape](stream, step), 3)

    def run(**options):
        accelerate_dl_patch.apply(skip_errors=5)
        return told_by(OSError, lambda: gathered(loader, **options))

    straight = alone(lambda: run(save=(9, tmp_path / "saved")))
    assert f"row 57 of {tmp_path}/tokens.parquet, with {{'source': 'web', 'tokens': [57, 1]}}" in straight
    assert alone(lambda: run(load=tmp_path / "saved")) == straight


def test_a_row_that_comes_twice_counts_once_and_a_batch_is_changed_in_place_once(tmp_path):
    def in_place(batch, **options):
        for place, number in enumerate(batch["id"]):
            check({5}, [number])
            batch["text"][place] += options["self"]
        return batch

    def run():
        accelerate_dl_patch.apply(skip_errors=1)
        stream = files(tmp_path).map(in_place, batched=True, batch_size=8, fn_kwargs={"self": "."}).repeat(2)
        return [text for batch in make_accelerator().prepare(DataLoader(stream, 3)) for text in batch["text"]]

    assert alone(run) == [f"{each}." for each in range(2 * ROWS) if each != 5] * 2


def test_a_worker_does_not_read_through_a_stream_in_which_every_row_fails(tmp_path):
    def run():
        accelerate_dl_patch.apply(skip_errors=3)
        return error_in(STEPS["map"](files(tmp_path), set(range(2 * ROWS))), workers=1)

    assert f"row 3 of {tmp_path}/part0.jsonl" in alone(run)


def test_a_stream_inside_a_wrapper_loses_its_bad_rows_and_the_scripts_own_pass_does_not():
    def run():
        accelerate_dl_patch.apply(skip_errors=1)
        stream = STEPS["map"](generated(), {33})
        seen = [each for batch in make_accelerator().prepare(DataLoader(Wrapper(stream), 3)) for each in batch.tolist()]
        return seen, told_by(OSError, list, stream)

    assert alone(run) == ([*range(33), *range(34, 40)], "cannot identify image file")


def images(folder, bad):
    good = io.BytesIO()
    importlib.import_module("PIL.Image").new("L", (2, 2)).save(good, "PNG")
    rows = [
        {"id": each, "image": {"bytes": b"-" if each in bad else good.getvalue(), "path": None}} for each in range(30)
    ]
    schema = datasets.Features({"id": datasets.Value("int64"), "image": datasets.Image()}).arrow_schema
    pq.write_table(pa.Table.from_pylist(rows, schema), folder / "images.parquet", row_group_size=8)
    return load("parquet", [folder / "images.parquet"], folder)


async def widths(batch):
    return {"width": [image.width for image in batch["image"]]}


DECODED = {
    "at the end": lambda stream: stream,
    "shuffled": lambda stream: stream.shuffle(seed=0, buffer_size=6),
    "as tensors": lambda stream: stream.with_format("numpy"),
    "for a map": lambda stream: stream.map(lambda row: {"width": row["image"].width}),
    "for a batched map": lambda stream: stream.map(
        lambda batch: {"width": [image.width for image in batch["image"]]}, batched=True, batch_size=4
    ),
    "for a batched filter": lambda stream: stream.filter(
        lambda batch: [image.width > 0 for image in batch["image"]], batched=True, batch_size=4
    ),
    "for a map of arrays": lambda stream: stream.with_format("numpy").map(
        lambda batch: {"mean": batch["image"].mean(axis=(1, 2))}, batched=True, batch_size=4
    ),
    "for an async batched map": lambda stream: stream.map(widths, batched=True, batch_size=4),
    "in threads": lambda stream: stream.decode(num_threads=2),
}


@pytest.mark.libraries
@pytest.mark.parametrize("name", DECODED)
def test_an_image_that_cannot_be_decoded(name, tmp_path):
    def loader():
        stream = DECODED[name](images(tmp_path, {9, 10, 29}))
        return DataLoader(stream, 2, collate_fn=lambda rows: {"id": torch.tensor([int(row["id"]) for row in rows])})

    def run(**options):
        accelerate_dl_patch.apply(skip_errors=3)
        with messages() as heard:
            return gathered(loader, epochs=1, **options)[0], heard

    pillow = pytest.importorskip("PIL")
    told = alone(lambda: told_by(pillow.UnidentifiedImageError, gathered, loader))
    assert any(f"sample is row {row} of {tmp_path}/images.parquet" in told for row in (9, 10))
    seen, heard = alone(lambda: run(save=(6, tmp_path / "saved")))
    assert sorted(each for batch in seen for each in batch) == sorted(set(range(30)) - {9, 10, 29})
    assert sorted(int(line.split()[5]) for line in heard if "leaves out" in line) == [9, 10, 29]
    assert alone(lambda: run(load=tmp_path / "saved"))[0] == seen[6:]


@pytest.mark.libraries
def test_the_option_leaves_a_healthy_stream_of_arrays_as_it_is(tmp_path):
    pytest.importorskip("PIL")

    def run():
        if accelerate_dl_patch.status().applied:
            accelerate_dl_patch.apply(skip_errors=3)
        loader = DataLoader(images(tmp_path, ()).with_format("numpy").batch(5), None)
        return [batch["image"].shape for batch in make_accelerator(dispatch_batches=False).prepare(loader)]

    assert alone(run) == alone(run, patched=False)


def test_a_stream_whose_function_is_a_method_of_its_owner_is_let_go_of():
    class Owner:
        def __init__(self):
            self.stream = generated().map(self.function)

        def function(self, row):
            return row

    def run():
        owner = Owner()
        accelerator = make_accelerator()
        assert len(list(accelerator.prepare(DataLoader(owner.stream, 4)))) == 10
        watched = weakref.ref(owner)
        del owner, accelerator
        gc.collect()
        return watched() is None

    assert alone(run)
