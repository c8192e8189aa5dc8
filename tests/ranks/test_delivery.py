"""Any batch reaches its rank whole, every sample once, and no rank is left waiting."""

import collections
import dataclasses
import os
import signal
import time
from functools import partial

import datasets
import numpy as np
import pytest
import torch
from accelerate import data_loader
from accelerate.data_loader import prepare_data_loader
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SubsetRandomSampler, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

import accelerate_dl_patch
from accelerate_dl_patch import already_sharded, shard
from accelerate_dl_patch.loaders import spread
from tests.support.data import Buckets, Numbers, StatefulStream, Stream, noisy_collate, reads
from tests.support.harness import (
    Script,
    accelerate_has,
    alone,
    check_every_cut,
    in_step,
    make_accelerator,
    messages,
    needs_accelerate,
    on_ranks,
    outcome,
    rank,
    world_size,
)

pytestmark = pytest.mark.matrix
worlds = pytest.mark.parametrize("world", [2, *(pytest.param(world, marks=pytest.mark.thorough) for world in (3, 4))])
Named = collections.namedtuple("Named", "ids label")


@dataclasses.dataclass(frozen=True)
class Record:
    ids: torch.Tensor
    extra: object = None


def everything(ids):
    first = ids[0]
    return {
        "record": Record(torch.tensor(ids), Named(np.array(ids), f"from {first}")),
        "text": [str(each) for each in ids],
        "scalars": (first, 0.5, True, None, b"raw", torch.tensor(first)),
        "ragged": torch.full((len(ids), first + 1), 7),
        "dtypes": [torch.tensor(ids).to(kind) for kind in (torch.bfloat16, torch.bool, torch.complex64, torch.uint8)],
        "views": [torch.arange(12).view(3, 4).T, torch.arange(9)[::2], torch.empty(0, 3), torch.eye(2).to_sparse()],
        "large": [torch.full((70_000,), float(first)), np.full(40_000, first)],
    }


def sample_ids(batch):
    return batch["record"].ids


def describe(batch):
    return repr(batch), [float(array.sum()) for array in batch["large"]]


@worlds
def test_each_rank_gets_its_batches_untouched(world):
    def loader():
        return DataLoader(Stream(25), 2, collate_fn=everything)

    wanted = [describe(batch) for batch in loader()]
    received = on_ranks(world, lambda: [describe(batch) for batch in make_accelerator().prepare(loader())])
    for index, mine in enumerate(received):
        assert len(mine) == len(received[0])
        assert mine[: len(wanted[index::world])] == wanted[index::world]


def test_large_batches_that_are_kept_are_not_overwritten():
    def run():
        loader = DataLoader(
            Stream(24), 1, collate_fn=lambda ids: (torch.full((70_000,), ids[0]), np.full(70_000, ids[0]))
        )
        kept = [batch[step % 2][5:] for step, batch in enumerate(make_accelerator().prepare(loader)) if step % 3]
        return [int(part.max()) for part in kept]

    assert on_ranks(2, run)[1] == [2 * step + 1 for step in range(12) if step % 3]


def test_a_batch_encoding_keeps_its_type():
    kind = pytest.importorskip("transformers").BatchEncoding

    def run():
        loader = DataLoader(Stream(7), 2, collate_fn=lambda ids: kind({"input_ids": torch.tensor(ids)}))
        return [(type(batch) is kind, batch.input_ids.tolist()) for batch in make_accelerator().prepare(loader)]

    assert on_ranks(2, run) == [[(True, [0, 1]), (True, [4, 5])], [(True, [2, 3]), (True, [6, 0])]]


def test_tensors_in_dataclasses_reach_the_device():
    def run():
        make_accelerator()
        loader = DataLoader(range(4), 2, collate_fn=lambda ids: Record(torch.tensor(ids), [torch.ones(1)]))
        batch = next(iter(prepare_data_loader(loader, torch.device("meta"), put_on_device=True)))
        return batch.ids.device.type, batch.extra[0].device.type

    assert alone(run) == ("meta", "meta")


