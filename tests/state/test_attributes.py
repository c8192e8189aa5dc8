"""The script's objects belong to the script: what a load restores of them, and what it leaves alone."""

import collections
import dataclasses
import os
import random
import tracemalloc
from argparse import Namespace

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from tests.support.data import Numbers, StatefulStream
from tests.support.harness import Script, alone, check_every_cut, make_accelerator, plain, warnings_in
from tests.support.objects import after_an_epoch

pytestmark = pytest.mark.matrix


class Shuffles(IterableDataset):
    def __init__(self, entries, seed=0):
        self.entries, self.seed, self.random = entries, seed, random.Random(seed)

    def __iter__(self):
        self.random.shuffle(self.entries)
        return iter(self.entries)


class CachesAShard(IterableDataset):
    def __init__(self, lazily):
        self.shard, self.text = (-1, None) if lazily else (0, "01")

    def __iter__(self):
        for shard in (1, 0, 1):
            if shard != self.shard:
                self.shard, self.text = shard, f"{shard}{shard + 1}"
            yield from map(int, self.text)


class OpensADescriptor(IterableDataset):
    descriptor = None

    def __init__(self):
        self.random = random.Random(0)

    def __iter__(self):
        self.descriptor = self.descriptor or os.open(__file__, os.O_RDONLY)
        return (os.pread(self.descriptor, 1, offset)[0] for offset in self.random.sample(range(40), 8))


class LazyNoise(Numbers):
    noise = None

    def __getitem__(self, index):
        self.noise = self.noise or np.random.Generator(np.random.Philox(3))
        return self.noise.integers(1000)


class PerClass:
    def __init__(self):
        self.generators = {"even": random.Random(0), "odd": random.Random(1)}

    def __iter__(self):
        return iter(
            self.generators["even"].sample(range(0, 8, 2), 4) + self.generators["odd"].sample(range(1, 8, 2), 4)
        )


Span = collections.namedtuple("Span", "start stop")


class Spans:
    def __init__(self):
        self.spans = [Span(first, first + 2) for first in range(0, 8, 2)]

    def __iter__(self):
        random.shuffle(self.spans)
        return (list(range(*span)) for span in self.spans)


class NoState(Numbers):
    def state_dict(self):
        raise NotImplementedError

    load_state_dict = state_dict


class StreamWithNoState(StatefulStream):
    def state_dict(self):
        raise NotImplementedError


class CountsReads(Numbers):
    def __init__(self, size):
        self.size, self.count = size, 0

    def __getitem__(self, index):
        self.count += 1
        return 100 * self.count + index

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def held_by_the_script():
    held_by_the_script.files = [f"part-{number}" for number in range(8)]
    return DataLoader(Shuffles(held_by_the_script.files), 2)


EXACT = {
    "a list that the script holds too": held_by_the_script,
    "a cache": lambda: DataLoader(CachesAShard(False), 2),
    "a lazy cache": lambda: DataLoader(CachesAShard(True), 2),
    "a descriptor": lambda: DataLoader(OpensADescriptor(), 2),
    "a lazy generator": lambda: DataLoader(LazyNoise(8), 2),
    "generators in a dict": lambda: DataLoader(range(8), 2, sampler=PerClass()),
    "an unknown class": lambda: DataLoader(range(8), batch_sampler=Spans()),
    "a state_dict that raises": lambda: DataLoader(NoState(8), 2, shuffle=True),
    "a stream's state_dict that raises": lambda: DataLoader(StreamWithNoState(8), 2),
    "a state that reading changes": lambda: DataLoader(CountsReads(8), 2),
}


@pytest.mark.parametrize("style", ["stateful", "by hand"])
@pytest.mark.parametrize("name", EXACT)
def test_it_resumes_exactly(name, style, tmp_path):
    check_every_cut(Script(EXACT[name], style=style), tmp_path)


@pytest.mark.parametrize("changed", [{"size": 8, "seed": 0}, {"size": 6, "seed": 7}], ids=["longer list", "new seed"])
def test_what_this_run_starts_from_wins_with_a_warning(changed, tmp_path):
    def loader(size, seed):
        return DataLoader(Shuffles(list(range(size)), seed))

    alone(after_an_epoch, tmp_path, lambda: loader(6, 0), False)
    seen, (warning,) = alone(warnings_in, after_an_epoch, tmp_path, lambda: loader(**changed), True)
    assert seen == [plain(batch) for batch in loader(**changed)]
    assert "another seed or other contents" in warning


class Watches:
    first = 0

    def __init__(self, args, counts):
        self.args, self.counts = args, counts

    def __iter__(self):
        return iter(range(self.first, 6))


def test_what_the_script_shares_or_sets_is_left_alone(tmp_path):
    def run(resumed):
        accelerator, counts = make_accelerator(), torch.zeros(6)
        args = Namespace(steps=0, counts=counts)
        sampler = Watches(args, counts)
        loader = accelerator.prepare(DataLoader(range(6), sampler=sampler))
        if resumed:
            accelerator.load_state(tmp_path)
            sampler.first = 2
            counts += 10
        for index in loader:
            args.steps += 1
            counts[index] += 1
            if args.steps == 2 and not resumed:
                accelerator.save_state(tmp_path)
        return args.steps, counts.tolist(), sampler.counts is counts

    alone(run, False)
    assert alone(run, True) == (4, [10, 10, 11, 11, 11, 11], True)


