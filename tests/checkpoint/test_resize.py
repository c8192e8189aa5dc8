"""Resuming under another world size, batch size or number of workers."""

import datasets
import pytest
import torch
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, DistributedSampler, Sampler, WeightedRandomSampler

from accelerate_dl_patch import already_sharded
from tests.support.data import Numbers, StatefulStream, Stream
from tests.support.harness import make_accelerator, on_ranks, outcome, rank, world_size

SIZE = 101


def shuffled_rows():
    return datasets.Dataset.from_dict({"id": range(SIZE)}).to_iterable_dataset(4).shuffle(seed=0, buffer_size=9)


LOADERS = {
    "shuffled": lambda batch: DataLoader(Numbers(SIZE), batch, shuffle=True),
    "other workers": lambda batch: DataLoader(Numbers(SIZE), batch, shuffle=True, num_workers=world_size() % 3),
    "weighted": lambda batch: DataLoader(Numbers(SIZE), batch, sampler=WeightedRandomSampler([1] * SIZE, SIZE, False)),
    "distributed": lambda batch: DataLoader(
        Numbers(SIZE), batch, sampler=DistributedSampler(range(SIZE), world_size(), rank())
    ),
    "stateless": lambda batch: DataLoader(Stream(SIZE), batch),
    "stateful": lambda batch: DataLoader(StatefulStream(SIZE), batch, num_workers=2),
    "datasets": lambda batch: DataLoader(
        shuffled_rows(), batch, collate_fn=lambda rows: torch.tensor([r["id"] for r in rows])
    ),
}


def leg(folder, batch, first_step, steps, stateful, loaders=LOADERS):
    """Each loader's global batches."""
    seen = {}
    for name, make in loaders.items():
        accelerator = make_accelerator(stateful)
        set_seed(first_step)
        loader = accelerator.prepare(make(batch))
        if first_step:
            accelerator.load_state(folder / f"{name}{first_step}")
        seen[name] = []
        for step, ids in enumerate(loader if stateful else accelerator.skip_first_batches(loader, first_step), 1):
            seen[name].append(accelerator.gather_for_metrics(ids).tolist())
            if step == steps:
                accelerator.save_state(folder / f"{name}{first_step + steps}")
                break
    return seen


@pytest.mark.parametrize(
    ("layouts", "stateful"),
    [([(1, 4), (2, 4), (3, 5)], True), ([(4, 3), (1, 5), (2, 2)], False), ([(2, 6), (3, 4), (4, 3)], False)],
    ids=str,
)
def test_no_sample_is_lost_or_repeated(layouts, stateful, tmp_path):
    legs = [
        on_ranks(world, leg, tmp_path, batch, 3 * place, 3 if place < 2 else None, stateful)[0]
        for place, (world, batch) in enumerate(layouts)
    ]
    for name in LOADERS:
        assert sorted(sample for each in legs for step in each[name] for sample in step) == list(range(SIZE)), name
    if len({world * batch for world, batch in layouts}) == 1:
        whole = on_ranks(layouts[0][0], leg, tmp_path, layouts[0][1], 0, None, stateful)[0]
        for name in ("shuffled", "other workers", "weighted", "distributed"):
            assert [sorted(step) for each in legs for step in each[name]] == [sorted(step) for step in whole[name]]


def test_a_script_may_convert_its_step_count(tmp_path):
    loaders = {"shuffled": LOADERS["shuffled"]}
    before = on_ranks(1, leg, tmp_path, 4, 0, 6, False, loaders)[0]["shuffled"]
    (tmp_path / "shuffled6").rename(tmp_path / "shuffled3")
    after = on_ranks(2, leg, tmp_path, 4, 3, None, False, loaders)[0]["shuffled"]
    assert sorted(sample for step in before + after for sample in step) == list(range(SIZE))


class OrderedByBatchSize(Sampler):
    def __init__(self, batch):
        self.order = sorted(range(SIZE), key=lambda index: index % batch)

    def __iter__(self):
        return iter(self.order)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda batch: already_sharded(DataLoader(StatefulStream(SIZE), 2)), "the world size was 2 and is 3"),
        (
            lambda batch: DataLoader(Numbers(SIZE), batch, sampler=OrderedByBatchSize(batch)),
            "order depends on the batch size",
        ),
    ],
    ids=["sharded stream", "order"],
)
def test_what_cannot_be_dealt_anew_is_refused_on_every_rank(make, said, tmp_path):
    on_ranks(2, leg, tmp_path, 2, 0, 3, True, {"": make})
    assert all(said in error for error in on_ranks(3, outcome, leg, tmp_path, 3, 3, None, True, {"": make}))


def test_a_new_rank_joins_the_accumulation_window(tmp_path):
    def run(resume):
        accelerator = make_accelerator(gradient_accumulation_steps=3)
        accelerator.prepare(DataLoader(range(8)))
        accelerator.step = 0 if resume else 2
        (accelerator.load_state if resume else accelerator.save_state)(tmp_path)
        return accelerator.step

    on_ranks(1, run, False)
    assert on_ranks(2, run, True) == [2, 2]
