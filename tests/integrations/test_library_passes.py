"""What one pass over another library's loader leaves to the next: epochs, broken-off loops, persistent workers."""

from collections import Counter
from functools import partial, wraps
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader

from accelerate_dl_patch import already_sharded
from tests.support import library_data as make
from tests.support.harness import Script, alone, make_accelerator, messages, on_ranks, outcome, plain, warnings_in
from tests.support.libraries import BATCH, SIZE, cases, needs_libraries, saver
from tests.support.library_data import ids_in

pytestmark = needs_libraries

PERSISTENT = {"workers": 2, "persistent_workers": True}
ROWS = [{"id": index} for index in range(SIZE)]


def check(script, folder, *cuts):
    """Each cut resumes to the whole rest. So does one more, which the first resume saves."""
    whole = on_ranks(script.world, lambda: script.run(save=saver(folder, *cuts)))
    again = (cuts[0][0], cuts[0][1] + 1)
    for cut in (*cuts, again):
        rest = on_ranks(script.world, script.run, folder / str(cut), cut, saver(folder, again))
        assert rest == [[entry for entry in log if entry[0] > cut] for log in whole], cut
    return whole


def detshuffled(root, batch, workers, own_loader=True, **options):
    import webdataset as wds

    dataset = make.webdataset(root, batch, 0, own_loader=False).dataset.compose(wds.detshuffle(10, 10, seed=1))
    return (wds.WebLoader if own_loader else DataLoader)(dataset, batch_size=batch, num_workers=workers, **options)


def parallel(root, batch, workers):
    from litdata import ParallelStreamingDataset, StreamingDataLoader, StreamingDataset

    parts = [StreamingDataset(str(root / "lit"), shuffle=True, seed=seed) for seed in (1, 2)]
    mixed = ParallelStreamingDataset(
        parts, length=48, transform=lambda pair: {"id": 100 * pair[0]["id"] + pair[1]["id"]}
    )
    return StreamingDataLoader(mixed, batch_size=batch, num_workers=workers)


def nodes(root, batch, workers, mixed=False, **options):
    from torchdata import nodes as tn

    def part(size, offset):
        return tn.Mapper(tn.SamplerWrapper(DistributedSampler(range(size), 1, 0)), lambda index: ROWS[index + offset])

    if mixed == "once":  # One source has run out long before the end.
        rows = tn.MultiNodeWeightedSampler(
            {"a": part(66, 0), "b": part(6, 66)}, {"a": 0.5, "b": 0.5}, stop_criteria="ALL_DATASETS_EXHAUSTED"
        )
    elif mixed:
        rows = tn.MultiNodeWeightedSampler({"a": part(30, 0), "b": part(20, 30)}, {"a": 0.6, "b": 0.4})
    else:
        rows = part(66, 0)
    # 33 batches of two put a snapshot on the last one.
    return tn.Loader(tn.Mapper(tn.Batcher(rows, 2), torch.utils.data.default_collate), **options)


def nodes_subclass(root, batch, workers):
    from torchdata import nodes as tn

    class Own(tn.Loader):
        def __iter__(self):
            yield from super().__iter__()

    return Own(nodes(root, batch, workers).root)


class KnowsItsEpoch(Sampler):
    epoch = done = resumed = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.done, self.resumed = self.resumed, 0
        while self.done < SIZE:
            self.done += 1
            yield (self.done + self.epoch) % SIZE

    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done}

    def load_state_dict(self, state):
        self.epoch, self.resumed = state["epoch"], state["done"]


def subclass(root, batch, workers, base=DataLoader, seeded=False, sampler=None, **options):
    class Own(base):
        def __iter__(self):
            return ({"id": batch["id"] + 100} for batch in super().__iter__())

    generator = torch.Generator().manual_seed(1) if seeded else None
    options |= {"sampler": sampler()} if sampler else {"shuffle": True}
    return already_sharded(Own(ROWS, batch, num_workers=workers, generator=generator, **options))


LOADERS = {
    "energon, plain": partial(make.energon, savable=False),
    "energon, persistent": partial(make.energon, workers=2, checkpoint_every_sec=0),
    "mosaic": make.mosaic,
    "litdata": make.litdata,
    "litdata, persistent": partial(make.litdata, **PERSISTENT),
    "litdata, plain": partial(make.litdata, own_loader=False),
    "litdata, plain, persistent": partial(make.litdata, own_loader=False, **PERSISTENT),
    "litdata, combined": make.litdata_combined,
    "litdata, combined, persistent": partial(make.litdata_combined, **PERSISTENT),
    "litdata, combined, plain": partial(make.litdata_combined, own_loader=False),
    "litdata, parallel": parallel,
    "webloader": detshuffled,
    "webloader, persistent": partial(detshuffled, **PERSISTENT),
    "webdataset, persistent": partial(detshuffled, own_loader=False, **PERSISTENT),
    "nodes": nodes,
    "nodes, mixed": partial(nodes, mixed=True),
    "nodes, each source once": partial(nodes, mixed="once"),
    "nodes, no restart": partial(nodes, restart_on_stop_iteration=False),
    "nodes subclass": nodes_subclass,
    "subclass, persistent": partial(subclass, **PERSISTENT),
    "torchdata subclass": partial(subclass, base=StatefulDataLoader),
    "torchdata subclass, epoch in the state": partial(subclass, base=StatefulDataLoader, sampler=KnowsItsEpoch),
    "torchdata subclass, seeded": partial(subclass, base=StatefulDataLoader, seeded=True),
}


