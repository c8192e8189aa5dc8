"""Whole scripts, drawn at random. Uninterrupted they equal stock, and resumed they are exact and hear no warning."""

import dataclasses
import json
import math
import os
import tempfile
from itertools import islice
from pathlib import Path

import torch
from accelerate.utils import set_seed
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tests.support.data import Augmented, InPlaceSampler, SelfShufflingStream, StatefulIteratorStream
from tests.support.harness import alone, make_accelerator, messages, plain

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
    "workers": lambda _: DataLoader(Augmented(2 * STEPS), 2, shuffle=True, num_workers=2),
    "persistent": lambda _: DataLoader(Augmented(2 * STEPS), 2, shuffle=True, num_workers=1, persistent_workers=True),
    "stream": lambda _: DataLoader(SelfShufflingStream(2 * STEPS), 2),
    "stream with state": lambda _: DataLoader(StatefulIteratorStream(2 * STEPS), 2),
}
REBUILDABLE = ["shuffled", "by epoch", "stream with state"]  # They share nothing with the loader of the epoch before.

# What a script skips, given the batches of this epoch and of all, and the optimizer steps times the accumulation.
COUNTS = {
    "right": lambda done, batches, steps, accumulation: done,
    "optimizer steps": lambda done, batches, steps, accumulation: math.ceil(done / accumulation),
    "steps times accumulation": lambda done, batches, steps, accumulation: steps * accumulation % STEPS,
    "batches of all epochs": lambda done, batches, steps, accumulation: batches,
}
WAYS = ["no skip", "skip_first_batches", "one less, and next", "continue", "islice", "next", "continue from epoch 0"]


def through_a_generator(loader):
    yield from loader


@dataclasses.dataclass
class Drawn:
    """The first loader is trained on. A reading is a loader's number, and how many batches to take from it."""

    loaders: list
    save: tuple  # the epoch and the step, which is 0 for after the loop and its readings
    way: str = "skip_first_batches"
    count: str = "right"
    at_start: list = ()  # readings before the load
    before_epochs: list = ()  # and after it
    in_steps: dict = dataclasses.field(default_factory=dict)  # readings after some steps of each epoch
    after_epoch: list = ()
    cap: int | None = None
    accumulation: int = 1
    sets_epoch: bool = False
    stateful: bool = False
    rebuilds: bool = False
    prepares_optimizer: bool = True
    starts_through_skip: bool = False  # whether a first epoch from its top goes through `skip_first_batches` too
    yields_from: bool = False  # whether a generator stands between the loader and the loop

    def run(self, folder=None, resumed=False, stateful=False):
        # Stock's dispatcher cannot nest.
        accelerator = make_accelerator(stateful, dispatch_batches=False, gradient_accumulation_steps=self.accumulation)
        set_seed(0)
        shared = torch.Generator().manual_seed(1)
        loaders = [accelerator.prepare(LOADERS[name](shared)) for name in self.loaders[self.rebuilds :]]
        loaders = [()] * self.rebuilds + loaders
        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        optimizer = accelerator.prepare(optimizer) if self.prepares_optimizer else optimizer
        log = []

        def read(readings):
            for number, count in readings:
                log.append([plain(batch) for batch in islice(loaders[number % len(loaders)], count)])

        def save_if_due(epoch, step):
            if folder is not None and not resumed and (epoch, step) == self.save:
                accelerator.save_state(folder)
                Path(folder, "counts").write_text(json.dumps([epoch + (not step), step, trained, updates]))
                log.clear()

        read(self.at_start)
        first = done = trained = updates = 0
        if resumed:
            accelerator.load_state(folder)
            first, done, trained, updates = json.loads(Path(folder, "counts").read_text())
        read(self.before_epochs)
        seen_before = log[len(self.at_start) :]
        log.clear()
        if done == (self.cap or STEPS):
            first, done = first + 1, 0
        to_skip = COUNTS[self.count](done, trained, updates, self.accumulation) if done else 0
        if self.way == "continue from epoch 0":
            first, done, to_skip = 0, 0, trained

        for epoch in range(first, EPOCHS):
            if self.rebuilds:
                loaders[0] = accelerator.prepare(LOADERS[self.loaders[0]](shared))
            if self.sets_epoch:
                loaders[0].set_epoch(epoch)
            source = loaders[0]
            if to_skip and self.way in ("skip_first_batches", "one less, and next"):
                drops = self.way == "one less, and next"
                source, to_skip = accelerator.skip_first_batches(source, to_skip - drops), int(drops)
            elif epoch == first and self.starts_through_skip:
                source = accelerator.skip_first_batches(source, 0)
            batches = through_a_generator(source) if self.yields_from else iter(source)
            if self.way in ("next", "one less, and next"):
                for _ in range(to_skip):
                    next(batches)
            if self.way == "islice":
                batches = islice(batches, to_skip, None)
            if "continue" not in self.way:
                to_skip = 0
            step = done
            for batch in batches:
                if to_skip:
                    to_skip -= 1
                    step += self.way == "continue from epoch 0"
                    continue
                step += 1
                trained += 1
                log.append((plain(batch), torch.rand(()).item()))
                with accelerator.accumulate(torch.nn.Identity()):
                    (accelerator.backward if self.prepares_optimizer else torch.Tensor.backward)(weight.sum())
                    optimizer.step()
                updates += accelerator.sync_gradients
                read(self.in_steps.get(step, []))
                save_if_due(epoch, step)
                if step == self.cap:
                    break
            done = 0
            read(self.after_epoch)
            save_if_due(epoch, 0)
        return log, seen_before

    @property
    def is_at_epochs_end(self):
        return self.save[1] in (0, self.cap or STEPS)

    @property
    def has_unknown_cap(self):
        """In the first epoch, a `break` may as well be the end of the training."""
        return self.cap is not None and self.save[0] == 0 and self.is_at_epochs_end and not self.sets_epoch


