"""A load restores all that reading has changed in an object, or nothing of it, and never overrules the script."""

import functools
import os
import pickle
import random
import threading
from argparse import Namespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from accelerate_dl_patch.state.attributes import ChangedAttributes
from tests.support.data import Numbers, StatefulStream, Stream
from tests.support.harness import (
    Script,
    alone,
    check_every_cut,
    make_accelerator,
    plain,
    warnings_in,
)
from tests.support.objects import PLACES, WORKER, after_an_epoch, shuffled
from tests.support.uploads import TOKENS, upload

pytestmark = pytest.mark.matrix


class Slotted:
    __slots__ = ("__passes", "order", "random")

    def __init__(self):
        self.order, self.random = list(range(6)), random.Random(1)

    def __iter__(self):
        self.__passes = getattr(self, "_Slotted__passes", 0) + 1
        self.random.shuffle(self.order)
        return (self.order[index] for index in shuffled(self.__passes))


class Spawns:
    def __init__(self):
        self.generator, self.sequence = np.random.default_rng(1), np.random.SeedSequence(2)
        self.children = None

    def __iter__(self):
        self.children = self.children or self.generator.spawn(2)
        self.sequence = self.sequence.spawn(2)[1]
        generators = [*self.generator.spawn(1), np.random.default_rng(self.sequence), *self.children]
        return iter(sum(each.random(6) for each in generators).argsort().tolist())


class Turns:
    backwards = False

    def __iter__(self):
        self.backwards = not self.backwards
        return iter(range(6)[:: -1 if self.backwards else 1])


class HasASecondName:
    """The script holds its array and its notes too."""

    def __init__(self):
        self.order, self.notes = np.arange(6), Namespace(passes=0)
        HasASecondName.aliases = self.order, self.notes

    def __iter__(self):
        self.notes.passes += 1
        self.order[:] = self.order[shuffled(self.notes.passes)]
        return iter(self.order.tolist())


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("order", [Slotted, Spawns, Turns, HasASecondName])
def test_all_that_reading_has_changed_is_restored(order, place, tmp_path):
    check_every_cut(Script(lambda: PLACES[place](order())), tmp_path, every=2)


class CountsFrom:
    def __init__(self, first):
        self.first, self.calls = first, None

    def __iter__(self):
        self.calls = self.first if self.calls is None else self.calls + 1
        return iter(shuffled(self.calls))


@pytest.mark.parametrize("place", PLACES)
def test_a_counter_that_equals_an_open_files_number_is_restored(place, tmp_path):
    with open(__file__) as file:

        def loader():
            return PLACES[place](CountsFrom(file.fileno()))

        wanted = alone(warnings_in, after_an_epoch, tmp_path, loader, False)
        assert alone(warnings_in, after_an_epoch, tmp_path, loader, True) == wanted == (wanted[0], [])


class Opens:
    def __init__(self, closed):
        self.closed = self.descriptors = closed

    def __iter__(self):
        if self.descriptors == self.closed:
            opened = os.open(__file__, os.O_RDONLY)
            self.descriptors = {"source": opened} if self.closed == {} else opened
        descriptor = self.descriptors["source"] if self.closed == {} else self.descriptors
        return (os.pread(descriptor, 1, offset)[0] % 6 for offset in range(3, 9))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("closed", [-1, {}], ids=str)
def test_a_descriptor_that_reading_has_opened_is_opened_again(closed, place, tmp_path):
    def loader():
        return PLACES[place](Opens(closed))

    wanted = alone(warnings_in, after_an_epoch, tmp_path, loader, False)
    assert alone(warnings_in, after_an_epoch, tmp_path, loader, True) == wanted == (wanted[0], [])


class Table:
    """As long as the largest sample so far, and filled in when it grows."""

    def __init__(self):
        self.longest, self.table, self.calls, self.seen = 0, torch.arange(0), 0, {}

    def __call__(self, samples):
        self.calls += 1
        longest = int(max(samples)) + 1
        self.seen.setdefault(f"length {longest}", self.calls)
        if longest > self.longest:
            self.longest, self.table = longest, torch.arange(longest) + self.calls
        return self.table[:longest] + sum(self.seen.values())


def through(collate, samples):
    return collate(samples)


@pytest.mark.parametrize("options", [{}, WORKER], ids=["here", "in a worker"])
@pytest.mark.parametrize("data", [Numbers, Stream, StatefulStream])
def test_a_collator_gets_its_table_back_with_its_counter(data, options, tmp_path):
    def loader():
        return DataLoader(data(6), 2, collate_fn=functools.partial(through, Table()), **options)

    check_every_cut(Script(loader), tmp_path, every=2)


def with_noise(generator, samples, *, more, counts):
    counts.append(len(samples))
    return torch.tensor([*samples, generator.random(), more.random(), len(counts)])


@pytest.mark.parametrize("options", [{}, WORKER], ids=["here", "in a worker"])
def test_what_a_partial_holds_is_restored(options, tmp_path):
    def loader():
        collate = functools.partial(with_noise, random.Random(1), more=np.random.default_rng(2), counts=[])
        return DataLoader(range(6), 2, collate_fn=collate, **options)

    check_every_cut(Script(loader), tmp_path, every=2)


class Cached:
    """Its count and its generator are of no use without a part of its cache, which cannot be saved."""

    def __init__(self):
        self.count, self.random, self.cache = 0, random.Random(0), Namespace(entry=object())
        self.lock = threading.Lock()

    def __iter__(self):
        self.count += 1
        self.cache.entry = object()
        self.place = iter(self.random.sample(shuffled(self.count), 6))
        self.lock = threading.Lock()
        return self.place

    def __call__(self, samples):
        return torch.tensor(samples) + 10 * next(iter(self))