class Levels(Numbers):
    level = calls = 0

    def __getitem__(self, index):
        return 100 * self.level + index

    def state_dict(self):
        Levels.calls += 1
        return {"level": self.level, "size": self.size}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("registered", [False, True])
def test_a_datasets_state_is_that_of_the_save_and_is_seldom_asked_for(registered, tmp_path):
    def run(resumed):
        accelerator, data = make_accelerator(stateful=True), Levels(200)
        loader = accelerator.prepare(DataLoader(data))
        if registered:
            accelerator.register_for_checkpointing(data)
        if resumed:
            accelerator.load_state(tmp_path)
            return [batch.item() for batch in loader], Levels.calls
        list(loader)
        data.level, data.size = 1, 204
        batches = iter(loader)
        next(batches)
        accelerator.save_state(tmp_path)
        return [batch.item() for batch in batches], Levels.calls

    (wanted, calls), (seen, _) = alone(run, False), alone(run, True)
    assert seen == wanted == list(range(101, 304))
    assert calls < 50


@dataclasses.dataclass
class Example:
    number: int
    parent: object = None


def test_a_buffer_that_cannot_be_stored_warns_at_the_save_and_is_replayed(tmp_path):
    def loader():
        rows = datasets.Dataset.from_dict({"id": range(60)}).to_iterable_dataset(3)
        rows = rows.map(lambda row: {"extra": Example(row["id"])}).shuffle(seed=1, buffer_size=8)
        return DataLoader(rows, collate_fn=lambda batch: batch[0]["id"])

    script = Script(loader, epochs=1)
    whole, (warning,) = alone(
        warnings_in,
        lambda: script.run(save=lambda accelerator, cut: cut == (0, 20) and accelerator.save_state(tmp_path)),
    )
    assert "Example" in warning
    assert alone(script.run, tmp_path, (0, 20)) == whole[20:]


@pytest.mark.parametrize("world", [1, 2])
def test_a_batch_with_a_cycle_is_delivered_and_saved(world, tmp_path):
    def collate(numbers):
        root = Example([])
        root.number.append(Example(torch.tensor(numbers), root))
        return root

    def describe(root):
        return root.number[0].number.tolist(), root.number[0].parent is root

    check_every_cut(
        Script(lambda: DataLoader(StatefulStream(12), 2, collate_fn=collate), world, describe=describe), tmp_path
    )


class ShufflesAnArray:
    def __init__(self):
        self.order = np.arange(1_000_000)

    def __iter__(self):
        np.random.shuffle(self.order)
        return map(int, self.order[:4])


def test_state_beyond_the_limit_warns_at_the_save(tmp_path):
    def loader():
        return DataLoader(range(1_000_000), sampler=ShufflesAnArray())

    _, (warning,) = alone(warnings_in, after_an_epoch, tmp_path, loader, False)
    assert "ShufflesAnArray.order" in warning


def test_the_data_is_copied_neither_into_memory_nor_into_the_checkpoint(tmp_path):
    def run():
        accelerator = make_accelerator()
        stream = Shuffles([f"{number:05}" * 1000 for number in range(10_000)])
        sampler = Watches(None, np.ones(50_000_000, np.uint8))
        tracemalloc.start()
        loaders = accelerator.prepare(DataLoader(stream, collate_fn=len), DataLoader(range(6), sampler=sampler))
        for _ in zip(*loaders, strict=False):
            accelerator.save_state(tmp_path)
        return tracemalloc.get_traced_memory()[1]

    assert alone(run) < 15e6
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 1e6


def test_a_large_shuffle_buffer_is_saved_without_a_copy(tmp_path):
    def rows():
        return ({"id": number, "image": random.Random(number).randbytes(20_000)} for number in range(1200))

    def loader():
        return DataLoader(datasets.IterableDataset.from_generator(rows).shuffle(seed=1, buffer_size=1000), 8)

    def save(accelerator, cut):
        if cut == (0, 5):
            tracemalloc.start()
            accelerator.save_state(tmp_path)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    script, peaks = Script(loader, epochs=1, describe=lambda batch: batch["id"].tolist()), []
    whole, (peak,) = alone(lambda: (script.run(save=save), peaks))
    assert peak < 22e6
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 22e6
    assert alone(script.run, tmp_path, (0, 5)) == whole[5:]


def test_a_resumed_shuffle_buffer_lets_go_of_what_it_has_given_out(tmp_path):
    def rows():
        return ({"image": random.Random(number).randbytes(20_000)} for number in range(4000))

    def held_after(batches, resumed):
        """The bytes that a loader holds after so many batches. Its buffer has 10 MB."""
        stream = datasets.IterableDataset.from_generator(rows).shuffle(seed=1, buffer_size=500)
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(DataLoader(stream, 8, collate_fn=len))
        tracemalloc.start()
        if resumed:
            accelerator.load_state(tmp_path)
        for step, _ in enumerate(loader, 1):
            if step == 50 and not resumed:
                accelerator.save_state(tmp_path)
            if step == batches:
                return tracemalloc.get_traced_memory()[0]

    fresh = alone(held_after, 350, False)
    position = sum(path.stat().st_size for path in tmp_path.rglob("*"))  # The pass keeps the one that it began with.
    assert alone(held_after, 300, True) < fresh + 1.5 * position
