"""An unseeded `datasets` stream takes over the order of an earlier run, or says that it cannot."""

import json
from functools import partial
from itertools import islice

import numpy as np
import pytest
from datasets import concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node

from accelerate_dl_patch.integrations.datasets import pipeline, seeds
from tests.support import large_files as files
from tests.support.hf_streams import Wrapper, generated, table

pytestmark = [pytest.mark.matrix, pytest.mark.usefixtures("quick_and_offline")]

PERMUTES_AT_ONCE = not hasattr(table(), "_shuffling")
# In NumPy 1, a copy of a generator does not show whether it was seeded. Most steps after `shuffle` make such a copy.
NUMPY_1 = np.__version__.startswith("1.")
needs_numpy_2 = pytest.mark.skipif(NUMPY_1, reason="the generator is copied")
small = partial(table, 18, 6)


def shuffle(stream, seed=None):
    return stream.shuffle(seed=seed, buffer_size=4)


def mix(*parts, seed=None):
    return interleave_datasets(list(parts), probabilities=[0.5, 0.5], seed=seed, stopping_strategy="all_exhausted")


def order(stream):
    epochs = []
    for epoch in (0, 1):
        stream.set_epoch(epoch)
        epochs.append([row["id"] for row in stream])
    return epochs


PIPELINES = {
    "shuffle": lambda: shuffle(small()),
    "generator": lambda: shuffle(generated()),
    "one shard": lambda: shuffle(table(12, 1)),
    "own generator": lambda: small().shuffle(generator=np.random.Generator(np.random.MT19937()), buffer_size=4),
    "map, shuffle, filter": lambda: shuffle(small().map(dict)).filter(lambda row: row["id"] % 3),
    "twice": lambda: shuffle(shuffle(small())),
    "seeded above": lambda: shuffle(shuffle(small()), seed=1),
    "seeded below": lambda: shuffle(shuffle(small(), seed=1)),
    "skip, shuffle": lambda: shuffle(small().skip(2)),
    "shuffle, take, shuffle": lambda: shuffle(shuffle(small()).take(12)),
    "concatenated, shuffle": lambda: shuffle(concatenate_datasets([small(), generated()])),
    "shuffled, concatenate": lambda: concatenate_datasets([shuffle(small()), shuffle(small(50))]),
    "seeded, concatenate, shuffle": lambda: shuffle(concatenate_datasets([shuffle(small(), seed=1), small(50)])),
    "interleave": lambda: mix(small(), small(50)),
    "shuffled, interleave": lambda: mix(shuffle(small()), shuffle(small(50), seed=1)),
    "interleaved, shuffle": lambda: shuffle(mix(small(), table(9, 3, 50))),
    "shuffled, in turns, shuffle": lambda: shuffle(interleave_datasets([shuffle(small()), small(50)])),
}
COPY_THEIR_GENERATOR = {
    "own generator",
    "map, shuffle, filter",
    "shuffled, concatenate",
    "interleave",
    "shuffled, interleave",
}


def check_takes_over(build):
    earlier = build()
    saved = json.loads(json.dumps(seeds.seeds_of(earlier)))
    later = build()
    assert seeds.with_seeds(later, saved)
    assert seeds.seeds_of(later) == saved
    assert order(later) == order(earlier)


@pytest.mark.parametrize("name", PIPELINES)
def test_the_earlier_order_is_taken_over(name):
    if NUMPY_1 and name in COPY_THEIR_GENERATOR:
        assert not seeds.with_seeds(PIPELINES[name](), seeds.seeds_of(PIPELINES[name]()))
    else:
        check_takes_over(PIPELINES[name])


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "parquet", "arrow"])
def test_files_come_in_the_earlier_order(suffix, tmp_path):
    paths = files.write(tmp_path, suffix, 2, files=5)
    check_takes_over(lambda: shuffle(files.stream(paths, tmp_path)))


@needs_numpy_2
def test_a_position_holds_in_a_stream_that_was_mended_and_reseeded_before():
    earlier = shuffle(small())
    pipeline.make_resumable(earlier)
    rows = iter(earlier)
    list(islice(rows, 7))
    later = shuffle(small())
    pipeline.make_resumable(later)
    assert seeds.with_seeds(later, seeds.seeds_of(shuffle(small())))
    assert seeds.with_seeds(Wrapper(later), seeds.seeds_of(earlier))
    later.load_state_dict(earlier.state_dict())
    assert list(later) == list(rows)


@needs_numpy_2
def test_a_stream_that_shares_steps_is_left_alone():
    parent = shuffle(small())
    before = order(parent)
    assert seeds.with_seeds(parent.map(dict), seeds.seeds_of(shuffle(small())))
    assert order(parent) == before


def test_a_chosen_seed_wins():
    stream = shuffle(small(), seed=2)
    before = order(stream)
    assert seeds.with_seeds(stream, seeds.seeds_of(shuffle(small(), seed=2)))
    assert not seeds.with_seeds(stream, seeds.seeds_of(shuffle(small(), seed=1)))
    assert not seeds.with_seeds(stream, seeds.seeds_of(shuffle(small())))
    assert not seeds.with_seeds(stream, seeds.seeds_of(small()))
    assert order(stream) == before


@pytest.mark.skipif(not PERMUTES_AT_ONCE, reason="this version permutes the files at the start of each pass")
@pytest.mark.parametrize("name", ["sharded files", "sharded generator", "cut into pieces"])
def test_it_declines_where_the_order_cannot_be_known(name, tmp_path):
    paths = files.write(tmp_path, "jsonl", 2, files=4)
    build = {
        "sharded files": lambda: shuffle(files.stream(paths, tmp_path)).shard(2, 0),
        "sharded generator": lambda: shuffle(generated()).shard(2, 0),
        "cut into pieces": lambda: shuffle(concatenate_datasets([shuffle(small()), small(50)])),
    }[name]
    stream = build()
    before = order(stream)
    assert not seeds.with_seeds(stream, seeds.seeds_of(build()))
    assert order(stream) == before


SEEDED = {
    "shuffle": lambda seed: shuffle(small(), seed),
    "interleave": lambda seed: mix(small(), small(50), seed=seed),
    "concatenate": lambda seed: shuffle(concatenate_datasets([shuffle(small(), 7), small(50)]), seed),
}


@pytest.mark.parametrize("name", SEEDED)
def test_ranks_have_equal_seeds_only_if_they_agree(name):
    build = SEEDED[name]
    whole = seeds.seeds_of(build(1))
    for rank in (0, 1):
        assert seeds.seeds_of(build(1).shard(2, rank)) == whole
        assert seeds.seeds_of(split_dataset_by_node(build(1), rank, 2)) == whole
    assert seeds.seeds_of(build(2).shard(2, 1)) != whole
    assert seeds.seeds_of(build(None)) != seeds.seeds_of(build(None))


def test_other_data_has_no_seeds():
    assert seeds.seeds_of(range(3)) == []
    assert seeds.with_seeds(range(3), [])
