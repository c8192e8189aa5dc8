"""Loaders that shard themselves."""

import itertools
import json
from functools import partial

import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader, IterableDataset

from accelerate_dl_patch import LoaderAdapter, already_sharded, register_adapter
from tests.support import library_data as make
from tests.support.docs import run_samples
from tests.support.harness import Script, alone, make_accelerator, messages, on_ranks, outcome, rank
from tests.support.libraries import BATCH, SIZE, cases, in_turn, needs_libraries, saver
from tests.support.library_data import ids_in
from tests.support.paths import ROOT

pytestmark = needs_libraries

LOADERS = {
    "energon": make.energon,
    "energon, plain": partial(make.energon, savable=False),
    "energon, dispatched": partial(make.energon, single_rank=True),
    "mosaic": make.mosaic,
    "mosaic, plain": partial(make.mosaic, own_loader=False),
    "litdata": make.litdata,
    "litdata, plain": partial(make.litdata, own_loader=False),
    "webloader": make.webdataset,
    "webdataset": partial(make.webdataset, own_loader=False),
    "nodes": lambda root, batch, workers: make.nodes(SIZE, batch, workers),
}
REPLAYED = {"energon, plain"}


def with_and_without_workers():
    for name in LOADERS:
        marks = [in_turn] if "mosaic" in name else []
        is_variant = "," in name
        yield pytest.param(name, 0, marks=marks)
        yield pytest.param(name, 2, marks=[*marks, pytest.mark.thorough] if is_variant else marks)


@pytest.mark.parametrize(("name", "workers"), list(with_and_without_workers()))
def test_every_sample_once_and_an_exact_resume(name, workers, root, tmp_path):
    options = {"dispatch_batches": True} if "dispatched" in name else {}
    style = "skip" if workers else "stateful"
    script = Script(partial(LOADERS[name], root, BATCH, workers), 2, style, options, describe=ids_in)
    cuts = [(0, 5), (0, 12), (1, 11)]
    whole = on_ranks(2, lambda: script.run(save=saver(tmp_path, *cuts)))
    for epoch in range(3):
        assert sorted(i for log in whole for cut, ids, _, _ in log if cut[0] == epoch for i in ids) == list(range(SIZE))
    assert all([cut for cut, _, last, _ in log if last] == [(0, 12), (1, 12), (2, 12)] for log in whole)

    def resume(cut):
        with messages() as heard:
            return script.run(tmp_path / str(cut), cut, saver(tmp_path, (0, 8))), heard

    for cut in [*cuts, (0, 8)]:  # The last is saved by the first resume.
        results = on_ranks(2, resume, cut)
        wanted = [[entry for entry in log if entry[0] > cut] for log in whole]
        assert [[entry[:3] for entry in log] for log, _ in results] == [
            [entry[:3] for entry in log] for log in wanted
        ], cut
        assert [log for log, _ in results] == wanted, cut
        assert not any("differs" in line for line in results[0][1])
        if cut[1] < 12:
            assert ("replayed" if name in REPLAYED else "seeks") in results[0][1][-1]


@pytest.mark.parametrize("name", cases(name for name in LOADERS if "dispatched" not in name))
def test_it_yields_what_it_would_natively(name, root):
    def run(prepare):
        accelerator = make_accelerator()
        native = LOADERS[name](root, BATCH, 2)
        loader = accelerator.prepare(native) if prepare else native
        assert isinstance(loader, type(native))
        assert (loader is not native) == prepare
        return [[ids_in(batch) for batch in loader] for _ in range(2)]

    assert on_ranks(2, run, True) == on_ranks(2, run, False, patched=False)


def test_the_loaders_own_methods_stay_reachable(root):
    loader = partial(make.energon, root, BATCH, 0)
    assert alone(lambda: make_accelerator().prepare(loader()).config()["type"]) == "SavableDataLoader"


