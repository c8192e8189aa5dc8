"""Samplers and batch samplers that have a `state_dict` of their own."""

import random

import pytest
from torch.utils.data import DataLoader

from tests.support.data import reads
from tests.support.harness import Script, accelerate_has, check_every_cut, on_ranks

pytestmark = pytest.mark.matrix


class Packs:
    """A batch sampler that is costly to run. Without `seeks`, its state holds only the epoch."""

    def __init__(self, seeks):
        self.seeks, self.done, self.epoch = seeks, 0, 0

    def __len__(self):
        return 101

    def __iter__(self):
        order = random.Random(self.epoch).sample(range(202), 202)
        while self.done < 101:
            self.done += 1
            yield reads.note(order[2 * self.done - 2 : 2 * self.done])
        self.done, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done if self.seeks else 0}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize(("seeks", "workers"), [(True, 0), (True, 2), (False, 0)])
def test_a_sampler_with_a_state_is_restored_rather_than_run_again(seeks, workers, tmp_path):
    world = 2 if accelerate_has("1.16") else 1  # Older versions cannot shard a batch sampler without a batch size.
    script = Script(lambda: DataLoader(range(202), batch_sampler=Packs(seeks), num_workers=workers), world, epochs=2)
    cut = (0, 90 // world)
    whole = on_ranks(world, lambda: script.run(save=lambda saver, at: at == cut and saver.save_state(tmp_path)))
    reads.reset()
    assert on_ranks(world, script.run, tmp_path, cut) == [log[cut[1] :] for log in whole]
    made_again = reads.count / world - 101 - 11
    assert made_again <= 16 * world if seeks else made_again >= 90


class GoesOnOnce:
    """Each pass starts at the top, except the first one after a load."""

    def __init__(self):
        self.epoch, self.done = 0, 0
        self.was_loaded = False

    def __len__(self):
        return 10

    def set_epoch(self, epoch):
        self.epoch = epoch

    def first_index(self):
        first = self.done if self.was_loaded else 0
        self.was_loaded = False
        return first

    def __iter__(self):
        self.done = self.first_index()
        for index in random.Random(self.epoch).sample(range(10), 10)[self.done :]:
            self.done += 1
            yield index

    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done}

    def load_state_dict(self, state):
        vars(self).update(state, was_loaded=True)


class GoesOnUnseen(GoesOnOnce):
    """The same, but no flag shows it."""

    def __init__(self):
        super().__init__()
        self.offsets = iter(())

    def first_index(self):
        return next(self.offsets, 0)

    def load_state_dict(self, state):
        vars(self).update(state, offsets=iter([state["done"]]))


class Turns(GoesOnOnce):
    """A flag of its state says which way it runs."""

    def __init__(self):
        super().__init__()
        self.backwards = False

    def __iter__(self):
        self.backwards = not self.backwards
        return iter(range(10)[:: -1 if self.backwards else 1])

    def state_dict(self):
        return {"backwards": self.backwards}


@pytest.mark.parametrize("style", ["stateful", "skip"])
@pytest.mark.parametrize(("sampler", "cap"), [(GoesOnOnce, None), (GoesOnOnce, 3), (GoesOnUnseen, None), (Turns, None)])
def test_a_state_from_between_two_passes_does_not_shorten_the_next(sampler, cap, style, tmp_path):
    check_every_cut(Script(lambda: DataLoader(range(10), 2, sampler=sampler()), style=style, cap=cap), tmp_path)
