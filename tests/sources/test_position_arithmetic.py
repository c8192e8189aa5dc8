"""Properties of the position arithmetic, without processes."""

import accelerate.data_loader as stock
import pytest
import torch
from accelerate import PartialState
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SubsetRandomSampler

from accelerate_dl_patch import FeistelSampler, StatefulDataLoaderShard
from accelerate_dl_patch.ranks.balance import source_shards
from accelerate_dl_patch.sources.indexed.order import order_of
from accelerate_dl_patch.state.rng import RngLog
from tests.support.data import InPlaceSampler, Stream
from tests.support.harness import needs_accelerate

pytestmark = pytest.mark.matrix
sizes, worlds, batch_sizes = st.integers(1, 60), st.integers(1, 5), st.integers(1, 5)
SAMPLERS = {
    "random": lambda size: RandomSampler(range(size), generator=torch.Generator().manual_seed(1)),
    "global": lambda size: RandomSampler(range(size)),
    "subset": lambda size: SubsetRandomSampler(range(size)),
    "own": InPlaceSampler,
    "feistel": FeistelSampler,
}


@pytest.fixture(autouse=True, scope="module")
def _leave_no_state_for_forked_ranks():
    yield
    PartialState._reset_state()
    stock.GradientState._reset_state()


def rank_loader(size, batches, world, index, **options):
    wrapper = stock.BatchSamplerShard(batches, world, index, **options)
    return StatefulDataLoaderShard(range(size), batch_sampler=wrapper, collate_fn=list)


@given(sizes, worlds, batch_sizes, st.booleans(), st.booleans(), st.booleans(), st.booleans())
def test_indices_are_dealt_as_by_stock(size, world, batch, drop_last, split, even, opaque):
    class Opaque(BatchSampler):
        def __iter__(self):
            yield from super().__iter__()

    batches = (Opaque if opaque else BatchSampler)(range(size), batch * (world if split else 1), drop_last)
    for index in range(world):
        loader = rank_loader(size, batches, world, index, split_batches=split, even_batches=even)
        assert list(loader) == list(loader.batch_sampler)


@needs_accelerate("1.16")
@given(st.lists(st.integers(1, 4), min_size=1, max_size=12), worlds, st.booleans())
def test_batches_of_varying_sizes_are_dealt_as_by_stock(lengths, world, even):
    batches = [list(range(place * 4, place * 4 + length)) for place, length in enumerate(lengths)]
    for index in range(world):
        loader = rank_loader(48, batches, world, index, even_batches=even)
        assert list(loader) == list(loader.batch_sampler)


@given(sizes, worlds, batch_sizes, st.booleans())
def test_streams_are_strided_as_by_stock(size, world, batch, drop_last):
    for index in range(world):
        stride = stock.IterableDatasetShard(Stream(size), batch, drop_last, world, index)
        loader = StatefulDataLoaderShard(stride, batch_size=batch, drop_last=drop_last, collate_fn=list)
        assert [sample for samples in loader for sample in samples] == [sample for sample in stride]  # noqa: C416


@given(sizes, worlds, batch_sizes, st.booleans(), st.booleans())
def test_a_distributed_sampler_is_followed(size, world, batch, sampler_drops, loader_drops):
    for index in range(world):
        sampler = DistributedSampler(range(size), world, index, seed=4, drop_last=sampler_drops)
        loader = StatefulDataLoaderShard(
            range(size), batch_size=batch, sampler=sampler, drop_last=loader_drops, collate_fn=list
        )
        assert list(loader) == list(BatchSampler(sampler, batch, loader_drops))


@given(st.integers(1, 3000), st.integers(0, 3000), st.sampled_from([*SAMPLERS, "seedable"]))
def test_seeking_gives_the_samplers_order_and_draws(size, start, name):
    def sampler():
        torch.manual_seed(3)
        seedable = getattr(stock, "SeedableRandomSampler", RandomSampler)
        return seedable(range(size)) if name == "seedable" else SAMPLERS[name](size)

    theirs = sampler()
    wanted = list(theirs)[start:], list(theirs)
    ours = sampler()
    order = order_of(ours, RngLog(1))
    order.skip(start)
    assert (order.take(size + 1), list(ours)) == wanted


@settings(max_examples=150)
@given(
    st.integers(1, 120),
    st.sampled_from([*SAMPLERS, "distributed"]),
    st.lists(st.tuples(worlds, batch_sizes, st.integers(0, 6)), min_size=1, max_size=5),
    st.tuples(worlds, batch_sizes),
)
def test_a_chain_of_resumes_under_any_layouts_keeps_the_order(size, name, legs, last_leg):
    def loader(world, index, batch):
        if name == "distributed":
            sampler = DistributedSampler(range(size), world, index)
            return StatefulDataLoaderShard(range(size), batch_size=batch, sampler=sampler, collate_fn=list)
        return rank_loader(size, BatchSampler(SAMPLERS[name](size), batch, False), world, index)

    torch.manual_seed(0)
    wanted, seen, state = [batch[0] for batch in loader(1, 0, 1)], [], None
    for number, (world, batch, steps) in enumerate([*legs, (*last_leg, size)]):
        taken, states = [], []
        for index in range(world):
            torch.manual_seed(number if seen else 0)
            mine = loader(world, index, batch)
            if state is not None:
                mine.load_state_dict(state)
            taken.append(
                [
                    samples[: mine.patch_core.real_rows()(len(samples))]
                    for _, samples in zip(range(steps), mine, strict=False)
                ]
            )
            states.append(mine.state_dict())
        for step in zip(*taken, strict=True):
            interleaved = [part[row] for row in range(batch) for part in step if row < len(part)]
            seen += interleaved if name == "distributed" else [sample for part in step for sample in part]
        state = states[0]
        if state["_iterator_finished"]:
            break
    assert seen == wanted


@given(st.lists(st.integers(0, 6), min_size=1, max_size=8).filter(any))
def test_spare_batches_go_to_dry_ranks_before_any_is_copied(held):
    plan = source_shards(held)
    real = [donor for donor, is_copy in plan if not is_copy]
    assert len(real) == min(sum(held), len(held))
    assert all(real.count(shard) <= count for shard, count in enumerate(held))
    assert all(held[donor] for donor, _ in plan)
    assert all(plan[shard] == (shard, False) for shard, count in enumerate(held) if count)
