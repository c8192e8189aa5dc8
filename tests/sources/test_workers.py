"""Worker processes: which passes share them, and their deaths."""

import multiprocessing
import os
import signal
import threading
import time
from itertools import islice

import pytest
import torch
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

from tests.support.data import Augmented, SaysWhatIsImported, SelfShufflingStream
from tests.support.harness import alone, draws, make_accelerator, messages, on_ranks, plain

pytestmark = pytest.mark.matrix


@pytest.mark.parametrize("while_waiting", [False, True])
def test_a_death_in_the_middle_of_a_reply_is_noticed(while_waiting):
    """It leaves half a reply, for whose rest torch's queue would wait for ever."""

    def run():
        more_than_a_pipe_holds = DataLoader(range(20), 1, num_workers=1, collate_fn=lambda _: bytes(1_000_000))
        batches = iter(make_accelerator().prepare(more_than_a_pipe_holds))
        next(batches)
        time.sleep(0.3)  # The worker fills the pipe.
        (worker,) = multiprocessing.active_children()
        os.kill(worker.pid, signal.SIGSTOP)
        killer = threading.Timer(0.3 * while_waiting, worker.kill)
        killer.start()
        if not while_waiting:
            killer.join()
            worker.join()
        with messages() as heard:
            return sum(1 for _ in batches), heard

    count, (line,) = alone(run, timeout=30)
    assert count == 19
    assert "(RuntimeError: DataLoader worker" in line


PERSISTENT = {
    "map-style": lambda: DataLoader(Augmented(16), 2, shuffle=True, num_workers=2, persistent_workers=True),
    "stream": lambda: DataLoader(SelfShufflingStream(16), 2, num_workers=2, persistent_workers=True),
}


def train(name, folder=None, save=None, at=None, skips=(), inside=lambda loader, step: None):
    """Three epochs, of which `skips` go through `skip_first_batches`. `save` and `at` are an epoch and a step."""
    accelerator = make_accelerator()
    set_seed(0)
    loader = accelerator.prepare(PERSISTENT[name]())
    first, done = at or (0, 0)
    if at:
        accelerator.load_state(folder)
    seen = []
    for epoch in range(first, 3):
        batches = accelerator.skip_first_batches(loader, done) if done or epoch in skips else loader
        for step, batch in enumerate(batches, done + 1):
            accelerator.backward(torch.ones((), requires_grad=True))
            seen.append((plain(batch), draws()))
            inside(loader, step)
            if (epoch, step) == save:
                accelerator.save_state(folder)
                seen = []
        done = 0
    return seen


@pytest.mark.parametrize("skips", [[0], [0, 1, 2]])
@pytest.mark.parametrize("name", PERSISTENT)
def test_a_skip_has_workers_of_its_own_as_on_stock(name, skips):
    def run():
        return train(name, skips=skips)

    assert alone(run) == alone(run, patched=False)


@pytest.mark.parametrize(("world", "cut", "skips"), [(1, (0, 3), [0]), (2, (1, 3), [0]), (2, (1, 3), [0, 1, 2])])
@pytest.mark.parametrize("name", PERSISTENT)
def test_a_checkpoint_knows_whose_workers_were_reading(name, world, cut, skips, tmp_path):
    straight = on_ranks(world, lambda: train(name, tmp_path, save=cut, skips=skips))
    assert on_ranks(world, lambda: train(name, tmp_path, at=cut, skips=skips)) == straight


@pytest.mark.parametrize("count", [1, None])
@pytest.mark.parametrize("name", PERSISTENT)
def test_a_pass_inside_the_loop_leaves_it_its_persistent_workers(name, count, tmp_path):
    def look(loader, step):
        if step in (2, 5):
            assert len(list(islice(loader, count))) == (count or 8)
        if step == 7:
            assert len(multiprocessing.active_children()) == 2

    whole = alone(lambda: train(name, inside=look))
    for epoch in range(3):
        assert sorted(each for (ids, _), _ in whole[8 * epoch :][:8] for each in ids) == list(range(16))
    straight = alone(lambda: train(name, tmp_path, save=(1, 2), inside=look))
    assert alone(lambda: train(name, tmp_path, at=(1, 2), inside=look)) == straight == whole[10:]


def test_a_spawned_worker_has_the_integrations_tables_too():
    def run():
        loader = DataLoader(SaysWhatIsImported(), None, num_workers=1, multiprocessing_context="spawn")
        return list(make_accelerator().prepare(loader))

    assert alone(run) == [True]
