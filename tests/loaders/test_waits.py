"""The time that a loop waits for its data, on a clock that only the test moves."""

import os

import pytest
from torch.utils.data import DataLoader

from accelerate_dl_patch.loaders import base, waits
from tests.support.data import Stream
from tests.support.harness import alone, make_accelerator, messages


class Clock:
    now = 0.0

    def install(self):
        base.perf_counter = waits.perf_counter = lambda: self.now


class Timed(Stream):
    def __init__(self, clock, seconds):
        super().__init__(len(seconds))
        self.take = lambda sample: setattr(clock, "now", clock.now + seconds[sample])

    def __iter__(self):
        for sample in self.ids:
            self.take(sample)
            yield sample


def loop(seconds, epochs=1, step=1):
    """`seconds` is how long each batch takes to read."""
    clock = Clock()
    clock.install()
    accelerator = make_accelerator()
    loader = accelerator.prepare(DataLoader(Timed(clock, seconds)))
    with messages() as heard:
        for _ in range(epochs):
            for _ in accelerator.skip_first_batches(loader, 0):
                clock.now += step
    return loader.data_wait_seconds, heard


def test_the_wait_is_added_up_over_epochs_and_leaves_out_the_steps():
    assert alone(loop, [0.125] * 40, 2) == (10, [])


def test_a_wait_that_stays_above_a_fifth_gets_one_line():
    assert alone(loop, [0.5] * 40, 2)[1] == [
        "The loop waits for its data 33% of the time. With num_workers=1, a worker reads while the model trains, and "
        "keeps the order."
    ]


def test_a_loop_that_only_counts_its_batches_gets_none():
    assert alone(loop, [0.5] * 40, 1, 0) == (20, [])


def test_a_slow_start_and_a_slow_file_get_none():
    assert alone(loop, [900, *[0] * 20, 900, 900, *[0] * 20]) == (2700, [])


@pytest.mark.parametrize(
    ("workers", "files", "is_dispatched", "remedy"),
    [
        (1, None, True, "more workers than num_workers=1"),
        (4, None, True, "dispatch_batches=False"),
        (2, 2, True, "dispatch_batches=False"),
        (2, 2, False, "no files for more workers"),
        (4, 100, False, "no cores"),
    ],
)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_remedy_fits_the_loader(workers, files, is_dispatched, remedy, monkeypatch):
    def report():
        stream = Stream(1)
        if files:
            stream.n_shards = files
        with messages() as heard:
            waits.report_bottleneck(0.5, DataLoader(stream, num_workers=workers), is_dispatched)
        return heard

    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    (line,) = alone(report)
    assert remedy in line
