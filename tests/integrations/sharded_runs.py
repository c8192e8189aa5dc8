"""Real training on FSDP2, device meshes and DeepSpeed, killed and resumed to equal weights: `nox -s backends`.

Accelerate offers these back ends only on GPUs, but their code runs on gloo. So each rank starts as a CPU rank, and then
tells Accelerate's state that it is of the other kind.
"""

import os
import signal
from dataclasses import dataclass, field
from importlib import import_module

import datasets
import deepspeed
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import DeepSpeedPlugin, FullyShardedDataParallelPlugin, ParallelismConfig, PartialState
from accelerate.utils import DistributedType, set_seed
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader
from torchdata import nodes
from transformers import Trainer, TrainerCallback, TrainingArguments

from accelerate_dl_patch import RankError, already_sharded
from tests.support.harness import make_accelerator, messages, on_ranks, rank

SAMPLES = 40
EPOCHS = 3
SAVED_AT = 13  # a step in the middle of the second epoch
KILLED_AT = 15


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(SAMPLES + 4, 8)
        self.up = torch.nn.Linear(8, 8)
        self.down = torch.nn.Linear(8, 2)

    def forward(self, input_ids, **_):
        hidden = torch.nn.functional.dropout(self.embed(input_ids), 0.2, self.training)
        return {"loss": (self.down(self.up(hidden).relu()) - 1).square().mean()}


def collate(rows):
    tokens = torch.tensor([row["id"] for row in rows])[:, None] + torch.arange(4)
    positions = torch.arange(4).repeat(len(rows), 1)
    return {"input_ids": tokens * (torch.rand(tokens.shape) > 0.2), "labels": tokens, "position_ids": positions}


def table():
    return datasets.Dataset.from_dict({"id": range(SAMPLES)})


def stream():
    """Its files do not come out even on two ranks."""
    return table().to_iterable_dataset(5).shuffle(seed=1, buffer_size=4)


def shuffled_loader():
    return DataLoader(table(), 2, shuffle=True, collate_fn=collate)


def stream_loader():
    return DataLoader(stream(), 2, collate_fn=collate)


def nodes_loader():
    pairs = [[{"id": first}, {"id": first + 1}] for first in range(2 * rank(), SAMPLES, 4)]
    return already_sharded(nodes.Loader(nodes.Mapper(nodes.IterableWrapper(pairs), collate)))


def become(kind):
    PartialState(cpu=True)
    PartialState._shared_state.update(_cpu=False, distributed_type=kind, device=torch.device("cpu"))
    # It would compile a faster all-reduce. The attribute `deepspeed.comm.torch` is torch itself, not this module.
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None


def fsdp2(**mesh):
    become(DistributedType.MULTI_GPU)
    os.environ["ACCELERATE_USE_FSDP"] = "true"
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    return {"fsdp_plugin": plugin} | ({"parallelism_config": ParallelismConfig(**mesh)} if mesh else {})


def zero_config(stage):
    return {
        "zero_optimization": {"stage": stage},
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": "auto",
        "train_batch_size": "auto",
    }


def zero(stage):
    become(DistributedType.DEEPSPEED)
    return {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=zero_config(stage))}


BACK_ENDS = {  # the number of ranks, and what gives the arguments of `Accelerator`
    "fsdp2": (2, fsdp2),
    "data-x-tensor": (4, lambda: fsdp2(dp_shard_size=2, tp_size=2)),
    "data-x-context": (4, lambda: fsdp2(dp_shard_size=2, cp_size=2)),
    "zero2": (2, lambda: zero(2)),
    "zero3": (2, lambda: zero(3)),
}


