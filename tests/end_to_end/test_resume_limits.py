"""The edges of a resume, as the reference states them: where its loop starts, what it reads again and what it keeps."""

import itertools
import random
import re
import tempfile

import datasets
import numpy as np
import pytest
import torch
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.datapipes.iter import IterableWrapper
from torchdata.stateful_dataloader import StatefulDataLoader

from accelerate_dl_patch import shard
from tests.support.data import StatefulStream, reads
from tests.support.format_cases import SCRIPTS, rest_of
from tests.support.harness import (
    alone,
    make_accelerator,
    messages,
    needs_accelerate,
    on_ranks,
    prefetched,
    rank,
    warnings_in,
    world_size,
)
from tests.support.paths import FIXTURES


class Training:
    """It saves once, after `save_at` batches, and `seen` is what it trains on after that."""

    def __init__(self, folder, resumed, loader=None, save_at=4, **options):
        self.accelerator = make_accelerator(**options)
        set_seed(0)
        self.loader = self.accelerator.prepare(DataLoader(range(10)) if loader is None else loader)
        self.weight = torch.ones((), requires_grad=True)
        self.optimizer = torch.optim.SGD([self.weight], 0.1)
        self.folder, self.resumed, self.seen = folder, resumed, []
        self.to_save = None if resumed else save_at
        if resumed:
            self.accelerator.load_state(folder)

    def train(self, *batches):
        self.accelerator.backward(self.weight * 1)
        self.optimizer.step()
        self.accelerator.wait_for_everyone()
        self.seen += torch.cat(batches).tolist()
        if len(self.seen) == self.to_save:
            self.accelerator.save_state(self.folder)
            self.seen, self.to_save = [], None


def one_epoch(job):
    for batch in job.loader:
        job.train(batch)


def up_to_the_second_epochs_end(job):
    """For a checkpoint at the end of the first."""
    for _ in range(job.resumed, 2):
        one_epoch(job)


def both_runs(script, folder, make_loader=lambda: None, patched_at_first=True, **options):
    """For the first run and the resumed one: what it has trained on after the save, and its warnings."""

    def run(resumed):
        job = Training(folder, resumed, make_loader(), **options)
        script(job)
        return job.seen

    return alone(warnings_in, run, False, patched=patched_at_first), alone(warnings_in, run, True)


# Where the loop goes on


@pytest.mark.parametrize(
    ("save_at", "line"), [(2, ["Resuming at epoch 0, step 2: the loader seeks straight there."]), (5, [])]
)
def test_only_rank_zero_logs_a_resume_and_only_in_mid_epoch(save_at, line, tmp_path):
    def run(resumed):
        with messages() as heard:
            one_epoch(Training(tmp_path, resumed, save_at=save_at))
        return heard

    on_ranks(2, run, False)
    assert on_ranks(2, run, True) == [line, []]


def test_the_last_batch_of_a_shortened_epoch_has_end_of_dataloader(tmp_path):
    def script(job):
        ends = []
        for batch in job.loader:
            job.train(batch)
            ends.append(job.loader.end_of_dataloader)
        job.seen = ends

    assert both_runs(script, tmp_path)[1] == ([False] * 5 + [True], [])


def test_the_optimizer_steps_of_all_epochs_are_a_count_that_means_the_position(tmp_path):
    def script(job):
        for _ in range(job.resumed, 2):
            batches = iter(job.accelerator.skip_first_batches(job.loader, 7) if job.resumed else job.loader)
            while pair := list(itertools.islice(batches, 2)):
                job.train(*pair)

    assert both_runs(script, tmp_path, save_at=14) == (([4, 5, 6, 7, 8, 9], []),) * 2


def test_a_first_batch_that_is_dropped_for_its_contents_comes_again_once_for_each_saved_step(tmp_path):
    def script(job):
        for batch in job.loader:
            if batch.item() == 4:
                job.seen.append("dropped")
            else:
                job.train(batch)

    assert both_runs(script, tmp_path)[1][0] == ["dropped"] * 5 + [5, 6, 7, 8, 9]


