"""Whole scripts, drawn at random. Uninterrupted they equal stock, and resumed they are exact or have warned."""

import dataclasses
import os
import tempfile
from itertools import islice

import torch
from accelerate.utils import set_seed
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from .data import Augmented, InPlaceSampler, SelfShufflingStream, StatefulIteratorStream
from .harness import alone, make_accelerator, messages, plain

STEPS, EPOCHS = 5, 4


class ByEpoch(Augmented):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return 100 * self.epoch + index


LOADERS = {
    "shuffled": lambda _: DataLoader(Augmented(2 * STEPS), 2, shuffle=True),
    "shared generator": lambda shared: DataLoader(range(2 * STEPS), 2, shuffle=True, generator=shared),
    "own sampler": lambda _: DataLoader(range(2 * STEPS), 2, sampler=InPlaceSampler(2 * STEPS)),
    "by epoch": lambda _: DataLoader(ByEpoch(2 * STEPS), 2),
    "stream": lambda _: DataLoader(SelfShufflingStream(2 * STEPS), 2),
    "stream with state": lambda _: DataLoader(StatefulIteratorStream(2 * STEPS), 2),
}


@dataclasses.dataclass
class Drawn:
    """The first loader is trained on. A reading is a loader's number, and how many batches to take from it."""

    loaders: list
    at_start: list  # readings before the load
    in_steps: dict  # readings after some steps of each epoch
    after_epoch: list
    cap: int | None
    sets_epoch: bool
    stateful: bool
    save: tuple  # the epoch, the step (0 for after the loop), and how many of the readings there come first

    def run(self, folder=None, resumed=False, stateful=False):
        accelerator = make_accelerator(stateful, dispatch_batches=False)  # Stock's dispatcher cannot nest.
        set_seed(0)
        shared = torch.Generator().manual_seed(1)
        loaders = [accelerator.prepare(LOADERS[name](shared)) for name in self.loaders]
        weight = torch.ones(1, requires_grad=True)
        log = []

        def read(readings):
            for number, count in readings:
                log.append([plain(batch) for batch in islice(loaders[number % len(loaders)], count)])

        def pause(epoch, step):
            readings = self.in_steps.get(step, []) if step else self.after_epoch
            saves_here = folder is not None and not resumed and (epoch, step) == self.save[:2]
            read(readings[: self.save[2]] if saves_here else readings)
            if saves_here:
                accelerator.save_state(folder)
                log.clear()
                read(readings[self.save[2] :])

        def train(epoch, done):
            if self.sets_epoch:
                loaders[0].set_epoch(epoch)
            batches = accelerator.skip_first_batches(loaders[0], done) if done and not stateful else loaders[0]
            for step, batch in enumerate(batches, done + 1):
                log.append((plain(batch), torch.rand(()).item()))
                accelerator.backward(weight.sum())
                pause(epoch, step)
                if step == self.cap:
                    break

        read(self.at_start)
        first = 0
        if resumed:
            accelerator.load_state(folder)
            log.clear()
            first, done, readings_done = self.save
            if 0 < done < (self.cap or STEPS):
                train(first, done)
            read(self.after_epoch if done else self.after_epoch[readings_done:])
            first += 1
        for epoch in range(first, EPOCHS):
            train(epoch, 0)
            pause(epoch, 0)
        return log


@st.composite
def scripts(draw):
    readings = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 2, STEPS, None])), max_size=2)
    in_steps = draw(st.dictionaries(st.integers(1, STEPS), readings, max_size=2))
    after_epoch = draw(readings)
    cap = draw(st.none() | st.integers(1, STEPS - 1))
    step = draw(st.integers(0, cap or STEPS))
    # A resumed loop cannot go back into the middle of a step, so there the save comes last.
    readings_first = 2 if step else draw(st.integers(0, 2))
    return Drawn(
        loaders=draw(st.lists(st.sampled_from(list(LOADERS)), min_size=1, max_size=3)),
        # Before any training is seen, a break on the last batch is taken for the end of an epoch, unlike on stock.
        at_start=[(number, count) for number, count in draw(readings) if count != STEPS],
        in_steps=in_steps,
        after_epoch=after_epoch,
        cap=cap,
        sets_epoch=draw(st.booleans()),
        stateful=draw(st.booleans()),
        save=(draw(st.integers(0, 1)), step, readings_first),
    )


def heard_and_seen(script, folder, resumed):
    with messages() as heard:
        seen = script.run(folder, resumed, script.stateful)
    return [line for line in heard if "Resuming at" not in line and "no state to seek by" not in line], seen


@settings(max_examples=int(os.environ.get("SCRIPTS", 30)), phases=["explicit", "generate"])
@given(scripts())
@example(Drawn(["own sampler"], [], {1: [(0, 1)]}, [], None, False, False, (0, 1, 2)))
@example(Drawn(["stream"], [], {4: [(0, None)]}, [], None, True, False, (1, 4, 2)))
@example(Drawn(["stream", "by epoch"], [], {}, [(1, STEPS)], None, True, True, (0, STEPS, 2)))
@example(Drawn(["shared generator"], [], {}, [(0, None)], 4, False, False, (0, 4, 2)))
@example(Drawn(["own sampler"], [], {}, [], 3, False, True, (0, 0, 1)))
def test_a_script_equals_stock_and_resumes_exactly_or_is_told(script):
    assert alone(script.run) == alone(script.run, patched=False)
    with tempfile.TemporaryDirectory() as folder:
        told_at_save, straight = alone(heard_and_seen, script, folder, False)
        told, resumed = alone(heard_and_seen, script, folder, True)
    assert resumed == straight or told or told_at_save
    is_ordinary = script.cap is None and all(number % len(script.loaders) for number, _ in readings_of(script))
    if is_ordinary:
        assert (resumed, told) == (straight, [])


def readings_of(script):
    return [*script.after_epoch, *(reading for readings in script.in_steps.values() for reading in readings)]
