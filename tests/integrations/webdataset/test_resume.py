"""A WebDataset resumes by shard and offset where we know its stages, and is replayed where we do not."""

import copy
import itertools
import json
import logging
import multiprocessing
import random
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, default_collate, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from accelerate_dl_patch.checkpoint.remainder import unpack_ranges
from accelerate_dl_patch.checkpoint.stored import as_plain, as_record
from accelerate_dl_patch.integrations.webdataset import worker
from accelerate_dl_patch.integrations.webdataset.adapter import WebDatasetAdapter
from accelerate_dl_patch.integrations.webdataset.state import BEFORE_ALL_SHARDS, SweepState
from tests.support.harness import Script, alone, draws, make_accelerator, messages, on_ranks, outcome
from tests.support.libraries import saver

wds = pytest.importorskip("webdataset")

from tests.support import webdataset_cases as make  # noqa: E402
from tests.support.webdataset_cases import augmented, describe, numbered, samples, write_shards  # noqa: E402

pytestmark = pytest.mark.libraries

WORKERS = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
REPLAY_WARNING = "read again from the top"


@pytest.fixture
def urls(tmp_path):
    return write_shards(tmp_path / "shards")


@pytest.fixture
def frequent_states(monkeypatch):
    """So that these short epochs have states all through them."""
    monkeypatch.setattr(worker, "SNAPSHOT_EVERY", 2)


def natively(script):
    """Each batch of the unprepared loader, and what the model draws after it. Like Accelerate, it reads one ahead."""

    def run():
        set_seed(5)
        loader = script.make_loader()
        epochs = (itertools.pairwise(itertools.chain(loader, [None])) for _ in range(script.epochs))
        return [(describe(batch), draws()) for epoch in epochs for batch, _ in epoch]

    return alone(run, patched=False)


def batches_and_draws(log):
    return [(batch, drawn) for _, batch, _, drawn in log]


def check_cuts(script, folder, *chosen):
    """Resume at some steps, and again from a checkpoint that the resumed run takes. Returns what the resumes said."""
    whole = on_ranks(script.world, lambda: script.run(save=saver(folder, *chosen)))
    cuts = [entry[0] for entry in whole[0]]

    def resume():
        rests = []
        with messages() as heard:
            for cut in chosen:
                again = cuts[cuts.index(cut) + 2]
                rests.append((cut, script.run(folder / str(cut), cut, saver(folder / f"after {cut}", again))))
                rests.append((again, script.run(folder / f"after {cut}" / str(again), again)))
        return rests, heard

    results = on_ranks(script.world, resume)
    for log, (rests, _) in zip(whole, results, strict=True):
        for cut, rest in rests:
            assert rest == [entry for entry in log if entry[0] > cut], cut
    return whole, "\n".join(results[0][1])


@pytest.mark.usefixtures("frequent_states")
@pytest.mark.parametrize("build", [make.shuffled, make.batched, make.resampled, make.repeated])
def test_it_resumes_in_its_own_order(build, urls, tmp_path):
    script = Script(partial(build, urls), epochs=2, describe=describe)
    (whole,), heard = check_cuts(script, tmp_path, (0, 4), (1, 3))
    assert batches_and_draws(whole) == natively(script)
    assert "replayed" not in heard


@pytest.mark.usefixtures("frequent_states")
@pytest.mark.parametrize(("build", "options", "epochs"), [(make.batched, PERSISTENT, 3), (make.repeated, WORKERS, 2)])
def test_workers_keep_their_turns_and_their_draws(build, options, epochs, urls, tmp_path):
    script = Script(partial(build, urls, **options), epochs=epochs, describe=describe)
    last_of_epoch = max(cut for cut, *_ in alone(replace(script, epochs=epochs - 1).run))
    cut = (last_of_epoch[0], last_of_epoch[1] - 2)  # So the second resume is from the end of that epoch.
    (whole,), heard = check_cuts(script, tmp_path, cut)
    assert batches_and_draws(whole) == natively(script)
    assert "replayed" not in heard