@worlds
def test_split_batches_splits_any_structure_and_names_what_it_cannot(world):
    def run():
        accelerator = make_accelerator(split_batches=True)
        texts = DataLoader(Stream(31), 12, collate_fn=lambda ids: Record(np.array(ids), ([str(i) for i in ids], 1)))
        seen = []
        for batch in accelerator.prepare(texts):
            assert batch.extra == ([str(each) for each in batch.ids], 1)
            seen += accelerator.gather_for_metrics(torch.from_numpy(batch.ids)).tolist()
        patches = DataLoader(
            Stream(24), 12, collate_fn=lambda ids: {"ids": torch.tensor(ids), "patches": torch.ones(5)}
        )
        return seen, outcome(list, accelerator.prepare(patches))

    for seen, error in on_ranks(world, run):
        assert seen == list(range(31))
        assert "batch['patches']" in error


@needs_accelerate("0.33")
def test_a_slice_function_is_used_as_in_stock():
    def backwards(batch, rows, process_index, num_processes):
        assert process_index < num_processes == 2
        return batch[rows].flip(0)

    def run():
        loader = make_accelerator().prepare_data_loader(DataLoader(Stream(11), 2), slice_fn_for_dispatch=backwards)
        return [batch.tolist() for batch in loader]

    ours, theirs = on_ranks(2, run), on_ranks(2, run, patched=False)
    assert ours == theirs


@worlds
def test_only_rank_zero_reads_or_starts_workers(world):
    def run():
        loader = make_accelerator().prepare(DataLoader(Stream(48), 2, num_workers=1, worker_init_fn=reads.note))
        return len(list(loader))

    reads.reset()
    assert on_ranks(world, run) == [24 // world] * world
    assert reads.count == 48 + 1


def files(size, shards):
    table = datasets.Dataset.from_dict({"id": range(size)}).to_iterable_dataset(num_shards=shards)
    return table


def ids_only(rows):
    return torch.tensor([row["id"] for row in rows])


def lopsided(kind=Stream):
    """Rank 0 has most of 41 samples, and the last rank none."""
    edges = {2: [0, 41, 41], 3: [0, 30, 41, 41], 4: [0, 27, 32, 41, 41]}[world_size()]
    return kind(edges[rank() + 1], edges[rank()])


class OwnSampler(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, 41, self.num_replicas))


class Growing(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(41).split([1, 2, 3, 4, 5, 7, 19]))


COVERED = {
    "dispatched": lambda: DataLoader(Stream(41), 4),
    "dispatched, workers": lambda: DataLoader(Stream(41), 4, num_workers=2),
    "dispatched, mixed": lambda: DataLoader(Stream(41), 4, collate_fn=lambda ids: (torch.tensor(ids), "text")),
    "batched by the stream": lambda: DataLoader(Growing(), None),
    "map-style": lambda: DataLoader(Numbers(41), 4, shuffle=True),
    "subset": lambda: DataLoader(Numbers(99), 4, sampler=SubsetRandomSampler(range(41))),
    "buckets": lambda: DataLoader(Numbers(41), batch_sampler=Buckets(41)),
    "distributed sampler": lambda: DataLoader(Numbers(41), 4, sampler=DistributedSampler(range(41))),
    "its subclass": lambda: DataLoader(Numbers(41), 4, sampler=OwnSampler(range(41))),
    "split by node": lambda: DataLoader(
        split_dataset_by_node(files(41, 4), rank(), world_size()), 4, collate_fn=ids_only
    ),
    "declared": lambda: already_sharded(DataLoader(lopsided(), 3)),
    "declared, workers": lambda: already_sharded(DataLoader(lopsided(), 3, num_workers=2)),
    "sharding filter": lambda: DataLoader(IterableWrapper(range(41)).shuffle().sharding_filter(), 4, shuffle=True),
    "datapipe": lambda: DataLoader(IterableWrapper(range(41)).shuffle(), 4, shuffle=True),
    "files": lambda: DataLoader(files(41, 5), 4, collate_fn=ids_only),
    "shard()": lambda: shard(DataLoader(files(41, 5), 4, collate_fn=ids_only), rank(), world_size()),
}


