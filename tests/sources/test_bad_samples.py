"""Map-style samples that cannot be read: naming them, and leaving them out."""

import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, Dataset, SequentialSampler

import accelerate_dl_patch
from tests.support.faults import backward, gathered, told_by
from tests.support.harness import alone, make_accelerator, messages, on_ranks

pytestmark = pytest.mark.matrix

SIZE = 23


class Unreadable(Dataset):
    def __init__(self, bad, size=SIZE):
        self.bad, self.size = bad, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if isinstance(index, list):
            return {"id": torch.tensor([self[each]["id"] for each in index])}
        if index in self.bad:
            raise OSError("cannot identify image file")
        return {"id": index}


class AllAtOnce(Unreadable):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


LOADERS = {
    "one by one": lambda bad, size, **options: DataLoader(Unreadable(bad), size, shuffle=True, **options),
    "__getitems__": lambda bad, size, **options: DataLoader(AllAtOnce(bad), size, **options),
    "lists of indices": lambda bad, size, **options: DataLoader(
        Unreadable(bad), None, sampler=BatchSampler(SequentialSampler(range(SIZE)), size, False), **options
    ),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", LOADERS)
def test_an_error_keeps_its_type_and_names_the_index_the_rank_and_the_step(name, workers):
    def run():
        loader = make_accelerator().prepare(LOADERS[name]({13}, 3, num_workers=workers))
        return told_by(OSError, list, loader)

    told = alone(run)
    assert "cannot identify image file" in told
    assert "The sample is index 13 of the " in told
    assert "Rank 0 has met" in told
    assert name == "one by one" or "at step 5 of epoch 0" in told


def test_a_collators_error_names_the_batch_and_is_not_passed_over():
    def run():
        accelerate_dl_patch.apply(skip_errors=5)
        loader = DataLoader(range(SIZE), 3, collate_fn=lambda samples: 1 / (samples[0] - 6))
        return told_by(ZeroDivisionError, list, make_accelerator().prepare(loader))

    assert "The batch has the indices [6, 7, 8]." in alone(run)


@settings(max_examples=14, phases=["explicit", "generate"])
@given(
    name=st.sampled_from(list(LOADERS)),
    bad=st.sets(st.integers(1, SIZE - 1), min_size=1, max_size=4),
    size=st.integers(1, 3),
    workers=st.sampled_from([0, 0, 2]),
    world=st.integers(1, 3),
    dispatches=st.booleans(),
)
@example("__getitems__", {0, 5, 22}, 1, 0, 2, False)
@example("__getitems__", {2, 3, 22}, 2, 2, 1, False)
@example("__getitems__", {0, 1}, 1, 0, 2, False)
@example("lists of indices", {1, 4, 5}, 2, 0, 2, False)
def test_bad_samples_at_seeded_places_cost_no_good_one(name, bad, size, workers, world, dispatches):
    def run(**options):
        accelerate_dl_patch.apply(skip_errors=len(bad))
        return gathered(lambda: LOADERS[name](bad, size, num_workers=workers), dispatch_batches=dispatches, **options)

    with tempfile.TemporaryDirectory() as folder:
        first, *others = on_ranks(world, lambda: run(save=(3, Path(folder))))
        assert all(other == first for other in others)
        for epoch in first:
            assert sorted(each for step in epoch for each in step) == sorted(set(range(SIZE)) - bad)
        assert on_ranks(world, lambda: run(load=Path(folder)))[0] == [first[0][3:], first[1]]


def read_all(bad, most, workers=0, **options):
    accelerate_dl_patch.apply(skip_errors=most)
    return gathered(lambda: DataLoader(Unreadable(bad), 2, num_workers=workers), **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_each_is_logged_and_one_more_is_an_error(workers):
    def run():
        with messages() as heard:
            return told_by(OSError, read_all, {3, 9, 20}, 2, workers), [line for line in heard if "leaves" in line]

    told, (first, second) = alone(run)
    assert "index 20 of the Unreadable. It is one more than skip_errors=2 allows" in told
    assert first.startswith("Rank 0 leaves out index 3 of the Unreadable (OSError: cannot identify image file).")
    assert "left out 2 of the 2 samples" in second


def test_the_limit_is_for_all_ranks_together():
    with pytest.raises(accelerate_dl_patch.RankError, match="cannot identify image file"):
        on_ranks(2, read_all, {0, 18}, 1)  # Each rank meets one.


@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 1)])
def test_a_checkpoint_keeps_the_count(before, after, tmp_path):
    on_ranks(before, lambda: read_all({2}, 1, save=(2, tmp_path)))
    assert "index 20 " in on_ranks(after, lambda: told_by(OSError, lambda: read_all({2, 20}, 1, load=tmp_path)))[0]


def test_a_result_for_each_sample_of_a_short_batch_is_gathered_rightly():
    def run():
        accelerate_dl_patch.apply(skip_errors=1)
        accelerator = make_accelerator()
        losses = []
        for _ in accelerator.prepare(DataLoader(Unreadable({5}), 3)):
            losses += accelerator.gather_for_metrics(torch.ones(()).repeat(3)).tolist()
            backward(accelerator)
        return len(losses)

    assert on_ranks(2, run) == [SIZE - 1] * 2


@pytest.mark.parametrize("wrong", [-1, True, 1.5, "3"])
def test_a_wrong_limit_is_refused(wrong):
    with pytest.raises(ValueError, match="skip_errors is the number of samples"):
        accelerate_dl_patch.apply(skip_errors=wrong)


class WithoutLength(Unreadable):
    def __len__(self):
        raise NotImplementedError


def test_a_length_that_raises_does_not_hide_the_error_of_a_sample():
    def run():
        loader = make_accelerator().prepare(DataLoader(WithoutLength({3}), 2, sampler=range(6)))
        return told_by(OSError, list, loader)

    assert "The sample is index 3 of the WithoutLength" in alone(run)
