"""Data that the script has split by rank is found and left alone. What only looks split is read as on stock."""

import io
import json
import queue
import random
import tarfile
from itertools import islice
from pathlib import Path
from unittest import mock

import datasets
import numpy as np
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import set_seed
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler, Subset

from tests.support.data import Numbers, reads
from tests.support.harness import (
    Script,
    check_every_cut,
    draws,
    in_step,
    loads_without_a_random_state,
    make_accelerator,
    messages,
    needs_accelerate,
    on_ranks,
    outcome,
    rank,
    thorough_except,
    world_size,
)

SIZE = 36
LONG = 3000  # more than is compared


class KnowsRanks:
    def __init__(self, size=SIZE):
        self.size, self.rank, self.world_size = size, rank(), world_size()


class Strides(KnowsRanks, Sampler):
    def __len__(self):
        return len(range(self.rank, self.size, self.world_size))

    def __iter__(self):
        return iter(torch.randperm(self.size)[self.rank :: self.world_size].tolist())


class StridesBatches(KnowsRanks):
    def __iter__(self):
        return ([index, index + 1] for index in range(2 * self.rank, self.size, 2 * self.world_size))


class StridingStream(KnowsRanks, IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        mine = list(range(self.rank, self.size, self.world_size))
        random.Random(self.passes + self.rank).shuffle(mine)
        return ({"id": sample, "noise": random.random()} for sample in mine)


def own_slice():
    return slice(dist.get_rank(), None, dist.get_world_size())


class Asks(IterableDataset):
    def __iter__(self):
        return iter(range(SIZE)[own_slice()])


class Files(IterableDataset):
    def __init__(self, files):
        self.files = files

    def __iter__(self):
        for file in self.files:
            yield from (reads.note(json.loads(line)) for line in Path(file).read_text().splitlines())


class OneFileEach(Dataset):
    def __init__(self, names):
        self.names = names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return int(Path(self.names[index]).stem)


def write(folder, numbers=range(6), name="part-{}.jsonl"):
    folder.mkdir(exist_ok=True)
    paths = [folder / name.format(place) for place in range(len(numbers))]
    for number, path in zip(numbers, paths, strict=True):
        path.write_text("".join(f'{{"id": {6 * number + row}}}\n' for row in range(6)))
    return [str(path) for path in paths]


def table():
    return datasets.Dataset.from_dict({"id": range(SIZE)})


def hf_files(files, folder):
    return datasets.load_dataset("json", data_files=files, split="train", streaming=True, cache_dir=str(folder))


# Each takes a folder of this rank's own.
SPLIT = {
    "sampler": lambda _: DataLoader(Numbers(SIZE), 2, sampler=Strides()),
    "batch sampler": lambda _: DataLoader(Numbers(SIZE), batch_sampler=StridesBatches()),
    "subset": lambda _: DataLoader(Subset(Numbers(SIZE), range(rank(), SIZE, world_size())), 2, shuffle=True),
    "stream": lambda _: DataLoader(StridingStream(), 2),
    "asks": lambda _: DataLoader(Asks(), 2, num_workers=1),
    "files": lambda folder: DataLoader(Files(write(folder)[own_slice()]), 2),
    "same names": lambda folder: DataLoader(Files(write(folder, range(6)[own_slice()])), 2),
    "a file for each sample": lambda _: DataLoader(OneFileEach([f"{n}.png" for n in range(SIZE)][own_slice()]), 2),
    "datasets files": lambda folder: DataLoader(hf_files(write(folder)[own_slice()], folder), 2),
    "datasets stream": lambda _: DataLoader(table().to_iterable_dataset(6).shard(world_size(), rank()).map(dict), 2),
    "datasets table": lambda _: DataLoader(table().shard(world_size(), rank()).map(dict), 2),
    "table by node": lambda _: DataLoader(split_dataset_by_node(table(), rank(), world_size()), 2),
}


def ids(batch):
    return batch["id"] if isinstance(batch, dict) else batch


def epoch(accelerator, loader):
    return [sample for batch in loader for sample in accelerator.gather_for_metrics(ids(batch)).tolist()]


@pytest.mark.matrix
@pytest.mark.parametrize(("world", "dispatches"), thorough_except([(2, None), (3, False)], (2, None)))
def test_split_data_is_logged_and_left_alone(world, dispatches, tmp_path):
    def run():
        accelerator = make_accelerator(dispatch_batches=dispatches)
        set_seed(rank())
        results = {}
        for name, make in SPLIT.items():
            with messages() as heard:
                results[name] = sorted(epoch(accelerator, accelerator.prepare(make(tmp_path / str(rank()))))), heard
        return results

    for name, (seen, heard) in on_ranks(world, run)[0].items():
        assert seen == list(range(SIZE)), name
        assert ["already split by rank" in line for line in heard] == [True], name


def test_a_long_stream_is_judged_by_its_first_samples():
    def run():
        accelerator = make_accelerator()
        return sorted(epoch(accelerator, accelerator.prepare(DataLoader(StridingStream(LONG), 100))))

    assert on_ranks(2, run)[0] == list(range(LONG))


class Tags(KnowsRanks, IterableDataset):
    def __iter__(self):
        noise = random.Random(self.rank)
        return ({"id": sample, "by": self.rank, "noise": noise.random()} for sample in range(self.size))


class Reshuffles(KnowsRanks, IterableDataset):
    def __iter__(self):
        return iter(random.Random(self.rank).sample(range(self.size), min(self.size, LONG)))


class ReshufflesAndLogs(Reshuffles):
    def __iter__(self):
        self.label = f"{self.rank} of {self.world_size}"
        return super().__iter__()


class OneShot(KnowsRanks, IterableDataset):
    def __init__(self, folder):
        super().__init__()
        self.lines = Path(write(folder)[0]).open()  # noqa: SIM115

    def __iter__(self):
        return map(json.loads, self.lines)


class FromQueue(KnowsRanks, IterableDataset):
    def __init__(self):
        super().__init__()
        self.waiting = queue.Queue()

    def __iter__(self):
        return iter(self.waiting.get, None)


class InOrder(KnowsRanks, Sampler):
    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(range(self.size))


class FromArchive(KnowsRanks, IterableDataset):
    def __init__(self, folder):
        super().__init__()
        folder.mkdir(exist_ok=True)
        with tarfile.open(folder / "all.tgz", "w:gz") as archive:
            for number in range(SIZE):
                member = tarfile.TarInfo(str(number))
                member.size = 20_000
                archive.addfile(member, io.BytesIO(random.Random(number).randbytes(member.size)))
        self.archive = tarfile.open(folder / "all.tgz")  # noqa: SIM115

    def __iter__(self):
        return (sum(self.archive.extractfile(member).read()) for member in self.archive)


class Noisy(KnowsRanks, Dataset):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index + self.draw()


def noise_from(generator):
    if isinstance(generator, torch.Generator):
        return lambda: torch.rand((), generator=generator)
    return lambda: generator.random()


def after_a_shard():
    table().shard(2, rank())
    return table()


NOT_SPLIT = {
    "tags": lambda _: DataLoader(Tags(), 2),
    "another order": lambda _: DataLoader(Reshuffles(), 2),
    "another order, long": lambda _: DataLoader(Reshuffles(10**12), 2),
    "another order, logged": lambda _: DataLoader(ReshufflesAndLogs(LONG), 2),
    "scratch folders": lambda folder: DataLoader(Files(write(folder)), 2),
    "scratch names": lambda folder: DataLoader(Files(write(folder, name=f"{rank()}-{{}}")), 2),
    "files in another order": lambda folder: DataLoader(Files(write(folder)[:: 1 - 2 * rank()]), 2),
    "only rank 0 has access": lambda folder: DataLoader(Files(["/no/such/file"] if rank() else write(folder)), 2),
    "only rank 0 has a list": lambda folder: DataLoader(Files([] if rank() else write(folder)), 2),
    "an open file": lambda folder: DataLoader(OneShot(folder), 2),
    "an open archive": lambda folder: DataLoader(FromArchive(folder), 2),
    "Python's noise": lambda _: DataLoader(Noisy(noise_from(random.Random(rank()))), 2),
    "NumPy's noise": lambda _: DataLoader(Noisy(noise_from(np.random.default_rng(rank()))), 2),
    "NumPy's legacy noise": lambda _: DataLoader(Noisy(noise_from(np.random.RandomState(rank()))), 2),
    "torch's noise": lambda _: DataLoader(Noisy(noise_from(torch.Generator().manual_seed(rank()))), 2),
    "noise that is seeded anew": lambda _: DataLoader(Noisy(lambda: np.random.default_rng(rank()).random()), 2),
    "sampler": lambda _: DataLoader(Numbers(SIZE), 2, sampler=InOrder()),
    "a shard of other data": lambda _: DataLoader(after_a_shard(), 2, shuffle=True),
}


def test_data_that_is_not_split_gives_the_batches_and_draws_of_stock(tmp_path):
    def run():
        accelerator = make_accelerator()
        results = {}
        for name, make in NOT_SPLIT.items():
            set_seed(0)
            loader = accelerator.prepare(make(tmp_path / str(rank())))
            results[name] = draws(), [ids(batch).tolist() for batch in islice(in_step(loader), 9)]
        return results

    for ours, stocks in zip(on_ranks(2, run), on_ranks(2, run, patched=False), strict=True):
        for name in NOT_SPLIT:
            assert ours[name] == stocks[name], name


def test_preparing_reads_no_copied_file_and_waits_on_no_queue(tmp_path):
    def run():
        make_accelerator().prepare(NOT_SPLIT["scratch folders"](tmp_path / str(rank())), DataLoader(FromQueue()))

    reads.reset()
    on_ranks(2, run, timeout=30)
    assert reads.count == 0


def test_comparing_changes_no_object_and_no_generator():
    def run():
        accelerator = make_accelerator()
        stream = StridingStream()
        set_seed(0)
        accelerator.prepare(DataLoader(stream, 2), SPLIT["sampler"](None))
        after = draws()
        set_seed(0)
        return stream.passes, after == draws()

    assert on_ranks(2, run) == [(0, True)] * 2


@pytest.mark.parametrize("lone", [0, 1])
def test_a_rank_that_prepares_alone_does_as_stock_and_disturbs_no_later_loader(lone):
    def run():
        accelerator = make_accelerator()
        length = len(accelerator.prepare(SPLIT["sampler"](None))) if rank() == lone else None
        if lone:
            accelerator.wait_for_everyone()
        return length, sorted(epoch(accelerator, accelerator.prepare(SPLIT["sampler"](None))))

    assert on_ranks(2, run, timeout=30)[lone] == (5, list(range(SIZE)))


def test_all_ranks_are_told_the_steps_that_they_will_take():
    def run():
        accelerator = make_accelerator()
        loader = accelerator.prepare(DataLoader(Numbers(13), 2, sampler=Strides(13)))
        return len(loader), len(list(in_step(loader)))

    assert on_ranks(2, run) == [(4, 4)] * 2


@needs_accelerate("1.10")
def test_a_model_parallel_group_shares_its_part(tmp_path):
    def run():
        accelerator = make_accelerator()
        mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_shard", "tp"))
        loader = DataLoader(Files(write(tmp_path / str(rank()))[rank() // 2 :: 2]), 2)
        prepared = prepare_data_loader(loader, accelerator.device, put_on_device=True, torch_device_mesh=mesh)
        return [sample for batch in in_step(prepared) for sample in ids(batch).tolist()]

    first, beside_first, second, beside_second = on_ranks(4, run)
    assert (first, second) == (beside_first, beside_second)
    assert sorted(first + second) == list(range(SIZE))


@loads_without_a_random_state
@pytest.mark.parametrize("name", thorough_except(["sampler", "stream", "datasets stream"], "sampler"))
def test_split_data_resumes_exactly(name, tmp_path):
    check_every_cut(Script(lambda: SPLIT[name](None), 2, epochs=2, seed_by_rank=True), tmp_path, every=3)


@loads_without_a_random_state
@pytest.mark.parametrize("name", ["sampler", "stream"])
def test_a_position_in_data_that_was_split_twice_is_refused(name, tmp_path):
    def run(loads):
        accelerator = make_accelerator(stateful=True)
        if loads:
            accelerator.prepare(SPLIT[name](None))
            return outcome(accelerator.load_state, tmp_path)
        with mock.patch("accelerate_dl_patch.preparing.prepare.find_split", return_value=None):
            batches = iter(accelerator.prepare(SPLIT[name](None)))
        next(batches)
        return accelerator.save_state(tmp_path)

    on_ranks(2, run, False)
    for error in on_ranks(2, run, True):
        assert "CheckpointError" in error
        assert "the way of spreading batches over ranks was" in error


@needs_accelerate("1.10")
def test_join_uneven_inputs_turns_the_padding_of_split_data_off_and_on_again():
    def run():
        accelerator = make_accelerator()
        model, *loaders = accelerator.prepare(
            torch.nn.Linear(1, 1),
            DataLoader(Numbers(13), 2, sampler=Strides(13)),
            DataLoader(Numbers(8), 2, sampler=DistributedSampler(range(8))),
            DataLoader(StridingStream(), None),
        )
        steps = 0
        # It does nothing on the CPU.
        with mock.patch.object(Accelerator, "multi_device", True), accelerator.join_uneven_inputs([model], False):
            for batch in loaders[0]:
                accelerator.backward(model(batch[:, None].float()).sum())
                steps += 1
        return steps, len(list(in_step(loaders[0])))

    assert on_ranks(2, run) == [(4, 4), (3, 4)]
