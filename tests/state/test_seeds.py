"""A generator goes on from the checkpoint, unless the script has given it a new seed."""

import functools
import random

import numpy as np
import pytest
import torch
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

from accelerate_dl_patch.state import generators
from tests.support.harness import (
    Script,
    alone,
    make_accelerator,
    needs_accelerate,
    on_ranks,
    plain,
    warnings_in,
)
from tests.support.objects import PLACES, after_an_epoch, shuffled

pytestmark = pytest.mark.matrix


# Seeds


class Draws:
    def __init__(self, generator):
        self.source = generator

    def __iter__(self):
        if isinstance(self.source, torch.Generator):
            return iter(torch.randperm(6, generator=self.source).tolist())
        order = list(range(6))
        self.source.shuffle(order)
        return iter(order)


class MakesItsGenerator(Draws):
    def __init__(self, number):
        self.number, self.source = number, None

    def __iter__(self):
        self.source = self.source or random.Random(self.number)
        return super().__iter__()


class Keeps:
    def __init__(self, seed):
        self.seed = seed

    def __iter__(self):
        return iter(shuffled(self.seed))


SEEDED = {
    "attribute": Keeps,
    "python": lambda seed: Draws(random.Random(seed)),
    "numpy": lambda seed: Draws(np.random.default_rng(seed)),
    "legacy": lambda seed: Draws(np.random.RandomState(seed % 2**32)),
    "torch": lambda seed: Draws(torch.Generator().manual_seed(seed)),
    "lazy": MakesItsGenerator,
}


@pytest.mark.parametrize("place", ["sampler", "stream"])
@pytest.mark.parametrize("name", SEEDED)
def test_a_new_seed_of_any_size_wins(name, place, tmp_path):
    def run():
        for old, new in [(123456789, 42), (42, 2**40 + 1), (2**63 + 5, 2**63 + 6)]:
            after_an_epoch(tmp_path, functools.partial(loader, old), False)
            assert after_an_epoch(tmp_path, functools.partial(loader, new), True) == list(map(plain, loader(new)))

    def loader(seed):
        return PLACES[place](SEEDED[name](seed))

    alone(run)


def test_a_new_seed_in_mid_epoch_wins_with_a_warning(tmp_path):
    def script(seed):
        return Script(lambda: PLACES["sampler"](Keeps(seed)), style="skip", epochs=1)

    alone(lambda: script(2**40).run(save=lambda saver, cut: cut == (0, 1) and saver.save_state(tmp_path)))
    rest, (warning,) = alone(warnings_in, script(2**41).run, tmp_path, (0, 1))
    assert [index for _, (batch,), *_ in rest for index in batch] == shuffled(2**41)[2:]
    assert "another order" in warning


@pytest.mark.parametrize("unseeded", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_generator_that_was_given_no_seed_goes_on(unseeded, tmp_path):
    def loader():
        return PLACES["sampler"](Draws(unseeded()))

    wanted = alone(after_an_epoch, tmp_path, loader, False)
    assert alone(warnings_in, after_an_epoch, tmp_path, loader, True) == (wanted, [])


def shuffle_twice(folder, resumed, seed, options):
    seed()
    accelerator = make_accelerator(**options)
    loader = accelerator.prepare(DataLoader(range(24), 2, shuffle=True))
    if resumed:
        accelerator.load_state(folder)
    else:
        list(loader)
        accelerator.save_state(folder)
    return list(map(plain, loader))


def test_the_generator_that_accelerate_gives_a_sampler_goes_on(tmp_path):
    wanted = on_ranks(2, shuffle_twice, tmp_path, False, torch.seed, {})
    assert on_ranks(2, warnings_in, shuffle_twice, tmp_path, True, torch.seed, {}) == [(each, []) for each in wanted]


@needs_accelerate("0.33")
def test_a_seedable_sampler_goes_on_unless_the_script_has_seeded_anew(tmp_path):
    def as_a_new_process():
        np.random.set_bit_generator(np.random.MT19937())
        generators._TORCH_SEED_AT_IMPORT = torch.seed()

    options = {"use_seedable_sampler": True}
    wanted = alone(shuffle_twice, tmp_path, False, as_a_new_process, options)
    assert alone(warnings_in, shuffle_twice, tmp_path, True, as_a_new_process, options) == (wanted, [])
    seeded = functools.partial(set_seed, 3)
    assert alone(shuffle_twice, tmp_path, True, seeded, options) == alone(
        shuffle_twice, tmp_path, False, seeded, options
    )


@needs_accelerate("0.33")
def test_an_unseeded_seedable_sampler_goes_on_on_every_rank(tmp_path):
    def as_a_new_process():
        np.random.set_bit_generator(np.random.MT19937())
        generators._TORCH_SEED_AT_IMPORT = torch.seed()

    options = {"use_seedable_sampler": True}
    wanted = on_ranks(2, shuffle_twice, tmp_path, False, as_a_new_process, options)
    resumed = on_ranks(2, warnings_in, shuffle_twice, tmp_path, True, as_a_new_process, options)
    assert resumed == [(each, []) for each in wanted]