UNSAVED = PLACES | {
    "collator": lambda collate: DataLoader(range(6), 2, collate_fn=collate),
    "collator of a stream in a worker": lambda collate: DataLoader(Stream(6), 2, collate_fn=collate, **WORKER),
}


@pytest.mark.parametrize("place", UNSAVED)
def test_an_object_that_cannot_be_saved_whole_is_left_as_on_stock_with_one_warning(place, tmp_path):
    def loader():
        return UNSAVED[place](Cached())

    _, (warning,) = alone(warnings_in, after_an_epoch, tmp_path, loader, False)
    assert "Cached.lock" in warning
    fresh = alone(lambda: [plain(batch) for batch in loader()], patched=False)
    assert alone(warnings_in, after_an_epoch, tmp_path, loader, True) == (fresh, [])


class OpensWithItsGenerator(Numbers):
    noise = file = None

    def __getitem__(self, index):
        if self.noise is None:
            self.noise, self.file = random.Random(0), open(__file__)  # noqa: SIM115
        return index + len(self.file.read(0))


def test_a_dataset_is_not_given_a_generator_without_what_it_builds_along_with_it(tmp_path):
    def loader():
        return DataLoader(OpensWithItsGenerator(4), 2)

    wanted, (warning,) = alone(warnings_in, after_an_epoch, tmp_path, loader, False)
    assert "OpensWithItsGenerator.file" in warning
    assert alone(after_an_epoch, tmp_path, loader, True) == wanted


# What the script changes


class Paced:
    def __init__(self, args):
        self.args, self.level = args, 0

    def __iter__(self):
        yield from shuffled(self.level)


@pytest.mark.parametrize("place", ["sampler", "stream"])
@pytest.mark.parametrize("adds", [False, True])
def test_what_the_script_brings_up_to_date_itself_is_left_to_it(adds, place, tmp_path):
    def run(resumed):
        accelerator, order = make_accelerator(), Paced(Namespace(steps=0))
        loader = accelerator.prepare(PLACES[place](order))
        if resumed:
            accelerator.load_state(tmp_path)
        if adds or not resumed:
            order.level += 1
        if not resumed:
            for _ in loader:
                order.args.steps += 1
            accelerator.save_state(tmp_path)
        order.level = order.level + 1 if adds else 0
        return list(map(plain, loader)), order.args.steps

    wanted, _ = alone(run, False)
    assert alone(run, True) == (wanted, 0)


@pytest.mark.parametrize("place", PLACES)
def test_an_epoch_goes_on_with_what_the_script_had_set_for_it(place, tmp_path):
    def run(resumed):
        accelerator, order = make_accelerator(stateful=True), Paced(Namespace(steps=0))
        loader = accelerator.prepare(PLACES[place](order))
        if resumed:
            accelerator.load_state(tmp_path)
            return list(map(plain, loader))
        order.level = 3
        batches = iter(loader)
        next(batches)
        accelerator.save_state(tmp_path)
        return list(map(plain, batches))

    assert alone(run, False) == alone(run, True)


class Offset:
    def __init__(self):
        self.first, self.step, self.passes, self.order, self.source = 0, 1, 0, list(range(6)), None

    def __iter__(self):
        self.source = self.source or random.Random(0)
        self.source.shuffle(self.order)
        first, self.first, self.passes = self.first, 0, self.passes + 1
        return iter(self.order[first :: self.step])


@pytest.mark.parametrize("passes", [0, 2])
def test_a_second_restore_undoes_a_pass_and_keeps_what_the_script_has_set(passes):
    def read(attributes, sampler):
        attributes.begin_reading()
        return attributes.read(list, sampler)

    old, new = Offset(), Offset()
    saving, loading = ChangedAttributes(old), ChangedAttributes(new)
    for _ in range(passes):
        read(saving, old)
    saved = saving.capture()
    loading.restore(saved)
    old.first = new.first = 2
    read(loading, new)
    old.step = new.step = 2
    loading.restore(saved)
    assert {name for _, name in loading.set_by_script} == {"first", "step"}
    assert (read(loading, new), new.passes) == (list(old), passes + 1)


class DropsItsLock(Table):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def __getstate__(self):
        return vars(self) | {"lock": None}


def test_an_object_can_still_be_pickled_for_a_spawned_worker():
    attributes = ChangedAttributes(DropsItsLock())
    copy = pickle.loads(pickle.dumps(attributes))
    copy.begin_reading()
    copy.read(copy.owners[""], [3])
    saved = copy.capture()
    assert {name for _, name in saved.slots - set(saved.by_script)} == {"longest", "table", "calls", "seen"}


class Leftovers:
    """Keeps samples for later batches, and counts them."""

    def __init__(self):
        self.held, self.count = [], 0

    def __call__(self, samples):
        assert len(self.held) == self.count
        self.held, self.count = [*self.held, TOKENS + int(samples[0])], self.count + 1
        return torch.tensor(samples)


@pytest.mark.parametrize("data", [Numbers, Stream, StatefulStream])
def test_an_upload_holds_nothing_of_a_collator_that_keeps_samples(data, tmp_path):
    script = Script(lambda: DataLoader(data(8), 2, collate_fn=Leftovers()))
    whole = alone(lambda: script.run(save=lambda saver, cut: cut == (1, 2) and saver.save_state(tmp_path / "own")))
    upload(tmp_path / "own", tmp_path / "hub")
    assert alone(script.run, tmp_path / "hub", (1, 2)) == whole[6:]