@pytest.mark.parametrize("skips", [False, True])
def test_a_script_that_takes_more_batches_at_once_than_before_needs_a_skip(skips, tmp_path):
    def script(job):
        batches = iter(job.accelerator.skip_first_batches(job.loader, 4) if job.resumed and skips else job.loader)
        while taken := list(itertools.islice(batches, 1 + job.resumed)):
            job.train(*taken)

    assert both_runs(script, tmp_path)[1][0][:2] == ([4, 5] if skips else [4, 4])


def test_a_save_after_a_break_keeps_the_position(tmp_path):
    def script(job):
        for batch in job.loader:
            job.train(batch)
            if batch.item() == 3:
                break
        job.accelerator.save_state(tmp_path)

    assert both_runs(script, tmp_path, save_at=None) == (([0, 1, 2, 3], []), ([4, 5, 6, 7, 8, 9], []))


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_checkpoint_at_the_cap_of_the_first_epoch_needs_set_epoch(sets_epoch, tmp_path):
    def script(job):
        for epoch in range(job.resumed, 3):
            if sets_epoch:
                job.loader.set_epoch(epoch)
            for batch in itertools.islice(job.loader, 4):
                job.train(batch)

    first, (seen, told) = both_runs(script, tmp_path)
    if sets_epoch:
        assert (seen, told) == first
    else:
        assert seen[0] == 4
        assert ["ends its epochs after 4 steps" in warning for warning in told] == [True]


def test_after_a_rollback_the_next_training_loop_starts_at_the_loaded_position(tmp_path):
    def run():
        job = Training(tmp_path, False)
        for attempt in range(2):
            for batch in job.loader:
                job.train(batch)
                if (attempt, batch.item()) == (0, 7):
                    job.accelerator.load_state(tmp_path)
                    break
        return job.seen

    assert alone(warnings_in, run) == ([4, 5, 6, 7, 4, 5, 6, 7, 8, 9], [])


def test_without_training_a_break_after_a_longer_epoch_is_an_evaluation_with_a_warning(tmp_path):
    def run(resumed):
        accelerator = make_accelerator(stateful=True)
        longer, capped = accelerator.prepare(DataLoader(range(8)), DataLoader(range(6)))
        if resumed:
            accelerator.load_state(tmp_path)
            return next(iter(capped)).item()
        list(longer)
        list(itertools.islice(capped, 3))
        accelerator.save_state(tmp_path)

    _, (warning,) = alone(warnings_in, run, False)
    assert "taken for an evaluation" in warning
    assert alone(run, True) == 0


# When a loop starts from the top


def edits_both_lines(job):
    source = "for batch in job.loader:\n    job.train(batch)"
    exec(source.replace("batch", "sample") if job.resumed else source, {"job": job})


def calls_from_another_line(job):
    def fit(first_step):
        for batch in job.loader:
            job.train(batch)

    if job.resumed:
        fit(job.to_save)
    else:
        fit(0)


@pytest.mark.parametrize("script", [edits_both_lines, calls_from_another_line])
def test_a_loop_that_is_not_recognised_gets_its_epoch_in_the_same_order_and_is_told_the_line(script, tmp_path):
    (wanted, _), (seen, (warning,)) = both_runs(script, tmp_path, lambda: DataLoader(range(10), shuffle=True))
    assert (sorted(seen), seen[4:]) == (list(range(10)), wanted)
    assert re.search(r"trained on again\. This loop was not recognised.* at \S+:\d+, iterate over", warning)


def test_a_loop_over_itertools_cycle_is_told_of_the_batches_that_it_repeats(tmp_path):
    def script(job):
        for batch in itertools.islice(itertools.cycle(job.loader), 10):
            job.train(batch)

    _, (seen, (warning,)) = both_runs(script, tmp_path)
    assert seen == list(range(10))
    assert "trained on again" in warning


def test_a_loop_that_a_thread_feeds_is_told_of_the_batches_that_it_repeats(tmp_path):
    def script(job):
        for batch in prefetched(job.loader):
            job.train(batch)

    _, (seen, (warning,)) = both_runs(script, tmp_path, lambda: DataLoader(range(30)), save_at=14)
    assert seen == list(range(30))
    assert "trained on again" in warning