def test_unequal_shards_end_together(root):
    def run():
        accelerator = make_accelerator()
        loader = accelerator.prepare(make.webdataset(root, 5, 0))
        return [sample for batch in loader for sample in accelerator.gather_for_metrics(batch["id"]).tolist()]

    assert sorted(on_ranks(4, run)[0]) == list(range(SIZE))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_endless_energon_loader_loses_nothing_between_loops(workers, root, tmp_path):
    def run(prepare, first_round=0):
        accelerator, seen = make_accelerator(prepare), []
        native = make.energon(root, BATCH, workers, endless=True)
        loader = accelerator.prepare(native) if prepare else native
        if first_round:
            accelerator.load_state(tmp_path)
        for number in range(first_round, 3):
            if prepare:
                loader.set_epoch(number)
            seen.append([ids_in(batch) for batch in itertools.islice(loader, 30)])
            if prepare and number == 1:
                accelerator.save_state(tmp_path)
        return seen

    native = on_ranks(2, run, False, patched=False)
    assert on_ranks(2, run, True) == native
    assert on_ranks(2, run, True, 2) == [rounds[2:] for rounds in native]


@pytest.mark.parametrize("name", cases(["mosaic", "litdata", "energon", "nodes"]))
def test_another_world_size_follows_the_library_or_is_refused(name, root, tmp_path):
    script = Script(partial(LOADERS[name], root, BATCH, 0), epochs=1, describe=ids_in)
    before = [log[:4] for log in on_ranks(2, lambda: script.run(save=saver(tmp_path, (0, 4))))]
    if name in ("energon", "nodes"):
        assert all(
            "world size was 2 and is 4" in error for error in on_ranks(4, outcome, script.run, tmp_path / "(0, 4)")
        )
    else:
        after = on_ranks(4, script.run, tmp_path / "(0, 4)", (0, 4))
        assert sorted(sample for log in before + after for entry in log for sample in entry[1]) == list(range(SIZE))


def rebatched(root, batch, workers):
    return make.webdataset(root, None, workers).batched(batch)


@pytest.mark.parametrize(
    ("build", "changed", "named"),
    [
        (make.energon, (2, 0), "batch sizes [3] became [2]"),
        (LOADERS["energon, plain"], (2, 0), "batch sizes [3] became [2]"),
        (LOADERS["nodes"], (2, 0), "batch sizes [3] became [2]"),
        (rebatched, (3, 2), "workers [0] became [2]"),
        (rebatched, (2, 0), "batch sizes [None, 3] became [None, 2]"),
    ],
)
def test_a_change_inside_the_pipeline_is_refused_in_mid_epoch(build, changed, named, root, tmp_path):
    before, after = (Script(partial(build, root, *each), epochs=1, describe=ids_in) for each in ((BATCH, 0), changed))
    alone(lambda: before.run(save=saver(tmp_path, (0, 4))))
    assert named in alone(outcome, after.run, tmp_path / "(0, 4)", (0, 4))


def test_a_pipeline_may_change_between_epochs(root, tmp_path):
    before, after = (Script(partial(make.webdataset, root, batch, 0), epochs=2, describe=ids_in) for batch in (3, 4))
    alone(lambda: before.run(save=saver(tmp_path, (0, 24))))
    rest = alone(after.run, tmp_path / "(0, 24)", (1, 0))
    assert [sample for _, ids, _, _ in rest for sample in ids] == list(range(SIZE))


def test_a_loader_without_a_length_is_true():
    assert alone(lambda: bool(make_accelerator().prepare(make.nodes(SIZE, BATCH, 0))))


@pytest.mark.parametrize(("mix", "copies"), [("RandomMix", 2), ("RoundRobin", 70), ("chain", 2)])
def test_a_mix_of_webdatasets_is_not_split_again(mix, copies, root, tmp_path):
    import webdataset as wds

    def loader():
        parts = [make.webdataset(root, BATCH, 0, own_loader=False).dataset for _ in range(copies)]
        return DataLoader(ChainDataset(parts) if mix == "chain" else getattr(wds, mix)(parts, longest=True), 6 * copies)

    script = Script(loader, 2, epochs=1, describe=ids_in)
    whole = on_ranks(2, lambda: script.run(save=saver(tmp_path, (0, 2))))
    assert sorted(i for log in whole for _, ids, _, _ in log for i in ids) == sorted(list(range(SIZE)) * copies)
    assert on_ranks(2, script.run, tmp_path / "(0, 2)", (0, 2)) == [log[2:] for log in whole]


class Around(IterableDataset):
    def __init__(self, inner):
        self.notes, self.sources = [{"row": row} for row in range(600)], [inner]

    def __iter__(self):
        return iter(self.sources[0])


