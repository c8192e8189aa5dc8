from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import load_dataset
from datasets.packaged_modules.parquet.parquet import Parquet

ROWS = 100
GROUP = 10


@pytest.fixture
def stream(tmp_path):
    files = [str(tmp_path / f"{number}.parquet") for number in range(2)]
    for number, file in enumerate(files):
        pq.write_table(pa.table({"id": range(number * ROWS, (number + 1) * ROWS)}), file, row_group_size=GROUP)

    def load(**options):
        cache = str(tmp_path / "cache")
        return load_dataset("parquet", data_files=files, split="train", streaming=True, cache_dir=cache, **options)

    return load


@pytest.fixture
def decoded(monkeypatch):
    """The ids of the rows that the reader has decoded."""
    ids = []
    cast = Parquet._cast_table

    def recording(self, table):
        ids.extend(table["id"].to_pylist())
        return cast(self, table)

    monkeypatch.setattr(Parquet, "_cast_table", recording)
    return ids


def stop_after(dataset, count):
    """The state after `count` rows, and the rows that follow."""
    rows = iter(dataset)
    list(islice(rows, count))
    state = dataset.state_dict()
    return state, list(rows)


@pytest.mark.parametrize("count", [3, 10, 57, 100, 195])
@pytest.mark.parametrize("batch_size", [None, 4])
def test_resume_decodes_no_earlier_row_group(stream, decoded, count, batch_size):
    state, rest = stop_after(stream(batch_size=batch_size), count)
    resumed = stream(batch_size=batch_size)
    resumed.load_state_dict(state)
    decoded.clear()
    assert list(resumed) == rest
    assert min(decoded) >= count - GROUP


def test_resume_with_filters(stream):
    filters = [("id", ">", 24)]
    state, rest = stop_after(stream(filters=filters), 33)
    resumed = stream(filters=filters)
    resumed.load_state_dict(state)
    assert list(resumed) == rest
