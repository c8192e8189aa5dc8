"""A `datasets` stream resumes in the middle of a file: with stock's rows, and without reading the file's top."""

import codecs
import copy
import json
import pickle
from functools import partial
from itertools import islice

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

from accelerate_dl_patch.checkpoint import encoding
from accelerate_dl_patch.integrations.datasets.pipeline import make_resumable, seek_limits
from accelerate_dl_patch.integrations.datasets.seeking import arrow
from accelerate_dl_patch.state.snapshot import Snapshot
from tests.support import large_files as files
from tests.support.harness import Script, alone, check_every_cut, messages, plain, rank, world_size

pytestmark = [pytest.mark.matrix, pytest.mark.usefixtures("quick_and_offline")]


def patched(stock, state=None):
    stream = copy.deepcopy(stock)
    assert make_resumable(stream)
    if state is not None:
        saved = encoding.to_bytes(encoding.encode(Snapshot(state)))
        stream.load_state_dict(encoding.decode(encoding.from_bytes(saved)).thaw())
    return stream


def state_after(stream, count):
    rows = iter(stream)
    assert len(list(islice(rows, count))) == count
    return stream.state_dict()


def check_resumes(stock, every=5):
    """From many rows, and from a later row of the resumed pass, the rest is stock's."""
    wanted = list(stock)
    stream = patched(stock)
    seen = [(row, stream.state_dict()) for row in stream]
    assert [row for row, _ in seen] == wanted
    with messages() as heard:
        for done in range(1, len(wanted), every):
            resumed = patched(stock, seen[done - 1][1])
            rest = [(row, resumed.state_dict()) for row in resumed]
            assert [row for row, _ in rest] == wanted[done:], f"after {done} rows"
            more = len(rest) // 3
            assert list(patched(stock, rest[more][1])) == wanted[done + more + 1 :], f"after {done} and {more} rows"
    assert heard == []


FLOAT_IDS = datasets.Features({"id": datasets.Value("float32"), "text": datasets.Value("string")})
PIPELINES = {
    "plain": lambda stream: stream,
    "shuffle": lambda stream: stream.shuffle(seed=1, buffer_size=9),
    "map, filter": lambda stream: stream.map(lambda row: {"twice": 2 * row["id"]}).filter(lambda row: row["id"] % 3),
    "batched map": lambda stream: stream.map(lambda rows: {"id": rows["id"][::-1]}, batched=True, batch_size=5),
    "cast": lambda stream: stream.cast(FLOAT_IDS),
}


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("suffix", files.SEEKABLE[:3])
def test_resumes_with_stock_rows(suffix, pipeline, tmp_path):
    stream = files.stream(files.write(tmp_path, suffix, 30, files=2), tmp_path)
    check_resumes(PIPELINES[pipeline](stream), every=13)


def test_batches_that_end_inside_a_table_survive_a_resume_after_every_row(tmp_path):
    stock = PIPELINES["batched map"](files.stream(files.write(tmp_path, "arrow", 30), tmp_path))
    state = None
    for wanted in stock:
        stream = patched(stock, state)
        rows = iter(stream)
        assert next(rows) == wanted
        state = stream.state_dict()


RECORDS = files.rows(40)
MIXED = [{"id": row, "text": row if row == 20 else f"word{row}"} for row in range(70)]
ODD_JSON = {
    "CRLF": files.lines(RECORDS, "\r\n"),
    "blank lines": files.lines(RECORDS, "\n\n\n"),
    "BOM": codecs.BOM_UTF8 + files.lines(RECORDS),
    "no final newline": files.lines(RECORDS).rstrip(),
    "array": json.dumps(RECORDS, indent=1).encode(),
    "missing columns": files.lines(RECORDS[:20] + [{"id": row} for row in range(90)]),
    "wide characters": "".join(f'{{"id": {row}, "text": "{"é語" * 9}"}}\n' for row in range(40)).encode(),
}


@pytest.mark.parametrize("name", ODD_JSON)
def test_json_as_people_have_it(name, tmp_path):
    path = tmp_path / "odd.jsonl"
    path.write_bytes(ODD_JSON[name])
    check_resumes(files.stream([path], tmp_path), every=9)


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="older versions refuse mixed types")
def test_a_field_of_mixed_types_changes_all_later_chunks(tmp_path):
    path = tmp_path / "mixed.jsonl"
    path.write_bytes(files.lines(MIXED))
    check_resumes(files.stream([path], tmp_path, chunksize=400), every=9)