@pytest.mark.parametrize("name", cases(["webdataset"]))
def test_a_stream_around_a_split_webdataset_is_left_alone(name, root):
    def run():
        accelerator = make_accelerator()
        loader = DataLoader(Around(LOADERS[name](root, BATCH, 0).dataset), BATCH)
        return [i for batch in accelerator.prepare(loader) for i in ids_in(batch)]

    mine, theirs = on_ranks(2, run)
    assert sorted(mine + theirs) == list(range(SIZE))


@pytest.mark.parametrize("own_loader", [False, True])
def test_a_webdataset_with_other_shards_on_each_rank_is_left_alone(own_loader, root):
    import webdataset as wds

    def run():
        accelerator = make_accelerator()
        loader = make.webdataset(root, BATCH, 0, own_loader=own_loader)
        dataset = loader.pipeline[0].dataset if own_loader else loader.dataset
        dataset.pipeline.remove(wds.split_by_node)
        dataset.pipeline[0].urls = dataset.pipeline[0].urls[accelerator.process_index :: 2]
        return [i for batch in accelerator.prepare(loader) for i in ids_in(batch)]

    mine, theirs = on_ranks(2, run)
    assert sorted(mine + theirs) == list(range(SIZE))


@pytest.mark.parametrize("name", cases(["mosaic", "litdata"]))
def test_a_stream_around_their_datasets_is_warned_about_and_can_be_declared(name, root):
    def run():
        accelerator = make_accelerator()
        loader = DataLoader(Around(LOADERS[name](root, BATCH, 0).dataset), BATCH)
        with messages() as heard:
            accelerator.prepare(loader)
        return heard, [i for batch in accelerator.prepare(already_sharded(loader)) for i in ids_in(batch)]

    (heard, mine), (_, theirs) = on_ranks(2, run)
    assert "gives each rank only its own part" in heard[0]
    assert sorted(mine + theirs) == list(range(SIZE))


def as_tokens(rows):
    labels = torch.tensor([[row["id"] % 64] for row in rows])
    return {"input_ids": labels, "labels": labels}


@pytest.mark.parametrize("name", cases(["mosaic", "litdata"]))
def test_trainer_resumes_their_datasets(name, root, tmp_path):
    from tests.support.trainer import make_trainer

    def run(resume):
        options = {"per_device_train_batch_size": BATCH, "max_steps": 20, "dataloader_num_workers": 2}
        trainer = make_trainer(tmp_path, list, **options)
        trainer.train_dataset, trainer.data_collator = LOADERS[name](root, BATCH, 2).dataset, as_tokens
        trainer.train(resume_from_checkpoint=resume)
        return [weight.tolist() for weight in trainer.model.parameters()]

    whole = on_ranks(2, run, None)
    for step in (12, 15):
        assert on_ranks(2, run, str(tmp_path / f"checkpoint-{step}")) == whole


class Ticker:
    """A library that the patch has never heard of."""

    def __init__(self):
        self.next, self.states = 0, 0

    def __iter__(self):
        while self.next < 100:
            self.next += 1
            yield {"id": torch.tensor([2 * self.next + rank()])}
        self.next = 0


def test_anyone_can_register_a_library(tmp_path):
    def run(*resume):
        @register_adapter
        class TickerAdapter(LoaderAdapter):
            @classmethod
            def matches(cls, loader):
                return isinstance(loader, Ticker)

            def has_state(self):
                return True

            def state(self, batches):
                self.loader.states += 1
                return json.dumps(self.loader.next)

            def restore(self, state):
                self.loader.next = json.loads(state)

        ticker = Ticker()
        return Script(lambda: ticker, epochs=1, describe=ids_in).run(
            *resume, save=saver(tmp_path, (0, 70))
        ), ticker.states

    whole = on_ranks(2, run)
    assert [states for _, states in whole] == [4, 4]
    assert [log for log, _ in on_ranks(2, run, tmp_path / "(0, 70)", (0, 70))] == [log[70:] for log, _ in whole]


@in_turn
def test_the_recipes_in_the_docs_run(root):
    def run():
        loaders = run_samples(ROOT / "docs" / "reference" / "libraries.md", root)[1:]
        return [(next(iter(loader)) is not None, loader.state_dict()["step"]) for loader in loaders]

    assert alone(run, patched=False) == [(True, 1)] * 6
