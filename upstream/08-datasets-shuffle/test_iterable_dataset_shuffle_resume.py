import json
from itertools import islice

import pytest
from datasets import Dataset, IterableDataset

NUM_ROWS = 48


def generate(shards):
    for shard in shards:
        yield from ({"id": row} for row in shard)


def source(kind):
    if kind == "arrow":
        return Dataset.from_dict({"id": range(NUM_ROWS)}).to_iterable_dataset(num_shards=4)
    shards = [range(0, 5), range(5, 25), range(25, 36), range(36, NUM_ROWS)]
    return IterableDataset.from_generator(generate, gen_kwargs={"shards": shards})


def in_second_epoch(dataset):
    dataset.set_epoch(1)
    return dataset


PIPELINES = {
    "plain": lambda dataset: dataset.shuffle(seed=0, buffer_size=7),
    "one_input_shard": lambda dataset: dataset.shuffle(seed=0, buffer_size=8, max_buffer_input_shards=1),
    "buffer_of_one": lambda dataset: dataset.shuffle(seed=0, buffer_size=1),
    "buffer_never_full": lambda dataset: dataset.shuffle(seed=0, buffer_size=100),
    "mapped": lambda dataset: dataset.shuffle(seed=0, buffer_size=7).map(lambda row: {"id": -row["id"]}),
    "formatted": lambda dataset: dataset.shuffle(seed=0, buffer_size=7).with_format("numpy"),
    "twice": lambda dataset: dataset.shuffle(seed=0, buffer_size=7).shuffle(1, None, 4, max_buffer_input_shards=1),
    "second_epoch": lambda dataset: in_second_epoch(dataset.shuffle(seed=0, buffer_size=7)),
}


def ids(rows):
    return [int(row["id"]) for row in rows]


@pytest.mark.parametrize("kind", ["arrow", "python"])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_resumes_after_every_example(kind, pipeline):
    rows = source(kind)

    def run_from(state):
        dataset = PIPELINES[pipeline](rows)
        dataset.load_state_dict(json.loads(state))
        steps = [(int(row["id"]), json.dumps(dataset.state_dict())) for row in dataset]
        return [row for row, _ in steps], [state for _, state in steps]

    expected, states = run_from("null")
    assert len(set(expected)) == NUM_ROWS
    for step, state in enumerate(states, start=1):
        rest, later_states = run_from(state)
        assert rest == expected[step:]
        if len(rest) > 9:  # A resumed dataset's states must be right too.
            assert run_from(later_states[8])[0] == rest[9:]


@pytest.mark.parametrize("kind", ["arrow", "python"])
def test_resumes_with_dataloader_workers(kind):
    stateful_dataloader = pytest.importorskip("torchdata.stateful_dataloader")

    def make_dataloader():
        dataset = PIPELINES["plain"](source(kind))
        return stateful_dataloader.StatefulDataLoader(dataset, batch_size=None, num_workers=2, timeout=60)

    dataloader = make_dataloader()
    rows = iter(dataloader)
    assert len(list(islice(rows, 17))) == 17
    state = dataloader.state_dict()
    expected = ids(rows)
    dataloader = make_dataloader()
    dataloader.load_state_dict(state)
    assert ids(dataloader) == expected


def test_replay_stays_near_the_position():
    reads = []

    def read(row):
        reads.append(row)
        return row

    def make_dataset():
        dataset = Dataset.from_dict({"id": range(5000)}).to_iterable_dataset().map(read)
        return dataset.shuffle(seed=0, buffer_size=32, max_buffer_input_shards=1)

    dataset = make_dataset()
    rows = iter(dataset)
    assert len(list(islice(rows, 4000))) == 4000
    state = dataset.state_dict()
    expected = next(rows)
    dataset = make_dataset()
    dataset.load_state_dict(state)
    reads.clear()
    assert next(iter(dataset)) == expected
    assert len(reads) < 10 * 32


def test_state_without_a_buffer_still_loads():
    dataset = source("python").shuffle(seed=0, buffer_size=1, max_buffer_input_shards=1)
    expected = ids(dataset)[3:]
    old_state = {"shard_idx": 0, "shard_example_idx": 3, "type": "ExamplesIterable"}
    dataset.load_state_dict({"examples_iterable": old_state, "epoch": 0})
    assert ids(dataset) == expected
