"""A WebDataset that is split by node finishes its epoch with other ranks, workers and batch sizes."""

import random
import shutil
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

import accelerate_dl_patch
from accelerate_dl_patch.integrations.webdataset import worker
from tests.support.data import reads
from tests.support.harness import Script, alone, make_accelerator, on_ranks, outcome, rank, warnings_in, world_size
from tests.support.libraries import saver

wds = pytest.importorskip("webdataset")

from tests.support import webdataset_cases as make  # noqa: E402
from tests.support.webdataset_cases import augmented, describe, numbered, write_shards  # noqa: E402

pytestmark = pytest.mark.libraries

SIZES = (23, 5, 19, 36, 7, 21, 14, 30)
EVERY_SAMPLE = [10_000 * shard + number for shard, size in enumerate(SIZES) for number in range(size)]
samples = partial(make.samples, empty_check=False)


class Hardware(NamedTuple):
    ranks: int
    workers: int
    batch: int


@pytest.fixture(autouse=True)
def _several_states_in_an_epoch(monkeypatch):
    monkeypatch.setattr(worker, "SNAPSHOT_EVERY", 6)


@pytest.fixture
def urls(tmp_path):
    return write_shards(tmp_path / "shards", SIZES)


def shuffled(urls, workers, batch):
    data = samples(urls, shardshuffle=4, detshuffle=True, seed=3).compose(wds.detshuffle(8, 3, seed=1))
    return DataLoader(data.map(augmented), batch, num_workers=workers, persistent_workers=workers > 0)


def batched(urls, workers, batch):
    data = samples(urls, shardshuffle=4, seed=3).shuffle(6, seed=2).map(augmented).batched(batch)
    return wds.WebLoader(data, batch_size=None, num_workers=workers)


def unseeded(urls, workers, batch):
    stages = [wds.SimpleShardList(urls), wds.split_by_worker, wds.split_by_node, wds.shuffle(3)]
    stages += [wds.tarfile_to_samples(), wds.shuffle(9), wds.map(numbered), wds.shuffle(4)]
    return wds.WebLoader(wds.DataPipeline(*stages), batch_size=batch, num_workers=workers)


def in_order(urls, workers, batch):
    return DataLoader(samples(urls).map(numbered).map(reads.note), batch, num_workers=workers)


def leg(build, hardware, load=None, steps=None, save=None, next_epoch=False):
    """The samples of all ranks up to the save or the epoch's end, and those of the next epoch. Folders may be lazy."""

    def run():
        accelerator = make_accelerator(stateful=True)
        set_seed(0)
        loader = accelerator.prepare(build(hardware.workers, hardware.batch))
        if load:
            accelerator.load_state(load() if callable(load) else load)

        def gathered(batches):
            ids = (accelerator.gather_for_metrics(torch.as_tensor(batch["id"])) for batch in batches)
            return [number for each in ids for number in each.tolist()]

        batches = iter(loader)
        seen = gathered(islice(batches, steps))
        if save:
            accelerator.save_state(save() if callable(save) else save)
        return seen, next_epoch and gathered(loader)

    return on_ranks(hardware.ranks, run)[0]


