"""Ranks that each take their share of a shuffle go through the order of rank 0, and keep their own generators."""

import random
import time
from itertools import islice

import accelerate
import datasets
import numpy as np
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import set_seed
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Sampler, SubsetRandomSampler, get_worker_info

from tests.support.data import Augmented, Numbers, Stream, noise
from tests.support.harness import (
    Script,
    check_every_cut,
    draws,
    in_step,
    loads_without_a_random_state,
    make_accelerator,
    needs_accelerate,
    on_ranks,
    rank,
    thorough_except,
    warnings_in,
)

SIZE = 24
EVERYTHING = list(range(SIZE))


class Shuffling(Sampler):
    def __len__(self):
        return SIZE


class ByTorch(Shuffling):
    def __iter__(self):
        return iter(torch.randperm(SIZE).tolist())


class InPlace(Shuffling):
    def __init__(self):
        self.order, self.passes = list(range(SIZE)), 0

    def __iter__(self):
        self.passes += 1
        random.shuffle(self.order)
        yield from self.order


class OneAtATime(Shuffling):
    def __iter__(self):
        left = list(range(SIZE))
        while left:
            yield left.pop(np.random.randint(len(left)))


class LateDraws(Shuffling):
    def __iter__(self):
        yield from range(12)
        yield from random.sample(range(12, 18), 6)
        yield from (18 + torch.randperm(6)).tolist()


class Endless(Shuffling):
    """Its generator outlasts a pass, so it cannot be wound back."""

    def __init__(self):
        self.indices = (index for _ in range(99) for index in torch.randperm(SIZE).tolist())

    def __iter__(self):
        return islice(self.indices, SIZE)


class Buckets:
    batch_size = 2

    def __len__(self):
        return SIZE // 2

    def __iter__(self):
        return iter(np.random.permutation(SIZE).reshape(-1, 2).tolist())


class Nested:
    """Accelerate does not find the sampler in it, and so gives that no generator."""

    batch_size = 2

    def __init__(self):
        self.inner = BatchSampler(SubsetRandomSampler(range(SIZE)), 2, drop_last=False)

    def __len__(self):
        return len(self.inner)

    def __iter__(self):
        return iter(self.inner)


