"""The one walk over an object, and the one table of generator types, as their users rely on them."""

import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from accelerate_dl_patch.integrations.webdataset.user_code import UserCode
from accelerate_dl_patch.state.generators import KINDS, Generators
from accelerate_dl_patch.state.walk import Part, entries_of, parts_of, walk

MAKE_AND_DRAW = {
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda each: torch.rand(1, generator=each).item()),
    "python": (random.Random, lambda each: each.random()),
    "numpy": (np.random.default_rng, lambda each: each.random()),
    "legacy": (np.random.RandomState, lambda each: each.rand()),
    "bits": (np.random.Philox, lambda each: each.random_raw()),
    "sequence": (np.random.SeedSequence, lambda each: each.spawn(1)[0].generate_state(1).item()),
}


def test_a_walk_goes_nearest_first_and_ends_in_a_cycle():
    def entries(part):
        return [Part(part.path + key, value) for key, value in entries_of(part.value)]

    def paths(**options):
        return [part.path for part in walk(root, entries, **options)]

    shared = {"d": {}}
    root = {"a": {"c": shared}, "b": shared}
    shared["e"] = root
    assert paths() == ["", "a", "b", "bd"]
    assert paths(repeats=True) == ["", "a", "b", "ac", "bd", "be"]
    assert paths(most=2) == ["", "a"]


@pytest.mark.parametrize("name", KINDS)
def test_a_generator_among_a_partials_arguments_is_restored_in_place(name):
    make, draw = MAKE_AND_DRAW[name]
    collate = functools.partial(draw, make(0))
    generators = Generators(parts_of(SimpleNamespace(collate=collate)))
    states, drawn = generators.capture(), collate()
    generators.restore(states, leave=())
    assert list(states) == [(".collate", "0")]
    assert collate() == drawn


@pytest.mark.parametrize("name", KINDS)
def test_a_draw_in_a_function_of_the_script_is_noticed(name):
    make, draw = MAKE_AND_DRAW[name]
    generator = make(0)
    code = UserCode([lambda: generator])
    assert not code.has_changed()
    draw(generator)
    assert code.has_changed()
