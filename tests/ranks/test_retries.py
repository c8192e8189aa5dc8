"""Faults that pass: the run is the one that it would have been without them."""

import multiprocessing
import random
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from accelerate.utils import set_seed
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import accelerate_dl_patch
from accelerate_dl_patch.ranks import retries
from accelerate_dl_patch.sources.faults import may_pass
from tests.support.data import Augmented, OwnGeneratorCollate, StatefulIteratorStream, StatefulStream, Stream, noise
from tests.support.faults import Faults, trained_on, without_pauses
from tests.support.harness import alone, make_accelerator, messages, on_ranks, outcome, plain
from tests.support.hf_streams import table

pytestmark = pytest.mark.matrix

SIZE = 36


class FailingTable(Augmented):
    def __init__(self, faults):
        super().__init__(SIZE)
        self.faults = faults

    def __getitem__(self, index):
        sample = super().__getitem__(index)  # It has drawn by the time that it fails.
        self.faults(index)
        return sample


def failing(kind, faults):
    class Failing(kind):
        def __iter__(self):
            return ({"id": faults(sample), "noise": noise()} for sample in super().__iter__())

    return Failing(SIZE)


class DrawsItsBatches:
    """From a global generator, one batch at a time."""

    batch_size = 3
    sampler = None  # Older versions of Accelerate look at it.

    def __iter__(self):
        left = list(range(SIZE))
        while left:
            yield [left.pop(random.randrange(len(left))) for _ in range(3)]


class ShufflesWithGlobals(StatefulStream):
    def __iter__(self):
        for sample in super().__iter__():
            random.shuffle(pair := [sample, -sample])
            yield pair[0]


def in_collator(faults):
    def collate(samples):
        return [faults(sample) for sample in samples], noise()

    return collate


def rows(faults):
    return table(SIZE).shuffle(seed=0, buffer_size=6).map(lambda row: {"id": faults(row["id"]), "noise": noise()})


LOADERS = {
    "table": lambda faults, **options: DataLoader(FailingTable(faults), 3, shuffle=True, **options),
    "collator's generator": lambda faults, **options: DataLoader(
        FailingTable(faults), 3, collate_fn=OwnGeneratorCollate(), **options
    ),
    "sampler that draws": lambda faults, **options: DataLoader(
        FailingTable(faults), batch_sampler=DrawsItsBatches(), **options
    ),
    "stream with state": lambda faults, **options: DataLoader(failing(StatefulStream, faults), 3, **options),
    "stream's collator": lambda faults, **options: DataLoader(
        ShufflesWithGlobals(SIZE), 3, collate_fn=in_collator(faults), **options
    ),
    "datasets": lambda faults, **options: DataLoader(rows(faults), 3, **options),
}
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@settings(max_examples=16, phases=["explicit", "generate"])
@given(
    name=st.sampled_from(list(LOADERS)),
    workers=st.sampled_from(WORKERS),
    world=st.integers(1, 2),
    dispatches=st.booleans(),
    at=st.sets(st.integers(0, SIZE - 1), min_size=1, max_size=3),
    dies=st.booleans(),
    times=st.integers(1, 2),
    step=st.integers(1, 5),
)
@example("stream with state", {}, 1, False, {1}, False, 2, 1)
@example("collator's generator", {}, 1, False, {1, 35}, False, 1, 3)
@example("sampler that draws", {}, 2, False, {7, 20}, False, 1, 2)
@example("stream's collator", {}, 2, False, {0, 15}, False, 1, 3)
def test_faults_at_seeded_places_change_no_batch_and_no_draw(name, workers, world, dispatches, at, dies, times, step):
    def run(faults, **options):
        without_pauses()
        return trained_on(
            lambda: LOADERS[name](faults, **workers), seed_by_rank=True, dispatch_batches=dispatches, **options
        )

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        faults = Faults(folder, at, "dies" if dies and workers else "drops", times if len(at) < 3 else 1)
        whole = on_ranks(world, run, Faults(folder))
        assert on_ranks(world, lambda: run(faults, save=(step, folder / "saved"))) == whole
        assert faults.count
        assert on_ranks(world, lambda: run(faults, load=folder / "saved")) == [each[step:] for each in whole]


