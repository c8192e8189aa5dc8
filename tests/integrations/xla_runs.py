"""torch_xla's CPU device: `nox -s xla`.

That device has no collectives between processes. So here several ranks are several processes, each with a device of its
own and the numbers of its rank. They run with a gloo group, and also without any process group, as is usual on TPUs.
"""

import os
import signal
import time

import datasets
import pytest
import torch.distributed as dist
import torch_xla
from accelerate import PartialState
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from torch_xla.distributed.parallel_loader import MpDeviceLoader, ParallelLoader
from transformers import Trainer, TrainerCallback, TrainingArguments

import accelerate_dl_patch
from accelerate_dl_patch import RankError
from tests.support.data import Augmented, Numbers, StatefulStream
from tests.support.harness import Script, alone, check_every_cut, make_accelerator, messages, on_ranks, plain
from tests.support.trainer import Model, pad_and_mask, stream, table


def start_rank(has_group):
    state = PartialState()
    assert state.distributed_type == "XLA"
    if "RANK" in os.environ:
        state.process_index = int(os.environ["RANK"])
        state.num_processes = int(os.environ["WORLD_SIZE"])
        if has_group and not dist.is_initialized():
            dist.init_process_group("gloo")


def on_device(batch):
    assert all(leaf.device.type == "xla" for _, leaf in accelerate_dl_patch.batches.leaves(batch))
    return plain(batch)


class XlaScript(Script):
    has_group = False

    def start(self):
        start_rank(self.has_group)
        accelerator = make_accelerator(self.style == "stateful", cpu=False, **self.options)
        set_seed(5)
        return accelerator, accelerator.prepare(self.make_loader())


def files(count):
    rows = datasets.Dataset.from_dict({"id": range(24)}).to_iterable_dataset(count)
    return DataLoader(rows.shuffle(seed=1, buffer_size=4), 2)


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(18), 2, shuffle=True),
    "workers": lambda: DataLoader(Augmented(18), 2, shuffle=True, num_workers=1),
    "stream": lambda: DataLoader(StatefulStream(18), 2),
    "files": lambda: files(4),
}


@pytest.mark.parametrize("style", ["stateful", "skip"])
@pytest.mark.parametrize("name", LOADERS)
def test_one_rank_resumes_at_every_step(name, style, tmp_path):
    check_every_cut(XlaScript(LOADERS[name], 1, style, epochs=2, describe=on_device), tmp_path)


@pytest.mark.parametrize("name", ["shuffled", "stream", "files"])
def test_two_ranks_without_a_process_group(name, tmp_path):
    script = XlaScript(LOADERS[name], 2, describe=on_device)
    cut = (1, 2)

    def save(accelerator, at):
        if at == cut:
            accelerator.save_state(str(tmp_path))

    wholes = on_ranks(2, lambda: script.run(save=save))
    for whole, rest in zip(wholes, on_ranks(2, script.run, tmp_path, cut), strict=True):
        assert rest == [entry for entry in whole if entry[0] > cut]
    assert wholes[0][0][1] != wholes[1][0][1]


def test_two_ranks_with_a_group_even_out_a_stream(tmp_path):
    script = XlaScript(lambda: files(3), 2, describe=on_device)
    script.has_group = True

    def save(accelerator, cut):
        accelerator.save_state(str(tmp_path / str(cut)))

    wholes = on_ranks(2, lambda: script.run(save=save))
    first_epochs = [[entry[1][0] for entry in whole if entry[0][0] == 0] for whole in wholes]
    assert [len(batches) for batches in first_epochs] == [6, 6]
    assert sorted(sample for batches in first_epochs for batch in batches for sample in batch) == list(range(24))
    for cut in [(0, 2), (1, 5)]:
        for whole, rest in zip(wholes, on_ranks(2, script.run, tmp_path / str(cut), cut), strict=True):
            assert rest == [entry for entry in whole if entry[0] > cut]


def test_a_prepared_loader_is_still_what_stock_returns():
    def run():
        accelerator = make_accelerator(cpu=False)
        set_seed(0)
        loader = accelerator.prepare(DataLoader(Numbers(9), 2, shuffle=True))
        loader._parallel_loader_kwargs["batches_per_execution"] = 2
        sizes = len(loader), loader.total_dataset_length, len(loader.dataloader), len(loader.batch_sampler)
        epochs = [[on_device(batch) for batch in loader] for _ in range(2)]
        return isinstance(loader, MpDeviceLoader), loader.total_batch_size, str(loader.device), sizes, epochs

    assert alone(run) == alone(run, patched=False)


def test_a_loader_that_the_script_wraps_is_not_read_ahead():
    def wrapped():
        loader = accelerate_dl_patch.shard(DataLoader(StatefulStream(80), 2), rank=1, world_size=2)
        return loader, MpDeviceLoader(loader, torch_xla.device())

    def run():
        loader, wrapper = wrapped()
        batches = iter(wrapper)
        next(batches)
        time.sleep(0.3)  # A thread would get ahead.
        state = loader.state_dict()
        rests = [[on_device(batch) for batch in batches]]
        for skips in (False, True):
            loader, wrapper = wrapped()
            loader.load_state_dict(state)
            active = make_accelerator(cpu=False).skip_first_batches(wrapper, 1) if skips else wrapper
            rests.append([on_device(batch) for batch in active])
        with messages() as heard:
            ParallelLoader(wrapped()[0], [torch_xla.device()]).close()
        return rests, heard

    rests, heard = alone(run)
    assert rests == [[[[first, first + 1]] for first in range(6, 80, 4)]] * 3
    assert "ParallelLoader reads ahead" in heard[0]


@pytest.mark.parametrize("data", [table, stream])
def test_trainer_is_killed_and_resumes_to_equal_weights(data, tmp_path):
    class Killer(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 8:
                os.kill(os.getpid(), signal.SIGKILL)

    def run(mode):
        arguments = TrainingArguments(
            str(tmp_path / ("whole" if mode == "whole" else "cut")),
            max_steps=12,
            per_device_train_batch_size=4,
            learning_rate=0.05,
            optim="adamw_torch",
            save_steps=7,  # in the whole run too, because Trainer's save moves XLA's generator on, as it does on stock
            remove_unused_columns=False,
            report_to=[],
            disable_tqdm=True,
        )
        set_seed(0)
        trainer = Trainer(Model(), arguments, pad_and_mask, data(20), callbacks=[Killer()] * (mode == "killed"))
        trainer.train(mode == "resumed")
        weights = list(trainer.model.parameters())
        assert weights[0].device.type == "xla"
        return trainer.model.seen, [weight.tolist() for weight in weights]

    seen, weights = alone(run, "whole")
    with pytest.raises(RankError, match="died"):
        alone(run, "killed")
    assert alone(run, "resumed") == (seen[7 * 4 :], weights)
