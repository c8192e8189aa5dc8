"""Which loaders a save covers, and what a load makes of stock's files and of another run's."""

import shutil
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.harness import (
    Script,
    alone,
    loads_without_a_random_state,
    make_accelerator,
    messages,
    needs_accelerate,
    on_own_node,
    on_ranks,
    outcome,
    rank,
)
from tests.support.loaders import ALL
from tests.support.saves import save_at

pytestmark = pytest.mark.matrix


@needs_accelerate("0.34")
@pytest.mark.parametrize("style", ["stateful", "skip"])
@pytest.mark.parametrize(("name", "world"), [("sequential", 2), ("stateless", 1)])
def test_a_stock_checkpoint_loads_with_a_message(name, world, style, tmp_path):
    script = Script(ALL[name], world, style, epochs=1)

    def save(accelerator, cut):
        for turn in range(world):  # Stock's ranks write one file.
            if cut == (0, 2) and turn == rank():
                accelerator.save_state(tmp_path)
            accelerator.wait_for_everyone()

    def resume():
        with messages() as heard:
            return script.run(tmp_path, (0, 2)), heard

    whole = on_ranks(world, lambda: script.run(save=save), patched=False)[0]
    rest, heard = on_ranks(world, resume)[0]
    assert [entry[:3] for entry in rest] == [entry[:3] for entry in whole[2:]]
    assert "written without accelerate_dl_patch" in heard[0]


def test_a_position_that_set_epoch_drops_is_not_dropped_silently(tmp_path):
    def run():
        script = Script(ALL["sequential"])
        script.run(save=save_at(tmp_path, (1, 2)))
        with messages() as heard:
            script.run(tmp_path, (0, 0))
        return heard

    assert "set_epoch(0) was called" in alone(run)[0]


@pytest.mark.parametrize("steps", [(7, 3), (10, 3), (20, 10)], ids=["mid-epoch", "an epoch's end", "two ends"])
@pytest.mark.parametrize("own_disks", [False, True])
@loads_without_a_random_state
def test_files_of_two_runs_do_not_load_as_one_save(steps, own_disks, tmp_path):
    def start():
        accelerator = make_accelerator(stateful=True)
        return accelerator, accelerator.prepare(DataLoader(range(20)))

    def save(count):
        folder = on_own_node(tmp_path / str(count)) if own_disks else tmp_path / str(count)
        accelerator, loader = start()
        for _ in islice((batch for _ in range(2) for batch in loader), count):
            accelerator.backward(torch.ones((), requires_grad=True))
        accelerator.save_state(folder)

    def load():
        folder = on_own_node(old) if own_disks else old
        accelerator, loader = start()
        error = outcome(accelerator.load_state, folder)
        return error if own_disks else (loader.iteration, len(list(loader)))

    new, old = (tmp_path / str(count) for count in steps)
    for count in steps:
        on_ranks(2, save, count)
    for path in new.rglob("*rank0*"):  # The job died as it overwrote the other run's folder.
        shutil.copy(path, old / path.relative_to(new))
    results = on_ranks(2, load)
    if own_disks:
        assert all("mixes files from different saves" in error for error in results)
    else:
        assert results == [(steps[0] // 10, 10 - steps[0] % 10)] * 2


@loads_without_a_random_state
def test_loaders_that_the_script_has_let_go_of_are_not_saved(tmp_path):
    def run(resume):
        accelerator = make_accelerator(stateful=True)
        torch.manual_seed(0)
        kept = [accelerator.prepare(DataLoader(range(10 + size), shuffle=True)) for size in range(6)]
        training = accelerator.skip_first_batches(accelerator.prepare(DataLoader(range(40))), 0)
        if resume:
            accelerator.load_state(tmp_path / "30")
            return [loader.iteration for loader in kept], training.state_dict()["step"]
        list(kept[0])
        for step, _ in enumerate(islice(training, 30), 1):
            accelerator.backward(torch.ones((), requires_grad=True))
            list(accelerator.prepare(DataLoader(range(4))))
            accelerator.save_state(tmp_path / str(step))
        return [loader is each for loader, each in zip(kept, accelerator._dataloaders, strict=False)]

    assert alone(run, False) == [True] * 6
    assert [len(list((tmp_path / step).glob("dl_position*"))) for step in ("2", "30")] == [7, 7]
    assert alone(run, True) == ([1, 0, 0, 0, 0, 0], 30)


@loads_without_a_random_state
def test_the_loader_that_was_trained_on_last_is_saved_although_the_script_has_let_go_of_it(tmp_path):
    def round_of(accelerator, number):
        for _ in islice(accelerator.prepare(DataLoader(range(100 * number, 100 * number + 9))), 3):
            accelerator.backward(torch.ones((), requires_grad=True))
        list(accelerator.prepare(DataLoader(range(4))))

    def run(resume):
        accelerator = make_accelerator(stateful=True)
        if resume:
            accelerator.load_state(tmp_path)
            loader = accelerator.prepare(DataLoader(range(900, 909)))
            return loader.state_dict()["step"], [batch.item() for batch in accelerator.skip_first_batches(loader, 3)]
        for number in range(10):
            round_of(accelerator, number)
        accelerator.save_state(tmp_path)
        return [path.name for path in tmp_path.glob("dl_position*")]

    assert alone(run, False) == ["dl_position_18_rank0.bin"]
    assert alone(run, True) == (3, list(range(903, 909)))