@pytest.mark.parametrize(("at_once", "first_sample"), [(64, 128), (65, 0)])
def test_a_script_may_take_up_to_64_batches_before_it_trains(at_once, first_sample, tmp_path):
    def script(job):
        batches = iter(job.loader)
        while taken := list(itertools.islice(batches, at_once)):
            job.train(*taken)

    _, (seen, told) = both_runs(script, tmp_path, lambda: DataLoader(range(260)), save_at=2 * at_once)
    assert (seen, len(told)) == (list(range(first_sample, 260)), first_sample == 0)


def test_a_checkpoint_of_stock_starts_from_the_top_with_a_warning_about_the_order(tmp_path):
    _, (seen, (warning,)) = both_runs(one_epoch, tmp_path, patched_at_first=False)
    assert seen == list(range(10))
    assert "may get another order" in warning


def test_a_checkpoint_of_format_3_starts_from_the_top():
    folder = FIXTURES / "format3" / "own-sampler"

    def run():
        job = Training(folder, True, SCRIPTS["own-sampler"].make_loader())
        one_epoch(job)
        return job.seen

    (rest,) = rest_of(folder)
    seen = alone(run)
    assert sorted(seen) == list(range(23))
    assert seen[6:] == [sample for (epoch, _), (batch,), *_ in rest if epoch == 1 for sample in batch]


class StartsAnywhere(IterableDataset):
    first = 0

    def __iter__(self):
        return iter(range(self.first, 10))


def test_a_script_that_tells_its_stream_where_to_start_is_left_to_it(tmp_path):
    def script(job):
        if job.resumed:
            job.loader.dataset.first = 2
        one_epoch(job)

    assert both_runs(script, tmp_path, lambda: DataLoader(StartsAnywhere()))[1] == (list(range(2, 10)), [])


# What is read again


def test_a_datapipe_is_replayed_with_one_warning(tmp_path):
    def run(resumed):
        with messages() as heard:
            one_epoch(Training(tmp_path, resumed, DataLoader(IterableWrapper(range(10)))))
        return heard

    alone(run, False)
    warning, line = alone(run, True)
    assert "no state to seek by" in warning
    assert "step 4: replayed" in line


def test_a_shuffled_epoch_costs_one_permutation(tmp_path):
    def script(job):
        sizes, randperm = [], torch.randperm
        torch.randperm = lambda size, **options: sizes.append(size) or randperm(size, **options)
        for batch in job.loader:
            job.train(batch)
            if job.resumed:
                job.seen = sizes
                break

    assert both_runs(script, tmp_path, lambda: DataLoader(range(10), shuffle=True))[1] == ([10], [])


@pytest.mark.parametrize(("interval", "most"), [(None, 16), (4, 4)])
def test_a_stream_is_read_again_from_its_latest_snapshot(interval, most, tmp_path):
    def start():
        accelerator, stream = make_accelerator(stateful=True), StatefulStream(60)
        loader = StatefulDataLoader(stream, snapshot_every_n_steps=interval) if interval else DataLoader(stream)
        return accelerator.prepare(loader)

    def run():
        loader, counts = start(), []
        for step, state in enumerate([loader.state_dict() for _ in itertools.islice(loader, 40)], 1):
            loader = start()
            loader.load_state_dict(state)
            reads.reset()
            assert next(iter(loader)).item() == step
            counts.append(reads.count - 2)  # for the next batch, and the one that is read ahead of it
        return max(counts)

    assert most / 2 < alone(run) <= most


# What is kept


class KeepsAnArray:
    """A collator, whose batches depend on how often it was called."""

    def __init__(self, size):
        self.counts = np.zeros(size, np.uint8)

    def __call__(self, samples):
        self.counts += 1
        return torch.tensor([int(self.counts[0])])


@pytest.mark.parametrize(("size", "is_saved"), [(250_000, True), (270_000, False)])
def test_a_collator_is_saved_up_to_256_kb(size, is_saved, tmp_path):
    def loader():
        return DataLoader(range(4), collate_fn=KeepsAnArray(size))

    (wanted, told), (seen, _) = both_runs(up_to_the_second_epochs_end, tmp_path, loader)
    assert (seen == wanted) == is_saved
    assert ["KeepsAnArray.counts" in warning for warning in told] == [True] * (not is_saved)


def next_epoch_in_both_runs(make_sampler, folder):
    return both_runs(up_to_the_second_epochs_end, folder, lambda: DataLoader(range(99), sampler=make_sampler()))


