"""The shortcuts in capturing the global generators miss no change."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accelerate_dl_patch.state import rng
from tests.support.harness import Script, alone, check_every_cut
from tests.support.loaders import ALL

pytestmark = pytest.mark.matrix


def forget_numpys_cached_normal():
    np.random.set_state((*np.random.get_state()[:3], 0, 0.0))


CHANGES = [
    random.random,
    lambda: random.gauss(0, 1),
    lambda: random.getrandbits(624 * 32),  # leaves the cursor where it was
    lambda: random.seed(1),
    np.random.rand,
    np.random.randn,
    lambda: np.random.rand(312),
    lambda: np.random.seed(1),
    forget_numpys_cached_normal,
    lambda: torch.rand(()),
    lambda: torch.randn(()),
    lambda: torch.randn((), dtype=torch.double),
    lambda: torch.rand(624),
    lambda: torch.manual_seed(1),
]


def slowly():
    _, key, *rest = np.random.get_state()
    return random.getstate(), key.tolist(), rest, torch.get_rng_state().tolist()


@given(st.lists(st.sampled_from(CHANGES) | st.integers(0, 20), max_size=20))
def test_a_capture_is_the_true_state(steps):
    """A number goes back to an earlier capture."""
    history = [(rng.capture(), slowly())]
    for step in steps:
        if callable(step):
            step()
        else:
            captured, true = history[step % len(history)]
            assert rng.restore(captured) == history[-1][0]
            assert slowly() == true
        history.append((rng.capture(), slowly()))
    assert all((one[0] == other[0]) == (one[1] == other[1]) for one in history for other in history)


def test_the_shortcuts_are_in_use():
    assert [len(locate()) for locate in (rng.python_memory, rng.numpy_memory, rng.both_memories)] == [1, 2, 3]


BIT_GENERATORS = ["PCG64", "PCG64DXSM", "Philox", "SFC64"]


@pytest.mark.parametrize("name", BIT_GENERATORS)
def test_another_bit_generator_is_captured_too(name):
    def run():
        of_twister = rng.capture()
        np.random.set_bit_generator(getattr(np.random, name)(0))
        np.random.randn()
        state, drawn = rng.capture(), np.random.randn(3).tolist()
        rng.restore(state)
        rng.restore(of_twister)  # The script's choice stays.
        return rng.capture()[1] == state[1], np.random.randn(3).tolist() == drawn

    assert alone(run) == (True, True)


@pytest.mark.parametrize(
    ("name", "data", "workers"),
    [("Philox", "augmented", 0), ("Philox", "stateful", 1), ("SFC64", "augmented", 1), ("PCG64", "stateful", 0)],
)
def test_a_run_under_another_bit_generator_resumes_exactly(name, data, workers, tmp_path):
    def loader():
        np.random.set_bit_generator(getattr(np.random, name)(0))
        return ALL[data](num_workers=workers)

    check_every_cut(Script(loader, epochs=2), tmp_path, every=4)


def test_trainer_resumes_under_another_bit_generator(tmp_path):
    pytest.importorskip("transformers.trainer")
    from tests.support.trainer import shuffled, train

    def run(resume):
        np.random.set_bit_generator(np.random.Philox(0))
        train(tmp_path, shuffled, resume, max_steps=4, save_steps=2)
        return np.random.rand()

    assert alone(run, None) == alone(run, tmp_path / "checkpoint-2")


def test_workers_are_seeded_on_the_default_device():
    """With a stand-in for a GPU's generators, whose states have 16 bytes."""
    on_cpu = torch.Generator

    class OnDevice:
        def __init__(self, device):
            self.device = device

        def set_state(self, state):
            self.state = bytes(state.tolist())

        def manual_seed(self, seed):
            self.state = seed
            return self

    def run():
        saved_on_cpu = rng.next_seed_source(None)
        gpu = torch.device("cuda", 1)
        torch.get_default_device = lambda: gpu
        torch.get_device_module = lambda _: SimpleNamespace(get_rng_state=lambda _: torch.arange(16, dtype=torch.uint8))
        torch.Generator = lambda device="cpu": on_cpu() if str(device) == "cpu" else OnDevice(device)
        seeder, moved = rng.worker_seeder(rng.next_seed_source(None)), rng.worker_seeder(saved_on_cpu)
        return (seeder.device, seeder.state), moved.device, rng.generator_at(saved_on_cpu).device.type

    assert alone(run) == ((torch.device("cuda", 1), bytes(range(16))), torch.device("cuda", 1), "cpu")
