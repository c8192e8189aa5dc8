"""Samplers, collators and datasets that change during a run, by themselves or through the script."""

from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from tests.support.data import Numbers, Stream
from tests.support.harness import (
    Script,
    alone,
    check_every_cut,
    make_accelerator,
    straight_and_resumed,
)


class Rewinding(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        self.next = 0
        return self

    def __next__(self):
        if self.next == len(self.items):
            raise StopIteration
        self.next += 1
        return self.items[self.next - 1]


def test_an_iterator_that_rewinds_in_iter_is_not_rewound():
    def run():
        loaders = DataLoader(Rewinding(range(4)), 2), DataLoader(range(4), batch_sampler=Rewinding([[0, 1], [2, 3]]))
        return [[batch.tolist() for batch in islice(loader, 5)] for loader in make_accelerator().prepare(*loaders)]

    assert alone(run) == [[[0, 1], [2, 3]]] * 2


class CountingCollate:
    def __init__(self):
        self.calls = 0

    def __call__(self, samples):
        self.calls += 1
        return torch.tensor(samples) + 100 * self.calls


class OpensLazily(Stream):
    def __init__(self):
        self.file = self.offsets = None

    def __iter__(self):
        if self.offsets is None:
            self.file, self.offsets = open(__file__, "rb"), list(range(0, 90, 10))  # noqa: SIM115
        for offset in self.offsets:
            self.file.seek(offset)
            yield self.file.read(1)[0]


class Curriculum(Numbers):
    def set_epoch(self, epoch):
        self.size = 4 + 2 * epoch


@pytest.mark.parametrize(
    "loader",
    [
        lambda: DataLoader(range(8), 2, collate_fn=CountingCollate()),
        lambda: DataLoader(Stream(8), 2, collate_fn=CountingCollate()),
        lambda: DataLoader(OpensLazily(), 2),
        lambda: DataLoader(Curriculum(4), shuffle=True),
    ],
    ids=["counting collator", "counting collator on a stream", "lazy file", "length by epoch"],
)
def test_it_resumes_exactly(loader, tmp_path):
    check_every_cut(Script(loader), tmp_path)


class Adaptive(Sampler):
    def __init__(self, accelerator):
        self.accelerator, self.losses = accelerator, [0.0] * 6

    def __iter__(self):
        return iter(sorted(range(6), key=self.losses.__getitem__))


def test_what_the_script_changes_during_an_epoch_is_not_wound_back(tmp_path):
    def script(save, load):
        accelerator = make_accelerator(stateful=True)
        sampler, optimizer = Adaptive(accelerator), torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        loader, optimizer, schedule = accelerator.prepare(DataLoader(range(6), sampler=sampler), optimizer, schedule)
        if load:
            accelerator.load_state(load)
        seen = []
        for epoch in range(2):
            for index in loader:
                sampler.losses[index] = -index.item()
                optimizer.step()
                schedule.step()
                seen.append((index.item(), schedule.get_last_lr()))
                if save and (epoch, index) == (0, 2):
                    accelerator.save_state(save)
        return seen[-9:]

    straight, resumed = straight_and_resumed(script, tmp_path)
    assert resumed == straight


class Scaled(Stream):
    scale = 1

    def __iter__(self):
        return (sample * self.scale for sample in self.ids)


def test_what_the_script_sets_for_the_next_epoch_is_kept(tmp_path):
    def script(save, load):
        accelerator, dataset = make_accelerator(), Scaled(3)
        loader = accelerator.prepare(DataLoader(dataset, 3))
        if load:
            accelerator.load_state(load)
        for epoch in range(bool(load), 2):
            dataset.scale = 10 + epoch
            seen = [batch.tolist() for batch in loader]
            if save and epoch == 0:
                accelerator.save_state(save)
        return seen

    assert straight_and_resumed(script, tmp_path) == ([[0, 11, 22]],) * 2