@pytest.mark.usefixtures("frequent_states")
@pytest.mark.parametrize("cut_by", ["with_epoch", "break"])
def test_persistent_workers_that_are_cut_off_go_on_with_the_next_epoch(cut_by, urls, tmp_path):
    def loader():
        endless = wds.WebLoader(make.resampled(urls).dataset.repeat(), 4, **PERSISTENT)
        return endless.with_epoch(7) if cut_by == "with_epoch" else endless

    script = Script(loader, describe=describe, cap=7 if cut_by == "break" else None)
    whole = alone(lambda: script.run(save=saver(tmp_path, (1, 7))))
    assert alone(script.run, tmp_path / "(1, 7)", (1, 7)) == whole[14:]


@pytest.mark.usefixtures("frequent_states")
def test_ranks_with_unequal_shards_resume(urls, tmp_path):
    script = Script(partial(make.shuffled, urls, **WORKERS), world=2, style="skip", epochs=2, describe=describe)
    _, heard = check_cuts(script, tmp_path, (0, 5))
    assert "replayed" not in heard


def test_unseeded_shuffles_go_on_as_they_would_have(urls, tmp_path):
    def loader():
        return DataLoader(samples(urls, resampled=True).shuffle(10).map(numbered).with_epoch(200), 4)

    script = Script(loader, epochs=1, describe=describe)
    whole = alone(lambda: script.run(save=saver(tmp_path, (0, 35))))
    assert alone(script.run, tmp_path / "(0, 35)", (0, 35)) == whole[35:]


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="counts bytes as Linux does")
def test_a_late_resume_reads_little_from_a_small_checkpoint(tmp_path):
    (url,) = write_shards(tmp_path / "shards", sizes=[1000], payload=20_000)

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    def run(resumes):
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(DataLoader(samples([url]).shuffle(60, seed=1).map(numbered), 2))
        if resumes:
            accelerator.load_state(tmp_path / "saved")
        before = bytes_read()
        batches = iter(loader)
        if not resumes:
            list(itertools.islice(batches, 450))
            accelerator.save_state(tmp_path / "saved")
        return describe(next(batches)), bytes_read() - before

    (wanted, _), (got, read) = alone(run, False), alone(run, True)
    assert got == wanted
    assert read < 0.2 * Path(url).stat().st_size
    assert (
        sum(path.stat().st_size for path in (tmp_path / "saved").glob("dl_position*")) < 100_000
    )  # of a 1.2 MB buffer


def whole_samples(sample):
    return {"id": torch.tensor(list(repr(sample).encode()))}


@pytest.mark.usefixtures("frequent_states")
@pytest.mark.parametrize("handler", [wds.ignore_and_continue, wds.ignore_and_stop])
def test_damaged_shards_go_to_the_handler_as_they_do_natively(handler, urls, tmp_path):
    Path(urls[1]).write_bytes(Path(urls[1]).read_bytes()[:7200])
    Path(urls[2]).unlink()
    Path(urls[3]).write_bytes(b"no tar file")

    def loader():
        names = {"rename_files": str.upper, "select_files": lambda name: not name.endswith("3.BIN")}
        data = samples(urls, handler=handler, **names).shuffle(3, seed=1)
        return DataLoader(data.map(whole_samples), None)

    script = Script(loader, epochs=1, describe=describe)
    (whole,), _ = check_cuts(script, tmp_path, (0, 11), (0, 13))
    assert batches_and_draws(whole) == natively(script)


def pairs(source):
    for sample in source:
        yield from (sample, sample)


class Counting:
    calls = 0

    def __call__(self, sample):
        self.calls += 1
        return {"id": int(sample["cls"]) + self.calls}


def with_a_private_generator():
    private = random.Random(1)
    return lambda sample: {"id": int(sample["cls"]) + private.random()}


def from_a_global(sample):
    return {"id": int(sample["cls"]) + GLOBAL_GENERATOR.random()}


GLOBAL_GENERATOR = random.Random(1)


def in_fours(data):
    return DataLoader(data, 4)


def dropping(urls, draw):
    return samples(urls).select(lambda sample: draw() < 0.9).shuffle(3, seed=1).map(numbered)


def compressed(urls, suffix):
    return samples(write_shards(Path(urls[0]).parent, mode="w:gz", suffix=suffix)).shuffle(5, seed=1).map(numbered)