def test_tables_are_cut_as_without_the_seek(tmp_path):
    """Later steps count record batches, and the JSON parser's block size, which decides them, grows as it reads."""
    path = tmp_path / "growing.jsonl"
    path.write_bytes(files.lines(files.rows(1, width=50_000) + files.rows(700, width=1000)))
    stock = files.stream([path], tmp_path, chunksize=140_000).with_format("arrow")
    cuts = stock.map(lambda table: table, batched=True, batch_size=1).with_format(None)
    check_resumes(cuts, every=330)
    source = patched(stock)._ex_iterable
    source._init_state_dict()
    seen = [([len(batch) for batch in table.to_batches()], source.state_dict()) for _, table in source.iter_arrow()]
    for done, (_, state) in enumerate(seen, 1):
        source.load_state_dict(state)
        rest = [[len(batch) for batch in table.to_batches()] for _, table in source.iter_arrow()]
        assert rest == [lengths for lengths, _ in seen[done:]]


def uneven_groups(path):
    table = pa.Table.from_pylist(RECORDS)
    with pq.ParquetWriter(path, table.schema) as file:
        for start, count in [(0, 4), (4, 15), (19, 0), (19, 1), (20, 20)]:
            file.write_table(table.slice(start, count))


@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 6}, {"columns": ["id"]}, {"filters": [("id", ">", 9)]}], ids=str
)
def test_parquet_with_uneven_row_groups(options, tmp_path):
    uneven_groups(tmp_path / "uneven.parquet")
    check_resumes(files.stream([tmp_path / "uneven.parquet"], tmp_path, **options), every=9)


@pytest.mark.skipif(not hasattr(datasets.IterableDataset, "reshard"), reason="new in datasets 4")
def test_parquet_resharded_by_row_group(tmp_path):
    check_resumes(files.stream(files.write(tmp_path, "parquet", 30), tmp_path, batch_size=3).reshard(), every=9)


@pytest.mark.parametrize("suffix", ["arrow", "feather"])
def test_tiny_batches_share_a_bookmark(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, "_SPACING", 1500)
    check_resumes(files.stream(files.write(tmp_path, suffix, 30, group=1), tmp_path), every=9)


@pytest.mark.parametrize(("suffix", "group"), [("parquet", 99), ("arrow", 99), ("feather", 7), ("jsonl.gz", 7)])
def test_other_layouts(suffix, group, tmp_path):
    check_resumes(files.stream(files.write(tmp_path, suffix, 30, group=group), tmp_path), every=9)


def test_an_arrow_stream_with_dictionaries(tmp_path):
    words = [pa.array([f"word{part}{row}" for row in range(6)]).dictionary_encode() for part in (0, 0, 1, 1, 1)]
    files.write_arrow(tmp_path / "coded.arrow", pa.table({"text": pa.chunked_array(words)}), 6)
    features = datasets.Features({"text": datasets.Value("string")})
    check_resumes(files.stream([tmp_path / "coded.arrow"], tmp_path, features=features), every=7)