def script_for(name, root, **options):
    build = partial(LOADERS[name], root, BATCH)
    return Script(build if "persistent" in name else partial(build, workers=0), describe=ids_in, **options)


def batches_natively(script):
    script.start()
    torch.manual_seed(5)
    loader = script.make_loader()
    return [ids_in(batch) for _ in range(script.epochs) for batch in islice(loader, script.cap)]


@pytest.mark.parametrize("name", cases(name for name in LOADERS if name not in ("mosaic", "litdata", "energon, plain")))
def test_later_epochs_resume(name, root, tmp_path):
    script = script_for(name, root)
    last = max(cut for cut, *_ in alone(script.run) if cut[0] == 1)
    check(script, tmp_path, (1, 3), last)


BROKEN_OFF = [name for name in LOADERS if "subclass" not in name and "restart" not in name]


@pytest.mark.parametrize("name", cases(BROKEN_OFF, thorough=[name for name in BROKEN_OFF if "persistent" in name]))
def test_loops_that_are_broken_off_resume(name, root, tmp_path):
    style = "by hand" if name in ("mosaic", "nodes", "litdata, plain") else "stateful"
    script = script_for(name, root, cap=6, style=style, epochs=4)
    (whole,) = check(script, tmp_path, (1, 3), (1, 6))
    # The look-ahead moves a cycling dataset on, a plain loader is told its batch size, and Mosaic takes one at a time.
    if name not in ("litdata, parallel", "litdata, plain, persistent", "mosaic"):
        assert [ids for _, ids, *_ in whole] == alone(batches_natively, script)


def test_an_endless_loader_counts_a_bookmark_from_the_start_of_its_loop(root, tmp_path):
    loader = partial(make.energon, root, BATCH, 0, endless=True)
    check(Script(loader, style="by hand", cap=6, describe=ids_in), tmp_path, (1, 3))


def test_energon_refuses_to_go_back(root, tmp_path):
    def run():
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(make.energon(root, BATCH, 0, endless=True))
        list(islice(loader, 5))
        accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        return outcome(next, iter(loader))

    assert alone(run).startswith("CheckpointError: Energon cannot restore a loader that has been iterated")


@pytest.mark.parametrize("name", ["webloader, persistent", "litdata, persistent", "nodes, mixed"])
def test_a_loader_that_has_been_iterated_goes_back(name, root, tmp_path):
    def run():
        accelerator, loader = script_for(name, root).start()
        list(loader)
        accelerator.save_state(tmp_path)
        went_on = [[ids_in(batch) for batch in loader] for _ in range(2)]
        accelerator.load_state(tmp_path)
        return went_on, [[ids_in(batch) for batch in loader] for _ in range(2)]

    went_on, again = alone(run)
    assert went_on[0] != went_on[1]
    assert again == went_on


@pytest.mark.parametrize("workers", [0, 2])
def test_litdata_resumes_again_after_a_change_of_ranks(workers, root, tmp_path):
    script = Script(partial(make.litdata, root, BATCH, workers), epochs=1, describe=ids_in)
    first = on_ranks(2, lambda: script.run(save=saver(tmp_path, (0, 2))))
    second = alone(script.run, tmp_path / "(0, 2)", (0, 2), saver(tmp_path, (0, 5)))
    assert alone(script.run, tmp_path / "(0, 5)", (0, 5), saver(tmp_path, (0, 8))) == second[3:]
    assert alone(script.run, tmp_path / "(0, 8)", (0, 8)) == second[6:]
    seen = Counter(sample for log in (first[0][:2], first[1][:2], second) for entry in log for sample in entry[1])
    assert seen == Counter(range(SIZE))


def test_a_combined_litdata_dataset_keeps_its_workers_draws(root, tmp_path):
    def noisy(sample):
        return {"id": sample["id"] + torch.rand(()).item()}

    check(Script(partial(make.litdata_combined, root, BATCH, 2, transform=noisy), epochs=1), tmp_path, (0, 25))


