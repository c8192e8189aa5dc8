"""The training loop goes on at the position with no option, and no other pass is taken for it."""

import itertools
import math
import textwrap

import pytest
import torch
from accelerate.utils import set_seed
from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from tqdm import tqdm

from tests.support.data import Augmented, Numbers, StatefulIteratorStream, Stream, reads
from tests.support.harness import alone, make_accelerator, messages, on_ranks, plain, prefetched, rank, warnings_in

pytestmark = pytest.mark.matrix

BATCHES, EPOCHS = 11, 6


class Job:
    """It saves once, after `save_at` optimizer steps, and `seen` is what it trains on after that."""

    def __init__(self, folder, resumed, save_at=14, accumulation=1, stateful=False, stream=False):
        self.accelerator = make_accelerator(stateful, gradient_accumulation_steps=accumulation)
        set_seed(0)
        self.weight = torch.ones(1, requires_grad=True)
        self.optimizer = self.accelerator.prepare(torch.optim.SGD([self.weight], 0.1))
        self.folder, self.resumed, self.save_at, self.stream = folder, resumed, save_at, stream
        self.steps_per_epoch = math.ceil(BATCHES / accumulation)
        self.step, self.seen = 0, []

    def loader(self):
        size = BATCHES * self.accelerator.num_processes
        data = DataLoader(StatefulIteratorStream(size)) if self.stream else DataLoader(Augmented(size), shuffle=True)
        return self.accelerator.prepare(data)

    def load(self):
        if self.resumed:
            self.accelerator.load_state(self.folder)
            self.step = self.save_at

    def train(self, batch):
        with self.accelerator.accumulate(torch.nn.Identity()):
            self.accelerator.backward(self.weight.sum())
            self.optimizer.step()
        self.accelerator.wait_for_everyone()
        self.seen.append((plain(batch), torch.rand(()).item()))
        self.step += self.accelerator.sync_gradients
        if self.accelerator.sync_gradients and self.step == self.save_at and not self.resumed:
            self.accelerator.save_state(self.folder)
            self.seen = []


def both_runs(script, folder, world=1, **options):
    """For the first run and the resumed one: what each rank has trained on after the save, and its warnings."""

    def run(resumed):
        job = Job(folder, resumed, **options)
        script(job)
        return job.seen

    return [on_ranks(world, warnings_in, run, resumed) for resumed in (False, True)]


def check(script, folder, world=1, **options):
    first, resumed = both_runs(script, folder, world, **options)
    assert all(seen and not told for seen, told in first)
    assert resumed == first