@st.composite
def scripts(draw):
    readings = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 2, STEPS, None])), max_size=2)
    # Before any training is seen, a break on the last batch is taken for the end of an epoch, unlike on stock.
    early_readings = readings.map(lambda drawn: [(number, count) for number, count in drawn if count != STEPS])
    way = draw(st.sampled_from(WAYS))
    goes_through_epochs = way == "continue from epoch 0"
    cap = None if goes_through_epochs else draw(st.none() | st.integers(1, STEPS - 1))
    step = draw(st.integers(0, cap or STEPS))
    loaders = draw(st.lists(st.sampled_from(list(LOADERS)), min_size=1, max_size=3))
    if "persistent" in loaders:  # What workers have prefetched for a pass that is broken off changes their draws.
        readings = early_readings = st.just([])
        cap = None
    in_steps = draw(st.dictionaries(st.integers(1, STEPS), readings, max_size=2))
    if loaders[0] == "own sampler":  # A nested pass would shuffle the very list that the loop is going through.
        in_steps = {step: [each for each in drawn if each[0] % len(loaders)] for step, drawn in in_steps.items()}
    # A miscount by hand is put right unless it leads past the epoch's end. A nested pass upsets stock's accumulation.
    counts = list(COUNTS) if way == "skip_first_batches" else ["right", "optimizer steps"]
    may_miscount = way in ("skip_first_batches", "continue", "islice", "next") and cap is None
    accumulation = 1 if in_steps else draw(st.integers(1, 2))
    return Drawn(
        loaders=loaders,
        save=(draw(st.integers(0, 2)), step),
        way=way,
        count=draw(st.sampled_from(counts)) if may_miscount else "right",
        at_start=draw(early_readings),
        before_epochs=draw(early_readings),
        in_steps=in_steps,
        # A script that saves before these readings and resumes after them leaves them out itself.
        after_epoch=[] if step == (cap or STEPS) or goes_through_epochs else draw(readings),
        cap=cap,
        accumulation=accumulation,
        sets_epoch=draw(st.booleans()),
        stateful=draw(st.booleans()),
        rebuilds=loaders[0] in REBUILDABLE and not goes_through_epochs and draw(st.booleans()),
        prepares_optimizer=accumulation > 1 or draw(st.booleans()),
        starts_through_skip=way == "skip_first_batches" and draw(st.booleans()),
        yields_from=draw(st.booleans()),
    )


def heard_and_seen(script, folder, resumed):
    with messages() as heard:
        seen, seen_before = script.run(folder, resumed, script.stateful)
    harmless = ("Resuming at", "Skipping to", "no state to seek by")
    return [line for line in heard if not any(words in line for words in harmless)], seen, seen_before


@settings(max_examples=int(os.environ.get("SCRIPTS", 60)), phases=["explicit", "generate"])
@given(scripts())
@example(Drawn(["own sampler"], (0, 1), in_steps={1: [(0, 1)]}))
@example(Drawn(["stream"], (1, 4), in_steps={4: [(0, None)]}, sets_epoch=True))
@example(Drawn(["own sampler"], (0, 0), "no skip", cap=3, stateful=True))
@example(Drawn(["own sampler"], (1, 1), before_epochs=[(0, None)], cap=1, stateful=True))
def test_a_script_equals_stock_and_resumes_exactly(script):
    assert alone(script.run) == alone(script.run, patched=False)
    with tempfile.TemporaryDirectory() as folder:
        told_at_save, straight, before = alone(heard_and_seen, script, folder, False)
        told, resumed, before_resume = alone(heard_and_seen, script, folder, True)
    if script.has_unknown_cap and resumed != straight:
        assert any("ends its epochs after" in line for line in told)
        return
    assert resumed == straight
    assert told_at_save + told == []
    if not script.stateful:
        assert list(map(len, before_resume)) == list(map(len, before))