class ShuffleBuffer(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        buffer = []
        for sample in EVERYTHING[worker.id :: worker.num_workers] if worker else EVERYTHING:
            buffer.append(sample)
            if len(buffer) == 5:
                yield buffer.pop(random.randrange(5))
        yield from buffer


class NoisyStream(IterableDataset):
    def __iter__(self):
        return ({"id": sample, "noise": noise()} for sample in EVERYTHING)


def table():
    return datasets.Dataset.from_dict({"id": EVERYTHING})


ON_GLOBALS = {
    "torch": lambda: DataLoader(Augmented(SIZE), 2, sampler=ByTorch()),
    "in place": lambda: DataLoader(Numbers(SIZE), 2, sampler=InPlace()),
    "one at a time": lambda: DataLoader(Augmented(SIZE), 2, sampler=OneAtATime()),
    "late draws": lambda: DataLoader(Numbers(SIZE), 1, sampler=LateDraws()),
    "endless": lambda: DataLoader(Numbers(SIZE), 2, sampler=Endless()),
    "batch sampler": lambda: DataLoader(Numbers(SIZE), batch_sampler=Buckets()),
    "nested": lambda: DataLoader(Numbers(SIZE), batch_sampler=Nested()),
    "workers": lambda: DataLoader(Augmented(SIZE), 2, sampler=ByTorch(), num_workers=1),
    "stream": lambda: DataLoader(ShuffleBuffer(), 2),
    "stream in workers": lambda: DataLoader(ShuffleBuffer(), 2, num_workers=2),
}
UNSEEDED = {
    "files": lambda: DataLoader(table().to_iterable_dataset(6).shuffle(buffer_size=4), 2),
    "one file": lambda: DataLoader(table().to_iterable_dataset(1).shuffle(buffer_size=4), 2),
    "table": lambda: DataLoader(table().shuffle(), 2),
}


def ids(batches):
    return [sample for batch in batches for sample in (batch["id"] if isinstance(batch, dict) else batch).tolist()]


def training(loader, is_alike=False):
    for batch in in_step(loader):
        yield batch
        if is_alike or rank() == 0:
            draws()


def two_epochs(kinds, is_alike=False, **options):
    """For each kind, this rank's epochs and its next draws."""
    accelerator = make_accelerator(dispatch_batches=False, **options)
    results = {}
    for name, make in kinds.items():
        set_seed(0 if is_alike else rank())
        loader = accelerator.prepare(make())
        results[name] = [ids(training(loader, is_alike)) for _ in range(2)], draws()
    return results


def assert_whole(ranks):
    for name in ranks[0]:
        for epoch in zip(*(own[name][0] for own in ranks), strict=True):
            assert sorted(sample for own in epoch for sample in own) == EVERYTHING, name


@pytest.mark.matrix
@pytest.mark.parametrize("world", thorough_except([2, 3], 2))
@needs_accelerate("0.33")  # Older versions refuse a batch sampler that has no `sampler`.
def test_every_sample_comes_once_and_the_generators_stay_different(world):
    results = on_ranks(world, warnings_in, two_epochs, ON_GLOBALS | UNSEEDED)
    ranks = [own for own, _ in results]
    assert_whole(ranks)
    assert not any(told for _, told in results)
    for name, (_, first) in ranks[0].items():
        assert all(map(float.__ne__, first, ranks[1][name][1])), name


def test_ranks_that_are_seeded_alike_get_the_batches_and_draws_of_stock():
    assert on_ranks(2, two_epochs, ON_GLOBALS, True) == on_ranks(2, two_epochs, ON_GLOBALS, True, patched=False)


def test_a_rank_draws_as_on_stock_after_a_sampler_that_shuffles_once():
    kinds = {name: ON_GLOBALS[name] for name in ("torch", "in place", "batch sampler")}
    (first, second), (stock_first, stock_second) = (on_ranks(2, two_epochs, kinds, patched=on) for on in (True, False))
    assert first == stock_first
    assert [own[1] for own in second.values()] == [own[1] for own in stock_second.values()]


def test_a_stream_that_only_augments_keeps_each_ranks_own_noise():
    def run():
        accelerator = make_accelerator(dispatch_batches=False)
        set_seed(rank())
        return [batch["noise"].tolist() for batch in accelerator.prepare(DataLoader(NoisyStream(), 2))]

    assert on_ranks(2, run) == on_ranks(2, run, patched=False)


@needs_accelerate("1.0")
def test_the_seed_of_a_seedable_sampler_is_that_of_rank_zero():
    from transformers.trainer_pt_utils import LengthGroupedSampler

    kinds = {
        "shuffled": lambda: DataLoader(Numbers(SIZE), 2, shuffle=True),
        "by length": lambda: DataLoader(Numbers(SIZE), 2, sampler=LengthGroupedSampler(2, lengths=[1, 2] * 12)),
    }
    assert_whole(on_ranks(2, lambda: two_epochs(kinds, use_seedable_sampler=True)))


def test_a_generator_that_accelerate_makes_and_does_not_synchronise_is_that_of_rank_zero():
    def run():
        make_accelerator()
        set_seed(rank())
        rng_types = ["generator"]  # The first loader has no generator, so stock empties this list.
        loaders = DataLoader(Numbers(SIZE), 2), DataLoader(Numbers(SIZE), 2, shuffle=True)
        _, second = (accelerate.data_loader.prepare_data_loader(each, rng_types=rng_types) for each in loaders)
        return ids(second)

    first, second = on_ranks(2, run)
    assert sorted(first + second) == EVERYTHING


@pytest.mark.parametrize("lone", [0, 1])
def test_a_lone_peek_or_pass_is_not_taken_for_the_pass_of_all(lone):
    def run():
        accelerator = make_accelerator()
        set_seed(0)
        loader = accelerator.prepare(ON_GLOBALS["torch"]())
        if rank() == lone:
            time.sleep(0.2)
            next(iter(loader))
            assert len(ids(loader)) == SIZE // 2
        return ids(in_step(loader))

    first, second = on_ranks(2, run, timeout=30)
    assert sorted(first + second) == EVERYTHING


def test_rank_zero_waits_for_nobody():
    def run():
        accelerator = make_accelerator(dispatch_batches=False)
        kinds = (ON_GLOBALS | UNSEEDED).values()
        return [len(ids(accelerator.prepare(make()))) for make in kinds] if rank() == 0 else None

    assert set(on_ranks(2, run, timeout=60)[0]) == {SIZE // 2}


def test_ranks_may_loop_in_different_branches_and_prepare_one_after_the_other():
    def run():
        accelerator = make_accelerator(dispatch_batches=False)
        set_seed(rank())
        with accelerator.main_process_first():
            loader, stream = accelerator.prepare(ON_GLOBALS["one at a time"](), UNSEEDED["files"]())
        if rank() == 0:
            return ids(in_step(loader)), ids(in_step(stream))
        return ids(in_step(loader)), ids(in_step(stream))

    for first, second in zip(*on_ranks(2, run, timeout=30), strict=True):
        assert sorted(first + second) == EVERYTHING


def test_a_sampler_that_broadcasts_its_order_is_run_once():
    class Broadcasting(Shuffling):
        def __iter__(self):
            order = torch.randperm(SIZE)
            dist.broadcast(order, 0)
            return iter(order.tolist())

    assert_whole(on_ranks(2, two_epochs, {"": lambda: DataLoader(Numbers(SIZE), 2, sampler=Broadcasting())}))


def test_passes_leave_no_keys_in_the_store():
    def run():
        accelerator = make_accelerator()
        loader = accelerator.prepare(ON_GLOBALS["one at a time"]())
        counts = []
        for _ in range(8):
            ids(in_step(loader))
            counts.append(dist.distributed_c10d._get_default_store().num_keys())
        return counts[-1] - counts[1]

    assert on_ranks(2, run)[0] < 6


RESUMED = [name for name in ON_GLOBALS if name != "endless"]


@loads_without_a_random_state
@pytest.mark.parametrize("name", thorough_except(RESUMED, "in place", "one at a time", "stream"))
def test_the_common_order_resumes_exactly(name, tmp_path):
    script = Script(ON_GLOBALS[name], 2, options={"dispatch_batches": False}, epochs=2, seed_by_rank=True)
    check_every_cut(script, tmp_path, every=2)


@loads_without_a_random_state
@pytest.mark.parametrize("world", [2, 3])
def test_an_epoch_that_only_rank_zero_saved_is_finished_on_any_ranks(world, tmp_path):
    kinds = {"torch": ON_GLOBALS["torch"], "in place": ON_GLOBALS["in place"], "one file": UNSEEDED["one file"]}

    def run(resumes):
        seen = {}
        for name, make in kinds.items():
            accelerator = make_accelerator(stateful=True, dispatch_batches=False)
            set_seed(rank() + 10 * resumes)
            loader = accelerator.prepare(make())
            if resumes:
                accelerator.load_state(tmp_path / name)
            batches = training(loader)
            seen[name] = ids(batches if resumes else islice(batches, 3))
            if rank() == 0 and not resumes:
                accelerator.save_state(tmp_path / name)
            accelerator.wait_for_everyone()
        return seen

    ranks = on_ranks(2, run, False) + on_ranks(world, run, True)
    for name in kinds:
        assert sorted(sample for own in ranks for sample in own[name]) == EVERYTHING, name


def test_orders_that_the_script_has_fixed_differently_are_warned_of():
    def run():
        accelerator = make_accelerator()
        loader = DataLoader(Numbers(SIZE), 2, sampler=random.Random(rank()).sample(EVERYTHING, SIZE))
        ids(in_step(accelerator.prepare(loader)))
        accelerator.wait_for_everyone()

    assert any("different orders" in warning for _, told in on_ranks(2, warnings_in, run) for warning in told)


def test_epochs_that_are_broken_off_are_not_compared_with_each_other():
    def run():
        accelerator = make_accelerator()
        set_seed(0)
        loader = accelerator.prepare(DataLoader(Numbers(SIZE), 2, shuffle=True))
        for _ in range(3):
            ids(islice(training(loader), 2))
            accelerator.wait_for_everyone()

    assert [told for _, told in on_ranks(2, warnings_in, run)] == [[], []]


class Unsplit(Stream):
    def mine(self):
        return self.ids


class Constant(Stream):
    def mine(self):
        return [0] * 8


@pytest.mark.parametrize(("kind", "warnings"), [(Unsplit, 1), (Stream, 0), (Constant, 0)])
def test_workers_that_all_yield_the_same_samples_are_warned_of_once(kind, warnings):
    def run():
        loader = make_accelerator().prepare(DataLoader(kind(SIZE), 2, num_workers=2))
        return ids(loader) + ids(loader)

    ((_, told),) = on_ranks(1, warnings_in, run)
    assert ["yield the same samples" in warning for warning in told] == [True] * warnings