def split_tensors(model, mesh):
    plan = {"embed": ColwiseParallel(output_layouts=Replicate()), "up": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(model, mesh, plan)
    model.tp_size = mesh.size()
    # Accelerate imports this name, which Transformers has dropped. It is used only for layers that a plan leaves out.
    import_module("transformers.integrations.tensor_parallel").ReplicateParallel = None


def weights_of(model):
    """This rank's shards."""
    shards = [getattr(weight, "ds_tensor", weight) for weight in model.parameters()]
    return [(shard.to_local() if isinstance(shard, DTensor) else shard).tolist() for shard in shards]


def kill_all_ranks():
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


@dataclass
class Outcome:
    weights: list = field(default_factory=list)
    batches: list = field(default_factory=list)
    heard: list = field(default_factory=list)


def check_kill_and_resume(world, run):
    """`run(mode)` gives an `Outcome`. Returns those of the run that never stopped."""
    whole = on_ranks(world, run, "whole")
    with pytest.raises(RankError, match="died"):
        on_ranks(world, run, "killed")
    for undisturbed, resumed in zip(whole, on_ranks(world, run, "resumed"), strict=True):
        assert 0 < len(resumed.batches) < len(undisturbed.batches)
        assert resumed.batches == undisturbed.batches[-len(resumed.batches) :]
        assert resumed.weights == undisturbed.weights
        assert [message for message in resumed.heard if not message.startswith("Resuming")] == []
    return whole


class WithAccelerate:
    def __init__(self, accelerator, model, optimizer, loader):
        self.save = accelerator.save_state
        self.load = accelerator.load_state


class WithDcp:
    """As torchtitan saves."""

    def __init__(self, accelerator, model, optimizer, loader):
        self._parts = model, optimizer.optimizer
        self._loader = loader

    def _state(self):
        model, optimizer = get_state_dict(*self._parts)
        return {"model": model, "optimizer": optimizer, "loader": self._loader, f"rng{rank()}": torch.get_rng_state()}

    def save(self, folder):
        dcp.save(self._state(), checkpoint_id=folder)

    def load(self, folder):
        state = self._state()
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(*self._parts, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        torch.set_rng_state(state[f"rng{rank()}"])


def check_own_loop(back_end, make_loader, folder, checkpoints=WithAccelerate):
    world, arguments = BACK_ENDS[back_end]

    def run(mode):
        accelerator = make_accelerator(stateful=True, cpu=False, dispatch_batches=False, **arguments())
        set_seed(0)
        model = Model()
        if back_end == "data-x-tensor":
            split_tensors(model, accelerator.torch_device_mesh["tp"])
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        model, optimizer, loader = accelerator.prepare(model, optimizer, make_loader())
        assert accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED)
        checkpoint = checkpoints(accelerator, model, optimizer, loader)
        outcome = Outcome()
        step = 0
        with messages() as outcome.heard:
            if mode == "resumed":
                checkpoint.load(str(folder))
                step = SAVED_AT
            for epoch in range(loader.iteration, EPOCHS):
                loader.set_epoch(epoch)
                for batch in loader:
                    outcome.batches.append(batch["labels"][:, 0].tolist())
                    accelerator.backward(model(**batch)["loss"])
                    optimizer.step()
                    optimizer.zero_grad()
                    step += 1
                    if (mode, step) == ("killed", SAVED_AT):
                        checkpoint.save(str(folder))
                    if (mode, step) == ("killed", KILLED_AT):
                        kill_all_ranks()
        outcome.weights = weights_of(model)
        return outcome

    whole = check_kill_and_resume(world, run)
    replicas = world // 2
    assert [each.batches for each in whole] == [whole[0].batches] * replicas + [whole[-1].batches] * replicas
    samples = [sample for each in (whole[0], whole[-1]) for batch in each.batches for sample in batch]
    assert sorted(samples) == sorted([*range(SAMPLES)] * EPOCHS)


@pytest.mark.parametrize("make_loader", [shuffled_loader, stream_loader])
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_a_loop_of_ones_own(back_end, make_loader, tmp_path):
    check_own_loop(back_end, make_loader, tmp_path)


def test_fsdp2_saved_with_dcp(tmp_path):
    check_own_loop("fsdp2", stream_loader, tmp_path, WithDcp)


def test_deepspeed_with_a_loader_that_is_no_dataloader(tmp_path):
    check_own_loop("zero2", nodes_loader, tmp_path)


class Killer(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == KILLED_AT:
            kill_all_ranks()


class WithUlyssesAdapter(Trainer):
    """DeepSpeed's own adapter around the loader. The model has no attention that would have to be parallel too."""

    def get_sp_size(self):
        return 2

    def _prepare_for_training(self, *args):
        model, loader = super()._prepare_for_training(*args)
        return model, UlyssesSPDataLoaderAdapter(loader, rank(), dist.group.WORLD, 2, torch.device("cpu"))


@pytest.mark.parametrize("data", [table, stream])
@pytest.mark.parametrize("kind", [Trainer, WithUlyssesAdapter])
def test_trainer_with_zero2(kind, data, tmp_path):
    def run(mode):
        become(DistributedType.DEEPSPEED)
        PartialState._reset_state = lambda: None  # `TrainingArguments` would undo that.
        outcome = Outcome()

        class Recording(kind):
            def training_step(self, model, inputs, *args):
                outcome.batches.append(inputs["input_ids"].tolist())
                return super().training_step(model, inputs, *args)

        arguments = TrainingArguments(
            str(tmp_path),
            deepspeed=zero_config(2),
            max_steps=24,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=0.05,
            save_strategy="steps" if mode == "killed" else "no",
            save_steps=SAVED_AT,
            remove_unused_columns=False,
            report_to=[],
            disable_tqdm=True,
        )
        set_seed(0)
        trainer = Recording(Model(), arguments, collate, data(), callbacks=[Killer()] * (mode == "killed"))
        with messages() as outcome.heard:
            trainer.train(mode == "resumed")
        assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)
        outcome.weights = weights_of(trainer.model)
        return outcome

    check_kill_and_resume(2, run)