@worlds
@pytest.mark.parametrize("dispatch", [None, False])
def test_gather_for_metrics_sees_every_sample_once_under_ddp(world, dispatch):
    def run():
        accelerator = make_accelerator(dispatch_batches=dispatch)
        model, seen = accelerator.prepare(torch.nn.Linear(1, 1)), {}
        for name, make in COVERED.items():
            np.random.seed(0)
            torch.manual_seed(rank())
            if name == "batched by the stream" and dispatch is False:
                continue
            if name == "buckets" and not accelerate_has("1.16"):  # Older versions cannot shard them.
                continue
            loader, tensors, objects = accelerator.prepare(make()), [], []
            for batch in loader:
                ids = batch[0] if isinstance(batch, (tuple, list)) else batch
                accelerator.backward(model(ids.float()[:, None]).sum())
                tensors += accelerator.gather_for_metrics({"ids": ids})["ids"].tolist()
                objects += accelerator.gather_for_metrics(ids.tolist())
            seen[name] = tensors, objects
        return seen

    for seen in on_ranks(world, run):
        for name, (tensors, objects) in seen.items():
            assert sorted(tensors) == sorted(objects) == list(range(41)), name


@worlds
def test_gather_for_metrics_after_a_resume(world, tmp_path):
    def run(resume):
        accelerator = make_accelerator(stateful=True)
        loaders, seen = accelerator.prepare(*(COVERED[name]() for name in ("dispatched", "subset", "declared"))), []
        if resume:
            accelerator.load_state(tmp_path)
        for loader in loaders:
            seen.append([])
            for step, ids in enumerate(loader):
                seen[-1] += accelerator.gather_for_metrics(ids).tolist()
                if step == 1 and not resume:
                    break
        accelerator.save_state(tmp_path / "again" if resume else tmp_path)
        return seen

    for before, after in zip(on_ranks(world, run, False)[0], on_ranks(world, run, True)[0], strict=True):
        assert sorted(before + after) == list(range(41))


@worlds
@pytest.mark.parametrize(("drop_last", "workers"), [(False, 0), (True, 0), (True, 1)])
def test_unequal_shards_resume_exactly(world, drop_last, workers, tmp_path):
    def loader():
        options = {"drop_last": drop_last, "num_workers": workers, "collate_fn": noisy_collate}
        return already_sharded(DataLoader(lopsided(StatefulStream), 2, **options))

    logs = check_every_cut(Script(loader, world, "skip", epochs=2), tmp_path, every=1 + workers)
    assert all([(cut, last) for cut, _, last, _ in log] == [(cut, last) for cut, _, last, _ in logs[0]] for log in logs)


