"""A save between a batch's hand-out and its `backward` resumes with that batch."""

import contextlib
import functools
import signal

import pytest
import torch
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

from tests.support.data import Augmented, noise
from tests.support.faults import backward
from tests.support.harness import (
    alone,
    draws,
    make_accelerator,
    messages,
    on_ranks,
    plain,
    rank,
    thorough_except,
    warnings_in,
)
from tests.support.hf_streams import table

pytestmark = pytest.mark.matrix

STEPS = 6  # of an epoch on one rank
LOADERS = {
    "table": lambda: DataLoader(Augmented(2 * STEPS), 2, shuffle=True),
    "workers": lambda: DataLoader(Augmented(2 * STEPS), 2, shuffle=True, num_workers=2),
    "stream": lambda: DataLoader(table(2 * STEPS).shuffle(seed=0, buffer_size=4).map(lambda _: {"x": noise()}), 2),
}


class Stopped(Exception):
    pass


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value

    @staticmethod
    def backward(context, gradient):
        raise MemoryError


def train(name, stateful, folder=None, stop=None, how=None, accumulation=1):
    """Two epochs. With `stop`, it saves at that step of the run and ends. With only a `folder`, it resumes."""
    accelerator = make_accelerator(stateful, gradient_accumulation_steps=accumulation)
    set_seed(0)
    loader = accelerator.prepare(LOADERS[name]())
    if folder and not stop:
        accelerator.load_state(folder)

    def save(*_):
        accelerator.save_state(folder)
        raise Stopped

    signal.signal(signal.SIGUSR2, functools.partial(save))
    seen = []
    with contextlib.suppress(Stopped):
        try:
            for _ in range(loader.iteration, 2):
                for batch in loader:
                    fault = how if len(seen) + 1 == stop else None
                    if fault == "top of the loop":
                        save()
                    with accelerator.accumulate(torch.nn.Identity()):
                        step = plain(batch), draws(), accelerator.sync_gradients
                        loss = torch.ones((), requires_grad=True) * 2
                        if fault == "signal":
                            signal.raise_signal(signal.SIGUSR2)
                        if fault == "exception":
                            raise MemoryError
                        accelerator.backward(Fails.apply(loss) if fault == "in backward" else loss)
                    seen.append(step)
        except MemoryError:
            save()
    return seen


WAYS = ["exception", "signal", "in backward", "top of the loop"]
CASES = [(name, how, stateful) for name in LOADERS for how in WAYS for stateful in (False, True)]


@pytest.mark.parametrize(("name", "how", "stateful"), thorough_except(CASES, *CASES[::5]))
def test_the_resume_begins_with_that_batch_and_its_draws(name, how, stateful, tmp_path):
    whole = alone(train, name, stateful)
    for stop in (2, 4, STEPS, STEPS + 1, STEPS + 2):
        before, _ = alone(warnings_in, train, name, stateful, tmp_path / str(stop), stop, how)
        after, told = alone(warnings_in, train, name, stateful, tmp_path / str(stop))
        assert (before + after, told) == (whole, []), stop


@pytest.mark.parametrize("stateful", [False, True])
def test_the_very_first_batch_is_not_lost_either(stateful, tmp_path):
    assert alone(train, "table", stateful, tmp_path, 1, "exception") == []
    batches = [step[0][0] for step in alone(train, "table", stateful, tmp_path)]
    assert batches[:STEPS] == [step[0][0] for step in alone(train, "table", stateful)][:STEPS]


@pytest.mark.parametrize("stop", [3, 4])
def test_gradient_accumulation_keeps_its_rhythm(stop, tmp_path):
    before = alone(train, "table", True, tmp_path, stop, "exception", 2)
    assert before + alone(train, "table", True, tmp_path, None, None, 2) == alone(
        train, "table", True, None, None, None, 2
    )


@pytest.mark.parametrize("name", ["table", "stream"])
def test_ranks_that_are_stopped_at_other_points_of_a_step_write_one_checkpoint(name, tmp_path):
    before = on_ranks(2, lambda: train(name, True, tmp_path, 2, ["signal", "in backward"][rank()]))
    after = on_ranks(2, train, name, True, tmp_path)
    assert [first + second for first, second in zip(before, after, strict=True)] == on_ranks(2, train, name, True)


def test_a_state_dict_is_of_the_batches_handed_out_unless_the_script_was_interrupted():
    def run():
        accelerator = make_accelerator()
        loader = accelerator.prepare(LOADERS["table"]())
        steps = []
        try:
            raise FileNotFoundError  # A script may start its training like this.
        except FileNotFoundError:
            for _ in loader:
                steps.append(loader.state_dict()["step"])
                try:
                    raise MemoryError
                except MemoryError:
                    steps.append(loader.state_dict()["step"])
                backward(accelerator)
        return steps[:6]

    assert alone(run) == [1, 0, 2, 1, 3, 2]


def test_a_script_that_counts_the_batch_as_done_skips_it_without_a_warning(tmp_path):
    def run():
        whole = train("table", False)
        train("table", False, tmp_path, 3, "exception")
        accelerator = make_accelerator()
        loader = accelerator.prepare(LOADERS["table"]())
        accelerator.load_state(tmp_path)
        with messages() as heard:
            rest = [(plain(batch)[0], backward(accelerator))[0] for batch in accelerator.skip_first_batches(loader, 3)]
        assert rest == [step[0][0] for step in whole[3:STEPS]]
        return [line for line in heard if not line.startswith("Resuming at")]

    assert alone(run) == []


def test_a_batch_for_validation_between_two_steps_is_not_given_back(tmp_path):
    def run():
        accelerator = make_accelerator(stateful=True)
        loader, validation = accelerator.prepare(DataLoader(range(9)), DataLoader(range(9)))
        beside = iter(validation)
        for step, _ in enumerate(loader, 1):
            backward(accelerator)
            next(beside)
            if step == 4:
                accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        return next(iter(loader)).item(), next(iter(validation)).item()

    assert alone(run) == (4, 4)


@pytest.mark.parametrize("way", ["after a StopIteration", "after a batch that was dropped", "after the except block"])
def test_other_shapes_of_loop(way, tmp_path):
    failing = 5 if way == "after a StopIteration" else 3

    def run():
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(DataLoader(range(5)))
        batches = iter(loader)
        try:
            for step in range(9):
                try:
                    next(batches)
                except StopIteration:
                    batches = iter(loader)
                    next(batches)
                loss = torch.ones((), requires_grad=True) * 2
                if step == failing:
                    raise MemoryError
                if (way, step) != ("after a batch that was dropped", 2):
                    accelerator.backward(loss)
        except MemoryError:
            if way != "after the except block":
                accelerator.save_state(tmp_path)
        del batches
        if way == "after the except block":
            accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        return next(iter(loader)).item()

    assert alone(run) == failing % 5
