"""`datasets` streams: stock's order, an exact resume, and no replay from the top."""

from functools import partial

import datasets
import pytest
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

from tests.support.data import reads
from tests.support.harness import (
    Script,
    alone,
    check_every_cut,
    messages,
    on_ranks,
    plain,
    rank,
    thorough_except,
    world_size,
)
from tests.support.hf_streams import Wrapper, generated, table

pytestmark = pytest.mark.matrix


def pack(rows):
    return {"id": [sum(rows["id"][at : at + 2]) for at in range(0, len(rows["id"]), 2)]}


PIPELINES = {
    "plain": table,
    "shuffle": lambda: table().shuffle(seed=1, buffer_size=7),
    "shuffle of one": lambda: generated().shuffle(seed=1, buffer_size=1),
    "shuffle of all": lambda: generated().shuffle(seed=1, buffer_size=100),
    "map": lambda: table().map(dict),
    "map, shuffle": lambda: table().map(dict).shuffle(seed=1, buffer_size=8),
    "shuffle, pack": lambda: table(70).shuffle(seed=1, buffer_size=9).map(pack, batched=True, batch_size=6),
    "pack, shuffle": lambda: table(70).map(pack, batched=True, batch_size=6).shuffle(seed=1, buffer_size=5),
    "filter, shuffle": lambda: table(60).filter(lambda row: row["id"] % 3).shuffle(seed=2, buffer_size=6),
    "shuffle twice": lambda: generated().shuffle(seed=1, buffer_size=6).shuffle(seed=2, buffer_size=4),
    "shuffle, torch": lambda: table().shuffle(seed=1, buffer_size=7).with_format("torch"),
    "shuffle, skip, take": lambda: generated().shuffle(seed=1, buffer_size=7).skip(3).take(30),
    "concatenate": lambda: datasets.concatenate_datasets([table(20), table(20, first=50)]).shuffle(
        seed=1, buffer_size=5
    ),
    "concatenate shuffled": lambda: datasets.concatenate_datasets(
        [generated().shuffle(seed=1, buffer_size=5), generated()]
    ),
    "interleave": lambda: datasets.interleave_datasets([table(20), table(24, first=50)]),
    "interleave shuffled": lambda: datasets.interleave_datasets(
        [table(20).shuffle(seed=1, buffer_size=5), table(12, first=50).shuffle(seed=2, buffer_size=4)],
        probabilities=[0.6, 0.4],
        seed=3,
        stopping_strategy="all_exhausted",
    ),
    "shuffle interleaved": lambda: datasets.interleave_datasets(
        [generated(), table(20, first=50)], seed=3, probabilities=[0.5, 0.5]
    ).shuffle(seed=1, buffer_size=6),
    "wrapped": lambda: Wrapper(generated().shuffle(seed=1, buffer_size=7)),
}


@pytest.fixture
def snapshot_every_batch(monkeypatch):
    """Puts each of the stream's states to the test, not only every sixteenth."""
    monkeypatch.setattr("accelerate_dl_patch.sources.stream.source.SNAPSHOT_EVERY", 1)


def loader_over(name, **options):
    return DataLoader(PIPELINES[name](), 3, **options)


@pytest.mark.parametrize("name", thorough_except(PIPELINES, *list(PIPELINES)[1::2]))  # every other one
def test_resume(name, tmp_path, snapshot_every_batch):
    script = Script(partial(loader_over, name), epochs=2)
    (log,) = check_every_cut(script, tmp_path)
    assert [entry[1] for entry in log if entry[0][0] == 0] == alone(
        lambda: [plain(b) for b in loader_over(name)], patched=False
    )


@pytest.mark.parametrize(
    "name",
    thorough_except(["shuffle", "map, shuffle", "shuffle, pack", "concatenate shuffled", "wrapped"], "shuffle, pack"),
)
def test_resume_with_workers(name, tmp_path, snapshot_every_batch):
    script = Script(partial(loader_over, name, num_workers=2), 2, epochs=2)
    check_every_cut(script, tmp_path, every=3)


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.thorough
def test_resume_on_shards_of_files(world, tmp_path):
    script = Script(partial(loader_over, "shuffle"), world, options={"dispatch_batches": False})
    check_every_cut(script, tmp_path)


def test_resume_after_split_by_node(tmp_path):
    def loader():
        return DataLoader(split_dataset_by_node(table(50, 3).shuffle(seed=1, buffer_size=6), rank(), world_size()), 4)

    check_every_cut(Script(loader, 2), tmp_path)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.thorough
def test_a_resume_deep_in_a_shuffled_stream_reads_little(workers, tmp_path):
    def loader():
        return DataLoader(table(9000, 6).map(reads.note).shuffle(seed=1, buffer_size=1000), 8, num_workers=workers)

    script = Script(loader, epochs=1)
    whole = alone(lambda: script.run(save=lambda accelerator, cut: cut[1] == 700 and accelerator.save_state(tmp_path)))
    assert alone(script.run, tmp_path, (0, 700)) == whole[700:]
    reads.reset()
    alone(script.run, tmp_path, (0, 700))
    assert reads.count <= 9000 - 700 * 8 + 64 * 8


def test_an_unknown_shuffle_is_replayed_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr("accelerate_dl_patch.integrations.datasets.shuffle._known_shuffle", lambda arrow: None)
    script = Script(partial(loader_over, "shuffle"), epochs=2)
    check_every_cut(script, tmp_path, every=4)

    def heard():
        with messages() as lines:
            script.run(tmp_path / "first(0, 5)", (0, 5))
        return "\n".join(lines)

    text = on_ranks(1, heard)[0]
    assert "does not know" in text
    assert "replayed from the top" in text