def check_chain(build, seed, folder, compares_next_epoch):
    chance = random.Random(seed)
    *earlier, last = [Hardware(chance.randint(1, 3), chance.randint(0, 2), chance.randint(1, 3)) for _ in range(4)]
    seen, load = [], None
    for number, hardware in enumerate(earlier):
        steps = chance.randint(number == 0, 40 // (hardware.ranks * hardware.batch))
        seen += leg(build, hardware, load, steps, folder / str(number))[0]
        load = folder / str(number)
    rest, next_epoch = leg(build, last, load, next_epoch=True)
    assert sorted(seen + rest) == sorted(next_epoch) == EVERY_SAMPLE, (*earlier, last)
    if compares_next_epoch:
        assert next_epoch == leg(build, last, next_epoch=True)[1]


@pytest.mark.parametrize(("build", "seed"), [(shuffled, 1), (batched, 2), (unseeded, 3)])
def test_over_a_chain_of_layouts_each_sample_comes_once(build, seed, urls, tmp_path):
    check_chain(partial(build, urls), seed, tmp_path, compares_next_epoch=build is shuffled)


@pytest.mark.parametrize(("build", "chain"), [(shuffled, (3, 2, 0)), (batched, (2, 3, 1))])
def test_with_other_workers_every_batch_stays_the_same(build, chain, urls, tmp_path):
    def script(workers, epochs=1):
        return Script(partial(build, urls, workers, 5), epochs=epochs, describe=describe)

    def order_of_second_epoch(log):
        return [batch["id"] for (epoch, _), batch, *_ in log if epoch == 1]

    first, second, third = chain
    whole = alone(lambda: script(first).run(save=saver(tmp_path, (0, 7))))
    resumed = alone(script(second, epochs=2).run, tmp_path / "(0, 7)", (0, 7), saver(tmp_path, (0, 20)))
    assert resumed[: len(whole) - 7] == whole[7:]
    assert order_of_second_epoch(resumed) == order_of_second_epoch(alone(script(second, epochs=2).run))
    assert alone(script(third).run, tmp_path / "(0, 20)", (0, 20)) == whole[20:]


def test_a_resized_run_resumes_exactly_unless_a_position_is_lost(urls, tmp_path):
    script = Script(partial(unseeded, urls, 1, 3), style="skip", epochs=1, describe=describe)
    leg(partial(unseeded, urls), Hardware(1, 0, 3), steps=9, save=tmp_path / "one")
    whole = on_ranks(2, script.run, tmp_path / "one", (0, 9), saver(tmp_path, (0, 14)))
    assert on_ranks(2, script.run, tmp_path / "(0, 14)", (0, 14)) == [log[5:] for log in whole]

    def save_on_rank_0(accelerator, cut):
        if cut == (0, 14) and rank() == 0:
            accelerator.save_state(tmp_path / "half")

    on_ranks(2, script.run, tmp_path / "one", (0, 9), save_on_rank_0)
    errors = on_ranks(2, outcome, replace(script, style="stateful").run, tmp_path / "half", (0, 14))
    assert all("a rank's position in it is not there" in error for error in errors)


def test_a_script_that_skips_by_hand_is_told(urls, tmp_path):
    leg(partial(in_order, urls), Hardware(1, 0, 2), steps=9, save=tmp_path / "saved")
    script = Script(partial(in_order, urls, 0, 3), style="by hand", epochs=1, describe=describe)
    _, told = alone(warnings_in, script.run, tmp_path / "saved", (0, 9))
    assert any("samples are lost or repeated" in line for line in told)


def test_new_ranks_get_work_from_a_disk_per_node_and_nothing_is_read_again(urls, tmp_path):
    def node(shift):
        return lambda: tmp_path / f"node{(rank() + shift) % 2}"

    def noting_its_reader(workers, batch):
        def note(sample):
            (tmp_path / f"rank {rank()} has read").touch()
            return sample

        return DataLoader(in_order(urls, workers, batch).dataset.map(note), batch)

    seen, _ = leg(partial(in_order, urls), Hardware(2, 0, 2), steps=8, save=node(0))
    reads.reset()
    rest, _ = leg(noting_its_reader, Hardware(4, 0, 3), load=node(1))
    assert sorted(seen + rest) == EVERY_SAMPLE
    assert reads.count == len(rest)
    assert len(list(tmp_path.glob("rank * has read"))) == 4

    shutil.rmtree(tmp_path / "node1")
    errors = on_ranks(3, outcome, load_with, partial(in_order, urls, 0, 2), tmp_path / "node0", "raise")
    assert all("old rank 1 is not there" in error and 'on_mismatch="restart"' in error for error in errors)


def test_neighbours_with_the_same_key_stay_two_samples(tmp_path):
    path = tmp_path / "keys.tar"
    with wds.TarWriter(str(path)) as writer:
        for number in range(60):
            writer.write({"__key__": "ab"[number % 2], "cls": str(number).encode()})

    def build(workers, batch):
        return DataLoader(samples([str(path)]).shuffle(30, seed=1).map(numbered), batch)

    seen, _ = leg(build, Hardware(1, 0, 2), steps=10, save=tmp_path / "first")
    seen += leg(build, Hardware(1, 0, 1), tmp_path / "first", steps=3, save=tmp_path / "second")[0]
    seen += leg(build, Hardware(1, 0, 3), tmp_path / "second")[0]
    assert sorted(seen) == list(range(60))


def test_trainer_goes_on_with_other_ranks(urls, tmp_path):
    from tests.support.trainer import make_trainer

    def run(batch, resume, steps):
        def as_tokens(rows):
            labels = torch.tensor([[row["id"] % 64] for row in rows])
            return {"input_ids": labels, "labels": labels, "id": torch.tensor([row["id"] for row in rows])}

        def training_step(model, inputs, *rest):
            seen.extend(trainer.accelerator.gather_for_metrics(inputs.pop("id")).tolist())
            return stock_step(model, inputs, *rest)

        seen = []
        trainer = make_trainer(tmp_path, list, per_device_train_batch_size=batch, max_steps=steps, save_steps=4)
        trainer.train_dataset = samples(urls).shuffle(9, seed=1).map(numbered)
        trainer.data_collator = as_tokens
        stock_step = trainer.training_step
        trainer.training_step = training_step
        trainer.train(resume_from_checkpoint=resume)
        return seen

    seen = on_ranks(2, run, 5, None, 4)[0] + on_ranks(3, run, 8, str(tmp_path / "checkpoint-4"), 11)[0]
    assert sorted(seen[: len(EVERY_SAMPLE)]) == EVERY_SAMPLE


def load_with(build, folder, on_mismatch):
    accelerate_dl_patch.apply(on_mismatch=on_mismatch)
    accelerator, loader = Script(build).start()
    accelerator.load_state(folder)
    return loader.state_dict()["step"]


def unchanged(source):
    yield from source


# Each one's cause, and its dataset.
REFUSED = {
    "does not resume by offset": lambda urls: samples(urls).compose(unchanged),
    "draws random numbers before a shuffle": lambda urls: samples(urls).rsample(0.9).shuffle(3, seed=1),
    "draws its shards at random": lambda urls: samples(urls, resampled=True),
    "with_epoch or repeat": lambda urls: samples(urls).with_epoch(50),
    "lists a shard more than once": lambda urls: samples(urls * 2),
    "not split by split_by_node": lambda urls: samples(urls[rank() :: world_size()], nodesplitter=None),
    "had 8 shards named": lambda urls: samples(urls[: 10 - world_size()]),
}


def test_what_cannot_be_resized_is_refused_or_restarted(urls, tmp_path):
    def loader(cause):
        return accelerate_dl_patch.already_sharded(DataLoader(REFUSED[cause](urls).map(numbered), 2))

    def save_all():
        for cause in REFUSED:
            Script(partial(loader, cause), epochs=1, cap=3).run(save=saver(tmp_path / cause, (0, 2)))

    def load_all(on_mismatch, call):
        return [call(load_with, partial(loader, cause), tmp_path / cause / "(0, 2)", on_mismatch) for cause in REFUSED]

    on_ranks(2, save_all)
    for errors, restarts in on_ranks(3, lambda: (load_all("raise", outcome), load_all("restart", warnings_in))):
        for cause, error in zip(REFUSED, errors, strict=True):
            assert error.startswith("CheckpointError") and cause in error and 'on_mismatch="restart"' in error
        assert [step for step, _ in restarts] == [0] * len(REFUSED)


def test_a_checkpoint_with_only_a_batch_count_is_refused(tmp_path):
    folder = Path(__file__).parent / "fixtures" / "webdataset-shuffled"
    build = partial(make.shuffled, write_shards(tmp_path))
    errors = on_ranks(2, outcome, load_with, build, folder, "raise")
    assert all("does not say which samples are left" in error for error in errors)