# Those whose state shows only as they run have `has_state`, but never give a state.
REPLAYED = {
    "pipe": (False, lambda urls: in_fours(samples([f"pipe:cat {url}" for url in urls]).map(numbered))),
    "compressed": (False, lambda urls: in_fours(compressed(urls, "tar.gz"))),
    "own stage": (False, lambda urls: in_fours(samples(urls).compose(pairs).map(numbered))),
    "shuffle in the loader": (False, lambda urls: wds.WebLoader(samples(urls).map(numbered), 4).shuffle(3, seed=1)),
    "compressed in disguise": (True, lambda urls: in_fours(compressed(urls, "tar"))),
    "draws before the shuffle": (True, lambda urls: in_fours(samples(urls).map(augmented).shuffle(3, seed=1))),
    "numpy before the shuffle": (True, lambda urls: in_fours(dropping(urls, lambda: np.random.rand()))),
    "torch before the shuffle": (True, lambda urls: in_fours(dropping(urls, lambda: torch.rand(())))),
    "counter": (True, lambda urls: in_fours(samples(urls).map(Counting()))),
    "closure": (True, lambda urls: in_fours(samples(urls).map(with_a_private_generator()))),
    "global": (True, lambda urls: in_fours(samples(urls).map(from_a_global))),
}


@pytest.mark.usefixtures("frequent_states")
@pytest.mark.parametrize("name", REPLAYED)
def test_what_we_cannot_see_into_is_replayed_with_a_warning(name, urls, tmp_path):
    has_state, build = REPLAYED[name]
    script = Script(partial(build, urls), epochs=1, describe=describe)
    whole = alone(lambda: script.run(save=saver(tmp_path, (0, 7))))

    def resume():
        with messages() as heard:
            return script.run(tmp_path / "(0, 7)", (0, 7)), heard

    rest, heard = alone(resume)
    assert rest == whole[7:]
    assert any(REPLAY_WARNING in line for line in heard)
    assert WebDatasetAdapter(build(urls)).has_state() == has_state


def test_another_version_of_the_library_replays_our_checkpoint(urls, tmp_path, monkeypatch):
    script = Script(partial(make.shuffled, urls), epochs=2, describe=describe)
    whole = alone(lambda: script.run(save=saver(tmp_path, (1, 7))))
    monkeypatch.setattr(wds, "__version__", "9.0.0")
    assert alone(script.run, tmp_path / "(1, 7)", (1, 7)) == [entry for entry in whole if entry[0] > (1, 7)]


def test_torchdatas_loader_keeps_its_own_state(urls, tmp_path):
    script = Script(lambda: StatefulDataLoader(samples(urls).map(numbered), 4), epochs=1, describe=describe)
    check_cuts(script, tmp_path, (0, 7))


def test_trainers_collator_is_not_taken_for_state(urls, tmp_path):
    from transformers.trainer_utils import RemoveColumnsCollator

    def loader():
        collate = RemoveColumnsCollator(default_collate, ["id"], logging.getLogger(__name__), "Model", "training")
        return DataLoader(samples(urls).map(numbered), 4, collate_fn=collate)

    _, heard = check_cuts(Script(loader, epochs=1, describe=describe), tmp_path, (0, 7))
    assert "replayed" not in heard


def test_a_filter_that_now_drops_buffered_samples_is_warned_about(urls, tmp_path):
    def script(least):
        data = samples(urls).select(lambda sample: int(sample["cls"]) >= least).shuffle(8, seed=1)
        return Script(partial(in_fours, data.map(numbered)), epochs=1, describe=describe)

    def resume():
        with messages() as heard:
            return script(10_000).run(tmp_path / "(0, 1)", (0, 1)), heard

    alone(lambda: script(0).run(save=saver(tmp_path, (0, 1))))
    rest, heard = alone(resume)
    assert len({number for _, batch, *_ in rest for number in batch["id"]}) == sum(make.SHARD_SIZES[1:])
    assert any("now drop samples" in line for line in heard)


def grow(path):
    path.write_bytes(path.read_bytes() + bytes(512))


def rewrite(path):
    """The same size, but other samples."""
    (other,) = write_shards(path.parent / "other", sizes=[make.SHARD_SIZES[int(path.stem)]])
    Path(other).replace(path)


