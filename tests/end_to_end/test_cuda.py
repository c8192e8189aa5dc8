"""Pinned memory, non-blocking copies, CUDA's generator and NCCL. Skipped without a GPU."""

import dataclasses
import os
import signal
import socket
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

from accelerate_dl_patch import already_sharded, batches, preempted
from accelerate_dl_patch.ranks.group import Group
from tests.support.data import Augmented, StatefulStream, Stream, noisy_collate
from tests.support.faults import Faults
from tests.support.harness import Script, alone, check_every_cut, make_accelerator, on_ranks, plain, rank

# Asking NVML leaves CUDA uninitialised, so that forked ranks can use it.
pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
ON_GPU = {"cpu": False, "non_blocking": True}


def with_cuda_draw(batch):
    assert all(leaf.is_cuda for _, leaf in batches.leaves(batch))
    return plain(batch), torch.rand((), device="cuda").item()


def gpu_collate(samples):
    return torch.tensor(samples, device="cuda") + torch.rand(len(samples), device="cuda")


@pytest.mark.parametrize(
    "loader",
    [
        partial(DataLoader, Augmented(20), 3, shuffle=True, pin_memory=True),
        partial(DataLoader, Augmented(20), 3, shuffle=True, pin_memory=True, num_workers=2, persistent_workers=True),
        lambda: DataLoader(StatefulStream(20), 3, collate_fn=noisy_collate, pin_memory=True, num_workers=2),
        partial(DataLoader, range(20), 3, shuffle=True, collate_fn=gpu_collate),
        lambda: DataLoader(StatefulStream(20), 3, collate_fn=gpu_collate),
    ],
    ids=["pinned", "pinned, workers", "pinned stream", "drawing on the GPU", "stream drawing on the GPU"],
)
def test_resume_with_cuda_draws(loader, tmp_path):
    def after_the_model():
        torch.cuda.init()  # Until then torch queues seeds, and applies them on top of a loaded state.
        return loader()

    check_every_cut(Script(after_the_model, options=ON_GPU, describe=with_cuda_draw), tmp_path)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [range(4), Stream(4)], ids=["indexed", "stream"])
def test_batches_are_pinned(dataset, workers):
    def run():
        loader = DataLoader(dataset, 2, pin_memory=True, num_workers=workers)
        return [batch.is_pinned() for batch in make_accelerator(cpu=False, device_placement=False).prepare(loader)]

    assert alone(run) == [True, True]


@pytest.mark.parametrize("name", ["indexed", "stream"])
def test_resume_with_the_gpu_as_the_default_device(name, tmp_path):
    def loader():
        torch.cuda.init()
        torch.set_default_device("cuda")
        generator = torch.Generator("cuda").manual_seed(1)
        if name == "stream":
            return DataLoader(StatefulStream(20), 3, generator=generator)
        return DataLoader(range(20), 3, shuffle=True, generator=generator)

    check_every_cut(Script(loader, options=ON_GPU, describe=with_cuda_draw), tmp_path)


@dataclasses.dataclass
class Sample:
    ids: torch.Tensor


def join_nccl(world_of_one):
    if world_of_one:
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(listener.getsockname()[1]))
        os.environ.update(RANK="0", WORLD_SIZE="1")
    os.environ["LOCAL_RANK"] = "0"
    accelerator = make_accelerator(True, **ON_GPU)
    assert torch.distributed.get_backend() == "nccl"
    return accelerator


def test_nccl_on_one_rank(tmp_path):
    def run():
        accelerator, seen = join_nccl(True), []
        model, loader = accelerator.prepare(torch.nn.Linear(1, 1), DataLoader(StatefulStream(9), 2, pin_memory=True))
        for step, batch in enumerate(loader):
            accelerator.backward(model(batch.float()[:, None]).sum())
            seen += accelerator.gather_for_metrics(batch).tolist()
            if step == 1:
                accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        return seen, [batch.tolist() for batch in loader], Group.of_all("test").gather("text")

    assert alone(run) == (list(range(9)), [[4, 5], [6, 7], [8]], ["text"])


def test_two_ranks_on_one_gpu_with_nccl_as_the_default_group():
    """NCCL cannot run a collective like this, which also shows that the loaders ask it for none."""

    def collate(ids):
        return Sample(torch.tensor(ids, device="cuda"))

    def run():
        accelerator = join_nccl(False)
        shard = Stream(*[(6, 0), (8, 6)][rank()])
        loaders = (
            DataLoader(Stream(8), 2, collate_fn=collate),
            already_sharded(DataLoader(shard, 2, collate_fn=collate)),
        )
        prepared = accelerator.prepare(*loaders, DataLoader(Stream(8), 2, pin_memory=True))
        return [[with_cuda_draw(batch)[0][0] for batch in loader] for loader in prepared]

    first, second = on_ranks(2, run)
    assert first == [[[0, 1], [4, 5]], [[0, 1], [2, 3]], [[0, 1], [4, 5]]]
    assert second == [[[2, 3], [6, 7]], [[6, 7], [4, 5]], [[2, 3], [6, 7]]]


def test_preempted_waits_for_no_kernel():
    def run():
        join_nccl(False)
        answers = [preempted()]
        torch.cuda._sleep(10**10)  # cycles, which is some seconds
        kernel = torch.cuda.Event()
        kernel.record()
        if rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        answers += [preempted(), preempted()]
        return answers, kernel.query()

    assert on_ranks(2, run) == [([False, False, True], False)] * 2


@pytest.mark.parametrize(("workers", "how"), [(0, "drops"), (2, "dies")])
def test_a_passing_fault_changes_no_pinned_batch_and_no_draw(workers, how, tmp_path):
    def run(faults):
        def collate(ids):
            batch = noisy_collate(ids) if workers else gpu_collate(ids)
            list(map(faults, ids))
            return batch

        torch.cuda.init()
        loader = DataLoader(StatefulStream(40), 3, collate_fn=collate, pin_memory=workers > 0, num_workers=workers)
        return Script(lambda: loader, options=ON_GPU, describe=with_cuda_draw).run()

    assert alone(run, Faults(tmp_path, [7, 22], how)) == alone(run, Faults(tmp_path))