def never_skips(job, wrap=iter):
    loader = job.loader()
    job.load()
    for _ in range(job.step // job.steps_per_epoch, 3):
        for batch in wrap(loader):
            job.train(batch)


def forever(loader):
    while True:
        yield from loader


def cycles(job, skipped=0, cycle=forever):
    batches = cycle(job.loader())
    job.load()
    for _ in range(skipped * job.resumed):
        next(batches)
    while job.step < 30:
        job.train(next(batches))


def restarts_on_stop_iteration(job):
    loader = job.loader()
    job.load()
    batches = iter(loader)
    while job.step < 30:
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(loader)
            batch = next(batches)
        job.train(batch)


def continues(job, count=lambda job: job.step % BATCHES):
    loader = job.loader()
    job.load()
    first, done = job.step // job.steps_per_epoch, count(job)
    for epoch in range(first, 3):
        for index, batch in enumerate(loader):
            if epoch == first and index < done:
                batch.zero_() if job.stream else batch.clear()
                torch.rand(())
                continue
            job.train(batch)


def zips(job):
    one, other = job.loader(), job.loader()
    job.load()
    for _ in range(job.step // BATCHES, 3):
        for pair in zip(one, other, strict=True):
            job.train(pair)


def fetches_one_ahead(batches):
    for batch, _ in itertools.pairwise(itertools.chain(batches, [None])):
        yield batch


SCRIPTS = {
    "no skip": never_skips,
    "a progress bar on rank 0": lambda job: never_skips(job, lambda loader: tqdm(loader, disable=rank() > 0)),
    "while True": cycles,
    "while True, and next for this epoch": lambda job: cycles(job, 3),
    "while True, and next for all epochs": lambda job: cycles(job, 14),
    "StopIteration": restarts_on_stop_iteration,
    "continue": continues,
    "zip": zips,
}


@pytest.mark.parametrize(("world", "stream", "stateful"), [(1, False, False), (1, False, True), (2, True, False)])
@pytest.mark.parametrize("name", SCRIPTS)
def test_it_goes_on_at_the_position(name, world, stream, stateful, tmp_path):
    check(SCRIPTS[name], tmp_path, world, stream=stream, stateful=stateful)


def test_a_script_that_fetches_ahead_loses_no_batch(tmp_path):
    def script(job):
        job.loader = lambda: job.accelerator.prepare(DataLoader(range(BATCHES), shuffle=True))
        never_skips(job, fetches_one_ahead)

    check(script, tmp_path)


def test_a_count_that_is_too_high_is_put_right_under_continue_too(tmp_path):
    check(lambda job: continues(job, lambda job: job.step * 4 % BATCHES), tmp_path, save_at=4, accumulation=4)


@pytest.mark.parametrize("save_at", [4, 6, 11, 14], ids=["count", "epoch's end", "epoch, no count", "epoch and count"])
@pytest.mark.parametrize("names_epochs", [False, True])
def test_a_place_from_steps_times_accumulation_is_put_right(names_epochs, save_at, tmp_path):
    def script(job):
        loader = job.loader()
        job.load()
        first, count = divmod(job.step * 4, BATCHES)
        for epoch in range(first, EPOCHS):
            if names_epochs:
                loader.set_epoch(epoch)
            is_first = job.resumed and epoch == first and (count or not names_epochs)
            for batch in job.accelerator.skip_first_batches(loader, count) if is_first else loader:
                job.train(batch)

    check(script, tmp_path, save_at=save_at, accumulation=4, stream=True)


def test_the_length_of_a_miscounted_skip_is_that_of_the_rest(tmp_path):
    def run(resumed):
        job = Job(tmp_path, resumed, save_at=4, accumulation=4)
        if not resumed:
            return never_skips(job)
        loader = job.loader()
        job.load()
        return [len(job.accelerator.skip_first_batches(loader, count)) for count in (4, 16 % BATCHES, 9)]

    alone(run, False)
    assert alone(run, True) == [7, 7, 2]


def test_a_cap_that_has_been_shown_ends_the_resumed_epoch_too(tmp_path):
    def script(job):
        loader = job.loader()
        job.load()
        for _ in range(job.step // 5, 4):
            for batch in itertools.islice(loader, 5):
                job.train(batch)

    check(script, tmp_path, save_at=7)


def test_skipping_by_continue_reads_nothing_twice(tmp_path):
    def run(resumed):
        accelerator = make_accelerator()
        loader = accelerator.prepare(DataLoader(Numbers(500)))
        if resumed:
            accelerator.load_state(tmp_path)
        for index, batch in enumerate(loader):
            if resumed and index < 400:
                continue
            accelerator.backward(torch.ones((), requires_grad=True))
            if index == 399:
                accelerator.save_state(tmp_path)
            if index == 400:
                return batch.item()

    alone(run, False)
    reads.reset()
    assert alone(run, True) == 400
    assert reads.count <= 3


@pytest.mark.parametrize("wrap", [itertools.cycle, lambda loader: prefetched(forever(loader))], ids=["cycle", "thread"])
def test_a_loop_that_cannot_be_given_the_rest_gets_the_whole_epoch_as_on_stock(wrap, tmp_path):
    def script(job):
        job.loader = lambda: job.accelerator.prepare(DataLoader(range(BATCHES)))
        cycles(job, cycle=wrap)

    _, ((seen, _),) = both_runs(script, tmp_path, save_at=4)
    assert [batch for batch, _ in seen[:BATCHES]] == [[[row]] for row in range(BATCHES)]


def test_one_rank_that_tells_its_sampler_where_to_start_does_not_split_the_ranks(tmp_path):
    class From:
        def __init__(self):
            self.first = 0

        def __iter__(self):
            return iter(range(self.first, 12))

    def script(job):
        sampler = From()
        loader = job.accelerator.prepare(DataLoader(range(12), sampler=sampler))
        job.load()
        if job.resumed:
            sampler.first = 4
        for batch in loader:
            job.train(batch)

    first, resumed = both_runs(script, tmp_path, 2, save_at=2)
    assert resumed == first


def takes_len_batches(job):
    loader = job.loader()
    job.load()
    for _ in range(job.step // BATCHES, 3):
        batches = iter(loader)
        for _ in range(len(loader)):
            job.train(next(batches))


@pytest.mark.parametrize("world", [1, 2])
def test_a_script_that_insists_on_a_whole_epoch_does_not_run_out(world, tmp_path):
    for (wanted, _), (seen, _) in zip(*both_runs(takes_len_batches, tmp_path, world), strict=True):
        assert seen[:8] == wanted[:8]
        assert len(seen) == 2 * BATCHES


def test_the_batches_that_make_up_the_number_are_told_and_are_no_cap(tmp_path):
    def run(resumed):
        job = Job(tmp_path, resumed)
        loader = job.loader()
        job.loader = lambda: loader
        takes_len_batches(job)
        return loader.patch_core.progress.observer.as_loop().cap

    alone(run, False)
    cap, (warning,) = alone(warnings_in, run, True)
    assert cap is None
    assert "asks for more batches" in warning


ENDINGS = {
    "except Exception": "try:\n    batch = next(batches)\nexcept Exception:\n    break",
    "a bare except": "try:\n    with open(os.devnull):\n        batch = next(batches)\nexcept:\n    break",
    "suppress": "batch = None\nwith suppress(StopIteration):\n    batch = next(batches)\nif batch is None: break",
    "a default": "batch = next(batches, None)\nif batch is None: break",
    "a caller": "try:\n    batch = (lambda: next(batches))()\nexcept (KeyError, StopIteration):\n    break",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_script_that_looks_out_for_the_end_gets_only_the_rest(ending, tmp_path):
    source = f"""
import os
from contextlib import suppress
loader = job.loader()
job.load()
for _ in range(job.step // 11, 3):
    batches = iter(loader)
    while True:
{textwrap.indent(ENDINGS[ending], " " * 8)}
        job.train(batch)
"""
    check(lambda job: exec(source, {"job": job}), tmp_path)


def test_a_batch_whose_loss_is_dropped_is_not_handed_out_again(tmp_path):
    def script(job):
        loader = job.loader()
        job.load()
        has_dropped = False
        for batch in loader:
            job.weight.sum()
            if job.step == 4 and not has_dropped:
                has_dropped = True
            else:
                job.train(batch)

    check(script, tmp_path, save_at=4)


def test_more_accumulation_under_a_plain_backward_repeats_nothing(tmp_path):
    def run(resumed):
        job = Job(tmp_path, resumed)
        loader = job.loader()
        job.load()
        for step, batch in enumerate(loader, 1):
            job.weight.sum().backward()
            job.seen.append(plain(batch))
            if not resumed or step % 3 == 0:
                job.optimizer.step()
            if not resumed and step == 4:
                job.accelerator.save_state(tmp_path)
        return job.seen

    whole, _ = alone(warnings_in, run, False)
    assert alone(warnings_in, run, True) == (whole[4:], [])


def test_more_accumulation_in_a_script_that_takes_all_of_its_batches_at_once(tmp_path):
    def run(resumed, accumulation):
        job = Job(tmp_path, resumed, save_at=3, accumulation=accumulation)
        batches = forever(job.accelerator.prepare(DataLoader(range(40))))
        job.load()
        while job.step < 6:
            for batch in [next(batches) for _ in range(accumulation)]:
                job.train(batch)
        return [number for ((number,),), _ in job.seen]

    alone(warnings_in, run, False, 2)
    assert alone(warnings_in, run, True, 4) == (list(range(6, 18)), [])


@pytest.mark.parametrize("part", ["the whole step", "the optimizer's"])
def test_training_is_seen_in_compiled_code(part, tmp_path):
    def run(resumed):
        job = Job(tmp_path, resumed)
        optimizer = torch.optim.SGD([job.weight], 0.1)

        @torch.compile(backend="eager")
        def update():
            if part == "the whole step":
                job.accelerator.backward(job.weight.sum())
            optimizer.step()

        loader = job.loader()
        job.load()
        for step, batch in enumerate(loader, 1):
            job.weight.sum().backward()
            update()
            job.seen.append(plain(batch))
            if not resumed and step == 4:
                job.accelerator.save_state(tmp_path)
        return job.seen

    assert alone(run, False)[4:] == alone(run, True)


# Several loaders


def test_two_loaders_that_are_skipped_in_turn_hear_no_warning(tmp_path):
    def script(job):
        batches = [forever(job.loader()), forever(job.loader())]
        job.load()
        for step in range(job.step):
            next(batches[step % 2])
        while job.step < 12:
            job.train(next(batches[job.step % 2]))

    check(script, tmp_path, save_at=7)


def test_a_script_that_goes_back_to_an_earlier_loader_is_told(tmp_path):
    def script(job):
        one, other = job.loader(), job.loader()
        job.load()
        for batch in itertools.chain(one, other):
            job.train(batch)

    ((wanted, _),), ((seen, (warning,)),) = both_runs(script, tmp_path)
    assert [batch[0] for batch, _ in seen[BATCHES:]] == [batch[0] for batch, _ in wanted]
    assert "training on another" in warning


# Other passes


@pytest.mark.parametrize("save_at", [2, 7])
def test_a_warm_up_is_neither_the_training_loop_nor_a_cap(save_at, tmp_path):
    def script(job):
        loader = job.loader()
        job.load()
        for _ in itertools.islice(loader, 4):
            job.accelerator.backward(job.weight.sum() * 0)
            job.optimizer.step()
        for _ in range(2):
            for batch in loader:
                job.train(batch)

    check(script, tmp_path, save_at=save_at)


@pytest.mark.parametrize("save_at", [4, 11], ids=["in mid-epoch", "at an epoch's end"])
@pytest.mark.parametrize("kind", ["the same function", "gradients", "an iterator that is kept", "only on resuming"])
def test_a_pass_before_the_training_starts_at_the_top_and_changes_nothing(kind, save_at, tmp_path):
    def one_pass(job, loader, trains):
        count = 0
        for batch in loader:
            count += 1
            if trains:
                job.train(batch)
            elif kind == "gradients":
                job.accelerator.backward(job.weight.sum())
        return count

    def script(job):
        loader = job.loader()
        job.load()
        if kind == "an iterator that is kept":
            kept = iter(loader)
            next(kept)
        elif job.resumed or kind != "only on resuming":
            assert one_pass(job, loader, trains=False) == BATCHES
        for _ in range(job.step // BATCHES, 3):
            one_pass(job, loader, trains=True)

    check(script, tmp_path, save_at=save_at)


def test_a_peek_at_the_top_of_each_epoch_keeps_its_draws(tmp_path):
    def script(job):
        loader = job.loader()
        job.load()
        for _ in range(job.step // BATCHES, 3):
            next(iter(loader))
            for batch in loader:
                job.train(batch)

    check(script, tmp_path, save_at=11)


def test_a_statement_that_runs_every_stage_does_not_make_the_training_a_prelude(tmp_path):
    def script(job):
        loader = job.loader()

        def look():
            next(iter(loader))

        def fit():
            job.load()
            for _ in range(job.step // BATCHES, 3):
                next(iter(loader))
                for batch in loader:
                    job.train(batch)

        for stage in (look, fit):
            stage()

    check(script, tmp_path, save_at=11)


def test_a_new_seed_after_a_peek_stays(tmp_path):
    def script(job):
        loader = job.loader()
        job.load()
        next(iter(loader))
        torch.manual_seed(100 + job.resumed)
        for batch in loader:
            job.train(batch)
        job.seen = [torch.initial_seed()]

    assert both_runs(script, tmp_path, save_at=4)[1] == [([101], [])]


@pytest.mark.parametrize("stateful", [False, True])
def test_a_script_that_only_reads_a_training_checkpoint_goes_from_epoch_to_epoch(stateful, tmp_path):
    def read():
        job = Job(tmp_path, True, stateful=stateful)
        loader = job.loader()
        job.load()
        return [[batch["id"].item() for batch in loader] for _ in range(3)], loader.iteration

    alone(lambda: never_skips(Job(tmp_path, False, stateful=stateful)))
    (first, second, third), iteration = alone(read)
    assert (len(first), len(second), iteration) == (8 if stateful else BATCHES, BATCHES, 4)
    assert first != second != third


def test_a_save_while_the_script_is_still_skipping_keeps_the_position(tmp_path):
    def script(job):
        loader = job.loader()
        job.load()
        for index, batch in enumerate(loader):
            if job.resumed and index < 4:
                assert loader.state_dict()["step"] == 4
                continue
            job.train(batch)

    check(script, tmp_path, save_at=4)


# Edits between the two runs

ORIGINAL = """
def main(job):
    loader = job.loader()
    job.load()
    for epoch in range(job.step // 11, 3):
        for batch in loader:
            job.train(batch)

main(job)
"""
EDITS = {
    "lines above": ("def main", "import os\n\n# A comment.\ndef main"),
    "the loop's body": ("            job.train", "            str(batch)\n            job.train"),
    "the for itself": ("in loader:", "in iter(\n loader\n):"),
    "an equal loop before": ("    for epoch", "    for batch in loader:\n        pass\n    for epoch"),
    "the call": ("\nmain(job)", "\nresult = main(job=job)"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_loop_is_recognised_after_an_edit(edit, tmp_path):
    def script(job):
        source = ORIGINAL.replace(*EDITS[edit]) if job.resumed else ORIGINAL
        assert (source != ORIGINAL) == job.resumed
        exec(compile(textwrap.dedent(source), f"copy{job.resumed}.py", "exec"), {"job": job})

    check(script, tmp_path)


def test_a_loop_that_is_not_recognised_starts_from_the_top_and_is_told(tmp_path):
    def script(job):
        exec(ORIGINAL.replace("main", "fit") if job.resumed else ORIGINAL, {"job": job})

    ((wanted, _),), ((seen, (warning,)),) = both_runs(script, tmp_path)
    assert len(seen) == len(wanted) + 3
    assert "trained on again" in warning


# A new loader for each epoch


@pytest.mark.parametrize("keeps_old_ones", [False, True])
@pytest.mark.parametrize("save_at", [4, 11, 22, 25])
def test_a_loader_for_each_epoch(save_at, keeps_old_ones, tmp_path):
    def script(job):
        job.load()
        kept = []
        for _ in range(job.step // BATCHES, 4):
            loader = job.loader()
            kept += [loader] * keeps_old_ones
            for batch in loader:
                job.train(batch)

    check(script, tmp_path, 2, save_at=save_at)


def test_the_first_loader_may_be_prepared_before_the_load(tmp_path):
    def script(job):
        loader = job.loader()
        job.load()
        for _ in range(job.step // BATCHES, 3):
            for batch in loader:
                job.train(batch)
            loader = job.loader()

    check(script, tmp_path)


def test_the_line_of_a_resume_gives_the_true_place_once(tmp_path):
    def run(resumed):
        job = Job(tmp_path, resumed, save_at=4, accumulation=4, stateful=True)
        loader = job.loader()
        job.load()
        with messages() as heard:
            next(iter(loader))
            for batch in job.accelerator.skip_first_batches(loader, 5) if resumed else forever(loader):
                job.train(batch)
                if job.step == 5:
                    return heard

    alone(run, False)
    assert alone(run, True) == ["Resuming at epoch 1, step 4: the loader seeks straight there."]


class Rotating:
    """Its order depends on an epoch that it keeps under a name of its own, and on a setting."""

    _epoch = stride = 1

    def set_epoch(self, epoch):
        self._epoch = epoch

    def __len__(self):
        return BATCHES

    def __iter__(self):
        return ((self._epoch + self.stride * index) % BATCHES for index in range(BATCHES))


def test_telling_the_sampler_its_epoch_is_not_telling_it_where_to_start(tmp_path):
    def script(job):
        sampler = Rotating()
        loader = job.accelerator.prepare(DataLoader(range(BATCHES), batch_sampler=BatchSampler(sampler, 1, False)))
        job.load()
        for epoch in range(job.step // BATCHES, 4):
            sampler.set_epoch(epoch)
            for batch in loader:
                job.train(batch)

    check(script, tmp_path, save_at=25)


def test_what_the_script_sets_after_the_load_outlasts_a_peek(tmp_path):
    def script(job):
        sampler = Rotating()
        loader = job.accelerator.prepare(DataLoader(range(BATCHES), sampler=sampler))
        job.load()
        for epoch in range(job.step // BATCHES, 3):
            sampler.stride = epoch + 2
            if job.resumed and epoch == 1:
                next(iter(loader))
            for batch in loader:
                job.train(batch)

    check(script, tmp_path, save_at=BATCHES)


class RotatingStream(Rotating, IterableDataset):
    pass


@pytest.mark.parametrize("kind", ["sampler", "stream", "stream in a worker"])
def test_what_the_saved_run_had_set_for_its_epoch_too_is_no_place_to_start(kind, tmp_path):
    def script(job):
        order = Rotating() if kind == "sampler" else RotatingStream()
        data = {"dataset": range(BATCHES), "sampler": order} if kind == "sampler" else {"dataset": order}
        loader = job.accelerator.prepare(DataLoader(**data, num_workers=int("worker" in kind)))
        job.load()
        for epoch in range(job.step // BATCHES, 3):
            order.stride = epoch + 2
            for batch in loader:
                job.train(batch)

    check(script, tmp_path)


def test_a_stateful_loader_for_each_epoch_goes_on_after_a_break_and_a_save(tmp_path):
    def run(resumed):
        job = Job(tmp_path, resumed, save_at=None, stateful=True)
        for _ in range(1):
            loader = job.loader()
            if resumed:
                job.accelerator.load_state(tmp_path)
            for step, batch in enumerate(loader, 1):
                job.train(batch)
                if step == 4 and not resumed:
                    break
            job.accelerator.save_state(tmp_path)
        return [ids for (ids, _), _ in job.seen]

    assert sorted(alone(run, False) + alone(run, True)) == [[number] for number in range(BATCHES)]


def test_going_back_through_a_streams_own_state_is_not_the_scripts_doing(tmp_path):
    def script(job):
        loader = job.accelerator.prepare(DataLoader(Seeking(BATCHES)))
        job.load()
        next(iter(loader))
        for _ in range(job.step // BATCHES, 3):
            for batch in loader:
                job.train(batch)

    class Seeking(Stream):
        start = done = 0

        def __iter__(self):
            self.done, self.start = self.start, 0
            for self.done in range(self.done + 1, BATCHES + 1):  # noqa: B020
                yield self.done

        def state_dict(self):
            return {"done": self.done}

        def load_state_dict(self, state):
            self.start = self.done = state["done"]

    check(script, tmp_path)