def bytes_to_resume(folder, suffix, count, pipeline="plain"):
    """What a server sends up to the first row of a resume at 90%, and the size of the file."""
    (path,) = files.write(folder, suffix, count, group=10, width=4000)
    with files.serving(folder) as server:
        stock = PIPELINES[pipeline](files.stream([f"served://{server.address}/{path.name}"], folder, chunksize=40_000))
        stream = patched(stock)
        rows = iter(stream)
        list(islice(rows, count * 9 // 10))
        resumed = patched(stock, stream.state_dict())
        rest = list(rows)
        server.sent = 0
        rows = iter(resumed)
        first = next(rows)
        sent = server.sent
        assert [first, *rows] == rest
    return sent, path.stat().st_size


@pytest.mark.parametrize("pipeline", ["plain", "shuffle"])
@pytest.mark.parametrize("suffix", files.SEEKABLE)
def test_a_remote_file_is_read_from_the_bookmark(suffix, pipeline, tmp_path):
    sent, size = bytes_to_resume(tmp_path, suffix, 400, pipeline)
    assert sent < 0.2 * size


@pytest.mark.parametrize("suffix", ["jsonl", "arrow"])
@pytest.mark.thorough
def test_a_larger_file_costs_no_more(suffix, tmp_path):
    small, _ = bytes_to_resume(tmp_path, suffix, 200)
    large, _ = bytes_to_resume(tmp_path, suffix, 1000)
    assert large < 1.1 * small


@pytest.mark.parametrize("suffix", ["jsonl", "arrow"])
def test_a_server_that_ignores_ranges_and_compresses_its_reply(suffix, tmp_path):
    """fsspec takes the short reply for the range that it has asked for, and caches it there."""

    def run():
        with files.serving(tmp_path, ignores_ranges=True) as server, messages() as heard:
            stock = files.stream([f"http://{server.address}/{path.name}"], tmp_path, chunksize=20_000)
            state = state_after(patched(stock), 100)
            assert " at " in repr(state), "The state has no bookmark to seek to."
            return list(patched(stock, state)) == list(stock)[100:], heard

    (path,) = files.write(tmp_path, suffix, 400, width=400)
    assert alone(run) == (True, [])


def longer(path, suffix):
    files.FORMATS[suffix][1](path, files.rows(70, first=1000), 5)


def shorter(path, suffix):
    files.FORMATS[suffix][1](path, files.rows(25, first=1000), 5)


def shifted(path, suffix):
    """The same size, but the first line is now the last."""
    first, _, rest = path.read_bytes().partition(b"\n")
    path.write_bytes(rest + first + b"\n")


def reworded(path, suffix):
    """The same size and layout, with other text."""
    before = path.stat().st_size
    files.FORMATS[suffix][1](path, [row | {"text": row["text"].upper()} for row in files.rows(60)], 7)
    assert path.stat().st_size == before


CHANGES = [(suffix, change) for suffix in files.SEEKABLE for change in (longer, shorter, reworded)]


@pytest.mark.parametrize(("suffix", "change"), [*CHANGES, ("jsonl", shifted)])
def test_a_changed_file_is_read_as_stock_reads_it(suffix, change, tmp_path):
    (path,) = files.write(tmp_path, suffix, 60)
    stock = files.stream([path], tmp_path)
    state = state_after(patched(stock), 40)
    change(path, suffix)
    with messages() as heard:
        rest = list(patched(stock, state))
    stock.load_state_dict(state)
    assert rest == list(stock)
    assert len(heard) == 1
    assert f"{path} has changed" in heard[0]


@pytest.mark.parametrize("suffix", files.SEEKABLE[:3])
def test_states_pass_between_stock_and_mended_streams(suffix, tmp_path):
    stock = files.stream(files.write(tmp_path, suffix, 30, files=2), tmp_path)
    wanted = list(stock)
    ours = patched(stock, state_after(stock, 10))
    state = state_after(ours, 10)
    stock.load_state_dict(state)
    state = state_after(stock, 35)  # It is in the second file, and still holds the bookmark of the first.
    assert list(patched(stock, state)) == wanted[55:]


def test_a_mended_stream_can_be_sent_to_a_spawned_worker(tmp_path):
    stock = files.stream(files.write(tmp_path, "jsonl", 30), tmp_path)
    assert list(pickle.loads(pickle.dumps(patched(stock, state_after(patched(stock), 20))))) == list(stock)[20:]


def test_the_limits_are_named_without_reading(tmp_path):
    def limits(suffix, **options):
        paths = files.write(tmp_path, suffix, 9)
        stream = files.stream(paths, tmp_path, **options).shuffle(seed=1)
        paths[0].unlink()
        assert seek_limits(patched(stream)) == seek_limits(stream)
        return seek_limits(stream)

    assert [limits(suffix) for suffix in files.SEEKABLE] == [None] * 4
    assert limits("jsonl.gz") == "compressed files are read again from their top"
    assert limits("parquet", filters=[("id", ">", 3)]) == "Parquet files with filters are read again from their top"
    assert "other than" in seek_limits(datasets.Dataset.from_list(RECORDS).to_iterable_dataset())
    assert seek_limits(range(3)) is None


def test_an_unknown_reader_starts_from_the_top(tmp_path, monkeypatch):
    stock = files.stream(files.write(tmp_path, "jsonl", 30), tmp_path)
    state = state_after(patched(stock), 20)
    monkeypatch.setattr("accelerate_dl_patch.integrations.datasets.seeking.jsonl._KNOWN_VARIABLES", frozenset())
    assert "this version of datasets" in seek_limits(stock)
    assert list(patched(stock, state)) == list(stock)[20:]


@pytest.mark.parametrize(("suffix", "workers", "world"), [("jsonl", 2, 1), ("parquet", 0, 2)])
@pytest.mark.thorough
def test_through_a_prepared_loader(suffix, workers, world, tmp_path, monkeypatch):
    monkeypatch.setattr("accelerate_dl_patch.sources.stream.source.SNAPSHOT_EVERY", 1)
    paths = files.write(tmp_path, suffix, 24, files=2)

    def loader(split):
        stream = files.stream(paths, tmp_path).shuffle(seed=1, buffer_size=6).select_columns("id")
        if split:
            stream = split_dataset_by_node(stream, rank(), world_size())
        return DataLoader(stream, 4, num_workers=workers)

    logs = check_every_cut(Script(partial(loader, world > 1), world, epochs=2), tmp_path, every=4)
    if world == 1:
        stock = alone(lambda: [plain(batch) for batch in loader(False)], patched=False)
        assert [entry[1] for entry in logs[0] if entry[0][0] == 0] == stock
