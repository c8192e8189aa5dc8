"""A loader's `state_dict`, and the values that it can hold."""

import collections
import copy
import datetime
import io
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from accelerate_dl_patch.checkpoint.encoding import TAG, decode, encode, from_bytes, to_bytes
from tests.support.data import Numbers, StatefulStream, Stream
from tests.support.harness import (
    Script,
    alone,
    make_accelerator,
    on_ranks,
    outcome,
    warnings_in,
)
from tests.support.saves import save_at

pytestmark = pytest.mark.matrix


@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        (DataLoader(Numbers(20)), DataLoader(Numbers(21)), "the dataset length was 20 and is 21"),
        (DataLoader(Stream(20)), DataLoader(Numbers(20)), "the kind of data was stream"),
        (DataLoader(Stream(20)), DataLoader(Stream(5)), "ended after 5 samples"),
        (DataLoader(Stream(20)), DataLoader(Stream(40, 20)), "first batch after the resume differs"),
    ],
    ids=["length", "kind", "shorter stream", "other content"],
)
def test_a_changed_loader_is_noticed(first, second, said, tmp_path):
    world = 1 if "differs" in said else 2  # That is a warning, on the rank that reads.
    on_ranks(world, lambda: Script(lambda: first).run(save=save_at(tmp_path, (0, 4))))
    errors = on_ranks(world, outcome, Script(lambda: second).run, tmp_path, (0, 4))
    assert all(said in error for error in errors), errors


def test_a_state_dict_is_a_safe_snapshot_that_rolls_the_same_loader_back():
    def run():
        loader = make_accelerator().prepare(DataLoader(StatefulStream(60), 2))
        seen, states = [], []
        for batch in loader:
            seen.append(batch.tolist())
            states.append((loader.state_dict(), copy.deepcopy(loader.state_dict())))
        assert [(state["_num_yielded"], state["_iterator_finished"]) for state, _ in states] == [
            (n + 1, n == 29) for n in range(30)
        ]
        for step in (20, 3):
            stream = io.BytesIO()
            torch.save(states[step][0], stream)
            loader.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
            assert loader.state_dict() == states[step][0] == states[step][1]
            assert [batch.tolist() for batch in loader] == seen[step + 1 :]
        return outcome(loader.load_state_dict, {"model": 1}), outcome(
            loader.load_state_dict, {**states[0][0], "step": None}
        )

    unrelated, damaged = alone(run)
    assert "not a dict with the keys ['model']" in unrelated
    assert "damaged" in damaged


class Bookmark:
    pass


class HoldsAnObject(StatefulStream):
    def state_dict(self):
        return {**super().state_dict(), "extra": Bookmark()}


def test_a_state_that_could_not_be_loaded_is_left_out_with_a_warning(tmp_path):
    script = Script(lambda: DataLoader(HoldsAnObject(8)), epochs=1)

    def run(is_allowed):
        torch.serialization.add_safe_globals([Bookmark] * is_allowed)
        whole, told = warnings_in(lambda: script.run(save=save_at(tmp_path, (0, 3))))
        assert script.run(tmp_path, (0, 3)) == whole[3:]
        return told

    (warning,) = alone(run, False)
    assert "Bookmark" in warning
    assert "add_safe_globals" in warning
    assert alone(run, True) == []


scalars = (
    st.none() | st.booleans() | st.integers(-(2**130), 2**130) | st.text() | st.just(TAG) | st.binary() | st.dates()
)
values = st.recursive(
    scalars | st.floats(allow_nan=False) | st.lists(st.integers(-(2**32), 2**32), min_size=17) | st.frozensets(scalars),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(scalars, inner)
        | st.lists(inner).map(collections.deque)
    ),
    max_leaves=8,
)


@given(values)
def test_plain_values_survive_the_file(value):
    assert decode(from_bytes(to_bytes(encode(value)))) == value


def test_library_values_survive_the_file():
    arrays = [
        np.arange(6).reshape(2, 3).T,
        np.array(["a", None]),
        np.float16(2),
        np.zeros(2, "i4,U3"),
        np.empty((0, 2)),
    ]
    generators = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1)]
    others = [collections.defaultdict(list, a=[1]), Path("a"), datetime.timedelta(2), range(1, 9, 2), {(1, b""): 2}]
    loaded = decode(from_bytes(to_bytes(encode([arrays, generators, others]))))
    assert [repr(array) for array in loaded[0]] == [repr(array) for array in arrays]
    assert [generator.random() for generator in loaded[1]] == [generator.random() for generator in generators]
    assert repr(loaded[2]) == repr(others)