@pytest.mark.usefixtures("frequent_states")
@pytest.mark.parametrize(
    ("change", "shard", "named"),
    [
        (grow, 1, "bytes and has"),
        (rewrite, 1, "another header"),
        (grow, 0, "bytes and has"),
        (Path.unlink, 1, "opened"),
    ],
)
def test_a_changed_shard_is_refused(change, shard, named, urls, tmp_path):
    def loader():  # At the state, it reads shard 1, and has samples of shard 0 in its buffer.
        return DataLoader(samples(urls, handler=wds.ignore_and_continue).shuffle(4, seed=1).map(numbered), 4)

    script = Script(loader, epochs=1, describe=describe)
    alone(lambda: script.run(save=saver(tmp_path, (0, 3))))
    change(Path(urls[shard]))
    error = alone(outcome, script.run, tmp_path / "(0, 3)", (0, 3))
    assert error.startswith(f"CheckpointError: The shard {urls[shard]} has changed")
    assert named in error
    assert "Put the shard back" in error


def test_shards_may_move_but_their_list_may_not_change(urls, tmp_path):
    def script(urls):
        return Script(partial(make.shuffled, urls), epochs=1, describe=describe)

    whole = alone(lambda: script(urls).run(save=saver(tmp_path, (0, 3))))
    (tmp_path / "shards").rename(tmp_path / "moved")
    moved = sorted(map(str, (tmp_path / "moved").iterdir()))
    assert alone(script(moved).run, tmp_path / "(0, 3)", (0, 3)) == whole[3:]
    error = alone(outcome, script(moved[::-1]).run, tmp_path / "(0, 3)", (0, 3))
    assert error.startswith("CheckpointError: The checkpoint does not fit this WebDataset")


def test_a_cache_makes_piped_shards_seekable(urls, tmp_path):
    def loader():
        data = samples([f"pipe:cat {url}" for url in urls], cache_dir=str(tmp_path))
        return in_fours(data.shuffle(5, seed=1).map(numbered))

    _, heard = check_cuts(Script(loader, epochs=1, describe=describe), tmp_path, (0, 7))
    assert "replayed" not in heard


def test_a_worker_init_fn_may_change_the_scripts_dataset(urls):
    def only_the_first_shard(worker_id):
        get_worker_info().dataset.pipeline[0].urls = urls[:1]

    loader = DataLoader(samples(urls).map(numbered), 4, num_workers=1, worker_init_fn=only_the_first_shard)
    assert alone(lambda: len(list(make_accelerator().prepare(loader)))) == 4


def test_a_loader_that_has_been_iterated_can_be_copied(urls):
    def run():
        loader = make_accelerator().prepare(wds.WebLoader(samples(urls).map(numbered), 4))
        return len(list(loader)), len(list(copy.deepcopy(loader)))

    assert alone(run) == (16, 16)


@pytest.mark.parametrize(
    ("name", "build", "cut"),
    [
        ("batched", make.batched, (0, 9)),
        ("shuffled", make.shuffled, (1, 9)),
        ("shuffled-persistent", partial(make.shuffled, **PERSISTENT), (0, 9)),
    ],
)
def test_a_checkpoint_with_only_a_batch_count_resumes_exactly(name, build, cut, urls):
    """Release 0.3.0 wrote these, and `rest.json` is what its run went on to. They are never written again."""
    folder = Path(__file__).parent / "fixtures" / f"webdataset-{name}"
    rest = alone(Script(partial(build, urls), epochs=cut[0] + 2, describe=describe).run, folder, cut)
    assert json.loads(json.dumps(rest)) == json.loads((folder / "rest.json").read_text())


def test_a_workers_death_in_the_middle_of_a_reply_is_ridden_out(urls):
    def run():
        loader = DataLoader(samples(urls), 1, num_workers=1, collate_fn=lambda _: bytes(1_000_000))
        batches = iter(make_accelerator().prepare(loader))
        next(batches)
        time.sleep(0.3)  # The worker fills the pipe.
        (process,) = multiprocessing.active_children()
        process.kill()
        process.join()  # torch's own handler would raise here, where no other rank hears of it.
        with messages() as heard:
            return 1 + sum(1 for _ in batches), heard

    count, (line,) = alone(run, timeout=30)
    assert count == sum(1 for _ in samples(urls))
    assert "(RuntimeError: DataLoader worker" in line


def test_the_pieces_of_a_resized_epoch_load_from_format_3():
    stored = {"shard_seeds": [], "tar": as_plain(BEFORE_ALL_SHARDS), "shuffles": [], "rng_before_held": None}
    pieces = [(3, None), (1, bytes(32))]
    assert list(unpack_ranges(as_record(stored | {"share": pieces}, SweepState).ranges)) == pieces