@worlds
def test_drop_last_stops_at_the_last_full_step_and_says_what_is_left(world):
    def run():
        loader = make_accelerator().prepare(already_sharded(DataLoader(lopsided(), 1, drop_last=True)))
        with messages() as heard:
            return [(batch.item(), loader.end_of_dataloader) for batch in in_step(loader)], heard

    results = on_ranks(world, run)
    assert len({sample for steps, _ in results for sample, _ in steps}) == 41 - 41 % world
    assert all([last for _, last in steps] == [False] * (41 // world - 1) + [True] for steps, _ in results)
    assert f"({41 % world} samples) were left" in results[0][1][0]


@worlds
def test_without_even_batches_no_rank_waits_for_another(world):
    def run():
        loader = make_accelerator(even_batches=False).prepare(already_sharded(DataLoader(lopsided(), 1)))
        return rank() == 1 or [batch.item() for batch in loader] == list(lopsided())

    assert all(on_ranks(world, run))


def test_recognised_sharding_is_logged_once():
    def run():
        with messages() as heard:
            loader = make_accelerator().prepare(COVERED["distributed sampler"]())
            return [batch.tolist() for batch in loader] != [batch.tolist() for batch in loader], heard

    (reshuffled, heard), (_, silent) = on_ranks(2, run)
    assert reshuffled
    assert [line for line in heard if "DistributedSampler" in line] == heard != silent == []
    assert len(heard) == 1


class Unmeasurable(StatefulStream):
    def __len__(self):
        raise AssertionError("len() was called")


@worlds
def test_shard_splits_and_resumes_a_stream_without_len_or_ranks(world):
    def run():
        seen = []
        for index in range(world):
            first, second = (shard(DataLoader(Unmeasurable(48), 2), index, world) for _ in range(2))
            seen += next(iter(first)).tolist()
            second.load_state_dict(first.state_dict())
            seen += [sample for batch in second for sample in batch.tolist()]
        return seen, outcome(shard, DataLoader(Stream(4)), world, world), outcome(shard, DataLoader(range(4)), 0, world)

    seen, wrong_rank, map_style = alone(run)
    assert sorted(seen) == list(range(48))
    assert f"rank={world}" in wrong_rank
    assert "DistributedSampler" in map_style


class Faulty(Stream):
    def __init__(self, fault):
        super().__init__(60)
        self.fault = fault

    def __iter__(self):
        yield from range(24)
        if self.fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "raises":
            raise OSError("part 3 is unreadable")
        yield from range(24, 60)


def fussy_collate(ids):
    if 30 in ids:
        raise KeyError("no label for 30")
    return torch.tensor(ids)


FAULTS = {
    "dataset": (lambda: DataLoader(Faulty("raises"), 2), "OSError: part 3 is unreadable"),
    "in a worker": (lambda: DataLoader(Faulty("raises"), 2, num_workers=1), "part 3 is unreadable"),
    "collator": (lambda: DataLoader(Stream(60), 2, collate_fn=fussy_collate), "KeyError: 'no label for 30'"),
    "unpicklable": (lambda: DataLoader(Stream(60), 2, collate_fn=lambda ids: lambda: ids), "local object"),
    "one shard": (lambda: already_sharded(DataLoader(Faulty(rank() == 1 and "raises"), 2)), "part 3 is unreadable"),
}


@worlds
def test_an_error_reaches_every_rank_which_can_then_checkpoint(world, tmp_path):
    def run():
        accelerator, errors = make_accelerator(), {}

        def train(loader):
            for _ in loader:
                accelerator.wait_for_everyone()

        for name, (make, _) in FAULTS.items():
            errors[name] = outcome(train, accelerator.prepare(make()))
        accelerator.save_state(tmp_path)
        return errors, len(list(accelerator.prepare(DataLoader(Stream(12)))))

    for errors, steps_afterwards in on_ranks(world, run):
        assert all(FAULTS[name][1] in error for name, error in errors.items()), errors
        assert steps_afterwards == 12 // world


@worlds
def test_a_workers_death_reaches_every_rank(world):
    def train():
        for _ in make_accelerator().prepare(DataLoader(Faulty("dies"), 2, num_workers=1)):
            time.sleep(0.02)

    # torch reports either the death, or the tensor that it could no longer fetch from the worker.
    (error,) = set(on_ranks(world, outcome, train))
    assert error != "no error"
    assert "RankError" not in error


@worlds
@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_enters_the_loop_is_named(world, absent):
    def run():
        loader = make_accelerator().prepare(DataLoader(Stream(8)))
        accelerate_dl_patch.apply(timeout=0.5)
        return None if rank() == absent else outcome(list, loader)

    errors = [error for error in on_ranks(world, run) if error]
    assert len(errors) == world - 1
    assert all(f"Rank {absent}" in error and "did not enter the loop" in error for error in errors)


def test_a_rank_that_leaves_the_loop_alone_does_not_hang_the_others():
    def run():
        loader = make_accelerator().prepare(DataLoader(Stream(80)))
        next(iter(loader))
        accelerate_dl_patch.apply(timeout=2)
        return outcome(lambda: next(iter(loader)) if rank() == 0 else list(loader))

    assert "lost rank 0" in on_ranks(2, run)[1]


class Slow(Stream):
    def __iter__(self):
        for sample in range(40):
            time.sleep(0.2 if rank() == 0 and sample < 16 else 0)
            yield sample


@pytest.mark.parametrize("dispatch", [True, False])
def test_ranks_outwait_a_replay_that_is_longer_than_the_timeout(dispatch):
    def run():
        accelerator = make_accelerator(dispatch_batches=dispatch)
        loader = accelerator.prepare(DataLoader(Slow(40)))
        accelerator.wait_for_everyone()
        accelerate_dl_patch.apply(timeout=2)
        return next(iter(accelerator.skip_first_batches(loader, 8))).item()

    assert on_ranks(2, run) == [16, 17]


@worlds
def test_an_empty_stream_gives_an_empty_epoch(world):
    def run():
        loaders = DataLoader(Stream(0), 2), already_sharded(DataLoader(Stream(0), 2))
        return [list(loader) for loader in make_accelerator().prepare(*loaders)]

    assert on_ranks(world, run) == [[[], []]] * world


@needs_accelerate("1.12")
@pytest.mark.parametrize(("world", "model_parallel", "name"), [(2, 2, "tp"), (3, 3, "cp"), (4, 2, "tp"), (4, 2, "cp")])
def test_ranks_of_a_model_parallel_group_get_the_same_batch(world, model_parallel, name):
    groups = world // model_parallel

    def run():
        device = make_accelerator().device
        mesh = torch.distributed.init_device_mesh("cpu", (groups, model_parallel), mesh_dim_names=("dp_shard", name))
        prepare = partial(prepare_data_loader, device=device, put_on_device=True, torch_device_mesh=mesh)
        own = Stream(*[(24, 0), (0, 0)][rank() // model_parallel])
        loaders = [DataLoader(Stream(24), 2), DataLoader(Numbers(24), 2), already_sharded(DataLoader(own, 2))]
        return [[batch.tolist() for batch in in_step(prepare(loader))] for loader in loaders]

    results = on_ranks(world, run)
    assert results == [result for result in results[::model_parallel] for _ in range(model_parallel)]
    for kind in zip(*results[::model_parallel], strict=True):
        assert sorted(sample for batches in kind for batch in batches for sample in batch) == list(range(24))


class SplitByInit(Stream):
    def __iter__(self):
        return iter(self.ids)


def test_worker_init_fn_sees_the_users_dataset():
    def take_half(worker_id):
        dataset = get_worker_info().dataset
        dataset.ids = dataset.ids[worker_id * 4 : worker_id * 4 + 4]

    loader = DataLoader(SplitByInit(8), 4, num_workers=2, worker_init_fn=take_half)
    assert alone(lambda: [batch.tolist() for batch in make_accelerator().prepare(loader)]) == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
    ]


@pytest.mark.parametrize("world", [1, 2])
def test_dispatched_tensors_can_be_viewed_and_edited_as_on_stock(world):
    def shifted(samples):
        tokens = torch.tensor(samples)[:, None] + torch.arange(3)
        return {"inputs": tokens[:, :-1], "labels": tokens[:, 1:], "whole": tokens, "again": tokens}

    def run():
        seen = []
        for batch in make_accelerator().prepare(DataLoader(Stream(8), 2, collate_fn=shifted)):
            batch["again"].fill_(-100)
            seen.append([tensor.view(-1).tolist() for tensor in batch.values()])
        return seen

    assert on_ranks(world, run) == on_ranks(world, run, patched=False)


class Reusing(IterableDataset):
    """Writes its batches into the same few buffers in turn."""

    def __init__(self, buffers):
        self.buffers = [torch.zeros(2, 3) for _ in range(buffers)]

    def __iter__(self):
        for number in range(8):
            yield {"x": self.buffers[number % len(self.buffers)].fill_(number)}


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize(("world", "buffers", "split"), [(1, 1, False), (2, 2, False), (2, 1, True)])
def test_a_stream_may_use_its_buffers_again(world, buffers, split, pinned):
    def run():
        if pinned:  # That needs a GPU. torch's pinning returns a tensor that is pinned already as it is.
            spread.pinner_for_thread = lambda loader: lambda batch: batch
        make_accelerator()
        loader = data_loader.DataLoaderDispatcher(Reusing(buffers), split_batches=split, batch_size=None)
        return [batch["x"][0, 0].item() for batch in list(loader)]

    wanted = [list(range(8))] * world if split else [list(range(rank, 8, world)) for rank in range(world)]
    assert on_ranks(world, run) == wanted


@pytest.mark.parametrize("world", [1, 2])
def test_a_script_may_keep_the_dispatched_batches_of_workers(world):
    """In shared memory, each would keep a file descriptor."""

    def run():
        kept = list(make_accelerator().prepare(DataLoader(Stream(12), 2, num_workers=1)))
        return {batch.is_shared() for batch in kept}

    assert on_ranks(world, run) == [{False}] * world