@pytest.mark.parametrize("name", ["table", "stream with state", "datasets"])
def test_a_persistent_worker_that_dies_between_two_epochs_is_replaced(name, tmp_path):
    def run(kills):
        without_pauses()
        set_seed(0)
        loader = make_accelerator().prepare(LOADERS[name](Faults(tmp_path), **WORKERS[2]))
        first = [batch["id"].tolist() for batch in loader]
        for worker in multiprocessing.active_children()[:kills]:
            worker.kill()
            worker.join()
        return first, [plain(batch) for batch in loader]

    assert alone(run, 1) == alone(run, 0)


@pytest.mark.thorough
def test_a_worker_that_hangs_past_the_loaders_timeout_is_replaced(tmp_path):
    def run(faults):
        return trained_on(lambda: LOADERS["table"](faults, num_workers=1, timeout=2), epochs=1)

    assert alone(run, Faults(tmp_path, [7], "hangs")) == alone(run, Faults(tmp_path))


def test_a_fault_that_stays_is_raised_as_it_first_came_after_growing_pauses(tmp_path):
    faults = Faults(tmp_path, [7], "times out", times=100)

    def run():
        pauses = []
        retries.time = SimpleNamespace(sleep=pauses.append, monotonic=time.monotonic)
        with messages() as heard:
            return outcome(trained_on, lambda: LOADERS["table"](faults)), pauses, heard

    error, pauses, heard = alone(run)
    assert (error, pauses, faults.count) == ("TimeoutError: try 0", [0.25, 1, 3, 9], 5)
    assert [line.rpartition("which is ")[2] for line in heard if "retry" in line] == [
        f"retry {count} of 4." for count in range(1, 5)
    ]


def test_the_pauses_fit_into_the_time_that_other_ranks_wait(tmp_path):
    def run():
        accelerate_dl_patch.apply(timeout=4)
        return outcome(trained_on, lambda: LOADERS["datasets"](Faults(tmp_path, [20], times=100)))

    assert on_ranks(2, run) == ["ConnectionResetError: try 0"] * 2


class FailingSampler:
    def __init__(self, faults):
        self.faults = faults

    def __iter__(self):
        return map(self.faults, range(SIZE))


NOT_RETRIED = {
    "another error": ("other", LOADERS["table"]),
    "a stream without state": ("drops", lambda faults: DataLoader(failing(Stream, faults), 3)),
    "a sampler": ("drops", lambda faults: DataLoader(range(SIZE), 3, sampler=FailingSampler(faults))),
}


@pytest.mark.parametrize("name", NOT_RETRIED)
def test_what_is_not_retried(name, tmp_path):
    how, make = NOT_RETRIED[name]
    faults = Faults(tmp_path, [20], how, times=2)
    assert alone(outcome, trained_on, lambda: make(faults)).endswith("Error: try 0")
    assert faults.count == 1


def test_a_stream_whose_iterator_has_the_state_is_retried(tmp_path):
    def run(faults):
        without_pauses()
        return trained_on(lambda: DataLoader(StatefulIteratorStream(SIZE), 3, collate_fn=in_collator(faults)))

    assert alone(run, Faults(tmp_path, [20])) == alone(run, Faults(tmp_path))


def test_the_errors_of_http_clients_count():
    import requests
    import urllib3

    passing = [requests.ConnectionError(), requests.ReadTimeout(), urllib3.exceptions.ProtocolError()]
    assert all(map(may_pass, passing))
    assert not any(map(may_pass, [requests.HTTPError(), FileNotFoundError(), RuntimeError("timed out")]))


def test_a_workers_error_that_torch_cannot_rebuild_is_retried(tmp_path):
    import urllib3

    faults = Faults(tmp_path, [7])

    def as_urllib3(index):
        try:
            faults(index)
        except ConnectionError as error:
            raise urllib3.exceptions.ReadTimeoutError(None, "/", "timed out") from error

    def run():
        without_pauses()
        return len(trained_on(lambda: LOADERS["table"](as_urllib3, num_workers=1), epochs=1))

    assert (alone(run), faults.count) == (SIZE // 3, 1)