def test_a_loop_may_run_on_after_a_load(root, tmp_path):
    def run():
        accelerator, loader = script_for("nodes", root).start()
        for step, _ in enumerate(loader, 1):
            if step == 32:
                accelerator.save_state(tmp_path)
                accelerator.load_state(tmp_path)
        return step, len(list(loader))

    assert alone(run) == (33, 1)


def test_passes_of_one_batch_do_not_pile_up():
    def run():
        reads = []
        build = partial(make.nodes, 4, 4, 0, lambda index: reads.append(index) or index)
        first, second = make_accelerator(stateful=True).prepare(build(), build())
        for _ in range(100):
            list(first)
        second.load_state_dict(first.state_dict())
        reads.clear()
        return plain(list(second)), len(reads) // 4, plain(list(first))

    resumed, batches_read, went_on = alone(run)
    assert resumed == went_on
    assert batches_read <= 10


MIXES = {
    "all": {},
    "weighted": {"iterate_over_all": False, "weights": [0.7, 0.3]},
    "per stream": {"batching_method": "per_stream"},
}


@pytest.mark.parametrize(("world", "workers"), [(1, 0), (2, 2)])
@pytest.mark.parametrize("mix", MIXES)
def test_a_combined_litdata_dataset_seeks(mix, world, workers, root, tmp_path, monkeypatch):
    from litdata import StreamingDataset

    @wraps(read := StreamingDataset.__getitem__)
    def counted(self, index):
        with (tmp_path / "reads").open("a") as reads:
            reads.write(".")
        return read(self, index)

    monkeypatch.setattr(StreamingDataset, "__getitem__", counted)
    loader = partial(make.litdata_combined, root, 1 + (mix == "per stream"), workers, mix=MIXES[mix])
    script = Script(loader, world, epochs=1, describe=ids_in)
    steps = len(on_ranks(world, script.run)[0])
    whole = check(script, tmp_path, (0, 25), (0, steps - 1))
    everything = sum(len(entry[1]) for log in whole for entry in log)

    def resume():
        with messages() as heard:
            script.run(tmp_path / "(0, 25)", (0, 25))
        return heard

    (tmp_path / "reads").unlink()
    assert on_ranks(world, resume)[0][-1].endswith("seeks straight there.")
    assert len((tmp_path / "reads").read_text()) <= everything - 16 * world


@pytest.mark.parametrize(
    ("trains", "style", "epoch_numbers", "cut"),
    [
        (True, "stateful", "go on", (1, 4)),
        (True, "stateful", "restart", (1, 2)),
        (True, "skip", "restart", (1, 3)),
        (True, "skip", None, (1, 4)),
        (False, "stateful", "go on", (1, 3)),
        (False, "skip", "restart", (1, 3)),
    ],
)
def test_energon_goes_on_whatever_the_next_pass_is_called(trains, style, epoch_numbers, cut, root, tmp_path):
    cap = 4

    def run(resumes):
        accelerator = make_accelerator(style == "stateful")
        model = accelerator.prepare(torch.nn.Linear(1, 1))
        loader = accelerator.prepare(make.energon(root, BATCH, 0, checkpoint_every_sec=0))
        first_epoch, done = divmod(cut[0] * cap + cut[1], cap) if resumes else (0, 0)
        if resumes:
            accelerator.load_state(tmp_path)
        log = []
        for epoch in range(first_epoch, 4):
            if epoch_numbers:
                loader.set_epoch(epoch if epoch_numbers == "go on" else epoch - first_epoch)
            active = accelerator.skip_first_batches(loader, done) if done and style == "skip" else loader
            for step, batch in enumerate(active, done + 1):
                if trains:
                    accelerator.backward(model(torch.ones(1, 1)).sum())
                log.append(((epoch, step), ids_in(batch)))
                if (epoch, step) == cut:
                    accelerator.save_state(tmp_path)
                if step == cap:
                    break
            done = 0
        return log

    whole = alone(run, False)
    rest, told = alone(warnings_in, run, True)
    assert rest == [entry for entry in whole if entry[0] > cut]
    assert told == []


def test_energon_tells_of_a_skip_that_drops_batches_in_a_new_pass(root, tmp_path):
    def run(resumes):
        accelerator = make_accelerator()
        model = accelerator.prepare(torch.nn.Linear(1, 1))
        loader = accelerator.prepare(make.energon(root, BATCH, 0, checkpoint_every_sec=0))
        if resumes:
            accelerator.load_state(tmp_path)
            loader.set_epoch(1)
            loader = accelerator.skip_first_batches(loader, 7)
        for step, _ in enumerate(islice(loader, 2), 1):
            accelerator.backward(model(torch.ones(1, 1)).sum())
            if step == 2 and not resumes:
                accelerator.save_state(tmp_path)

    alone(run, False)
    _, (told,) = alone(warnings_in, run, True)
    assert "samples are lost" in told