class RotatesItsList:
    def __init__(self, size):
        self.order = list(range(size))

    def __iter__(self):
        self.order[:] = self.order[4:] + self.order[:4]
        return iter(self.order[:4])


@pytest.mark.thorough
@pytest.mark.parametrize(("size", "is_saved"), [(10**6, True), (10**6 + 1, False)])
def test_the_order_of_a_list_is_saved_up_to_a_million_entries(size, is_saved, tmp_path):
    (wanted, told), (seen, _) = next_epoch_in_both_runs(lambda: RotatesItsList(size), tmp_path)
    assert (seen == wanted) == is_saved
    assert ["RotatesItsList.order" in warning for warning in told] == [True] * (not is_saved)


class FillsInAPath:
    def __init__(self, root):
        self.root, self.scratch, self.passes = root, None, 0

    def __iter__(self):
        self.scratch = self.scratch or tempfile.mkdtemp(dir=self.root)
        self.passes += 1
        return iter(range(self.passes, self.passes + 4))


def test_text_that_reading_has_filled_in_is_not_saved(tmp_path):
    (_, (warning,)), (seen, _) = next_epoch_in_both_runs(lambda: FillsInAPath(tmp_path), tmp_path)
    assert "FillsInAPath.scratch" in warning
    assert seen == [1, 2, 3, 4]


class Permutes:
    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def __iter__(self):
        return iter(self.generator.permutation(1000)[:4].tolist())


def test_a_numpy_seed_of_128_bits_does_not_win_over_the_checkpoint(tmp_path):
    def run(resumed):
        job = Training(tmp_path, resumed, DataLoader(range(1000), sampler=Permutes(2**127 + resumed)))
        up_to_the_second_epochs_end(job)
        return job.seen

    assert alone(warnings_in, run, False) == alone(warnings_in, run, True)


def test_a_random_batched_map_gives_the_right_samples_with_other_draws_and_a_warning(tmp_path):
    def run(resumed):
        rows = datasets.Dataset.from_dict({"id": range(90)}).to_iterable_dataset(3)
        rows = rows.map(lambda batch: {"noise": [random.random() for _ in batch["id"]]}, batched=True, batch_size=30)
        job = Training(tmp_path, resumed, DataLoader(rows), save_at=50)
        noise = []
        for batch in job.loader:
            job.train(batch["id"])
            random.random()
            noise.append(batch["noise"].item())
        return job.seen, noise[-40:]

    (wanted, noise), _ = alone(warnings_in, run, False)
    (seen, other_noise), (warning,) = alone(warnings_in, run, True)
    assert seen == wanted
    assert other_noise != noise
    assert "first batch after the resume differs" in warning


# Other hardware


def shuffled_rows():
    return datasets.Dataset.from_dict({"id": range(48)}).to_iterable_dataset(12).shuffle(seed=0, buffer_size=4)


def ids_of(rows):
    return torch.tensor([row["id"] for row in rows])


RESIZABLE = {
    "map-style": lambda: DataLoader(range(48), 2, shuffle=True),
    "dispatched": lambda: DataLoader(shuffled_rows(), 2, collate_fn=ids_of),
    "shard": lambda: shard(DataLoader(shuffled_rows(), 2, collate_fn=ids_of), rank(), world_size()),
}


@needs_accelerate("1.12")
@pytest.mark.parametrize("name", RESIZABLE)
def test_other_ranks_finish_the_epoch_and_then_go_on_as_a_fresh_run(name, tmp_path):
    def run(resumed, steps=None):
        accelerator = make_accelerator(stateful=True)
        set_seed(0)
        loader = accelerator.prepare(RESIZABLE[name]())
        if resumed:
            accelerator.load_state(tmp_path)
        epochs = []
        for _ in range(2):
            epochs.append([])
            for step, batch in enumerate(loader, 1):
                epochs[-1] += accelerator.gather_for_metrics(batch).tolist()
                if step == steps:
                    accelerator.save_state(tmp_path)
                    return epochs[0]
        return epochs

    before = on_ranks(2, run, False, 5)[0]
    rest, next_epoch = on_ranks(3, run, True)[0]
    assert sorted(before + rest) == list(range(48))
    assert next_epoch == on_ranks(3, run, False)[0][1]
