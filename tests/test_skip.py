"""`skip_first_batches`, the loop's clean-up, and what a resume reads."""

import pickle
from itertools import islice

import pytest
import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, SequentialSampler, Subset

from .data import Numbers, StatefulIteratorStream, StatefulStream, Stream, reads
from .harness import Script, alone, make_accelerator, messages, needs_accelerate, on_ranks, outcome, plain
from .loaders import ALL

layouts = pytest.mark.parametrize(("world", "dispatch"), [(1, None), (2, True), (2, False)])


@layouts
@pytest.mark.parametrize("name", ["drop last", "stateless", "stateful iterator"])
def test_it_starts_the_saved_epoch_at_any_step(name, world, dispatch, tmp_path):
    def run():
        script = Script(ALL[name], world, "skip", {"dispatch_batches": dispatch}, epochs=2)
        whole = script.run(save=lambda accelerator, cut: cut == (1, 2) and accelerator.save_state(tmp_path))
        whole, rests = [entry[1] for entry in whole if entry[0][0] == 1], []
        for style in ("skip", "stateful"):
            for step in [*range(len(whole) + 1), 99]:
                script.style = style
                accelerator, loader = script.start()
                accelerator.load_state(tmp_path)
                rest = [plain(batch) for batch in accelerator.skip_first_batches(loader, step)]
                rests.append((rest, whole[step:], loader.iteration))
        return rests

    for rests in on_ranks(world, run):
        assert all(rest == wanted and iteration == 2 for rest, wanted, iteration in rests)


@layouts
def test_indexed_data_loads_no_skipped_sample_and_keeps_the_order(world, dispatch):
    def epoch(skipped):
        accelerator, loader = Script(
            lambda: DataLoader(Numbers(400), 2, shuffle=True), options={"dispatch_batches": dispatch}
        ).start()
        rest = accelerator.skip_first_batches(loader, skipped)
        assert len(rest) == 200 // world - skipped
        return [batch.tolist() for batch in rest]

    whole = on_ranks(world, epoch, 0)
    reads.reset()
    assert on_ranks(world, epoch, 90) == [batches[90:] for batches in whole]
    assert reads.count == 400 - 180 * world


@layouts
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [StatefulStream, StatefulIteratorStream])
def test_what_a_stream_reads_again_does_not_grow(kind, workers, world, dispatch, tmp_path):
    script = Script(
        lambda: DataLoader(kind(10**6), 2, num_workers=workers), world, "skip", {"dispatch_batches": dispatch}
    )

    def save():
        accelerator, loader = script.start()
        batches = iter(loader)
        assert sum(1 for _ in islice(batches, 200)) == 200
        accelerator.save_state(tmp_path)
        return next(batches).tolist()

    def resume():
        accelerator, loader = script.start()
        accelerator.load_state(tmp_path)
        with messages() as heard:
            return next(iter(accelerator.skip_first_batches(loader, 200))).tolist(), heard

    wanted = on_ranks(world, save)
    reads.reset()
    results = on_ranks(world, resume)
    assert [batch for batch, _ in results] == wanted
    assert reads.count <= 32 * 2 * world
    assert results[0][1] == ["Resuming at epoch 0, step 200: the loader seeks straight there."]


def test_a_replay_is_announced_once_with_a_progress_bar(capfd):
    def run():
        accelerator = make_accelerator()
        loader = accelerator.prepare(DataLoader(Stream(20), 2))
        with messages() as heard:
            firsts = [next(iter(accelerator.skip_first_batches(loader, step))).tolist() for step in (3, 5)]
        return firsts, heard

    firsts, heard = alone(run)
    assert firsts == [[6, 7], [10, 11]]
    assert sum("load_state_dict()" in line for line in heard) == 1
    assert "step 5: replayed" in heard[-1]
    assert "Replaying" in capfd.readouterr().err


def test_a_look_at_the_first_batch_keeps_the_bookmark(tmp_path):
    def run():
        script = Script(ALL["drop last"], style="skip", epochs=1)
        whole = script.run(save=lambda accelerator, cut: cut == (0, 4) and accelerator.save_state(tmp_path))
        accelerator, loader = script.start()
        accelerator.load_state(tmp_path)
        next(iter(loader))
        return [plain(batch) for batch in accelerator.skip_first_batches(loader, 4)], [entry[1] for entry in whole[4:]]

    rest, wanted = alone(run)
    assert rest == wanted


def test_a_negative_skip_is_refused():
    def run():
        accelerator = make_accelerator()
        return outcome(accelerator.skip_first_batches, accelerator.prepare(DataLoader(range(4))), -1)

    assert "cannot be -1" in alone(run)


@pytest.mark.parametrize("leave", ["break", "exception"])
def test_a_broken_off_evaluation_does_not_hide_the_last_gradient_sync(leave):
    def run():
        accelerator = make_accelerator(gradient_accumulation_steps=4)
        model, train, evaluation = accelerator.prepare(
            torch.nn.Linear(1, 1), DataLoader(range(6)), DataLoader(range(6))
        )

        def evaluate():
            for _ in evaluation:
                if leave == "break":
                    break
                raise KeyError

        syncs = []
        for _ in train:
            outcome(evaluate)
            next(iter(train))
            with accelerator.accumulate(model):
                syncs.append(accelerator.sync_gradients)
        return syncs, accelerator.gradient_state.in_dataloader

    syncs, still_active = alone(run)
    assert syncs[-1]
    assert not still_active


def test_a_broken_off_evaluation_starts_over_after_a_resume_too(tmp_path):
    def run(resume):
        accelerator = make_accelerator(stateful=True)
        train, evaluation = accelerator.prepare(DataLoader(range(6)), DataLoader(range(6)))
        if resume:
            accelerator.load_state(tmp_path)
        for batch in train:
            seen = batch.item(), next(iter(evaluation)).item()
            accelerator.save_state(tmp_path)
            return seen

    assert [alone(run, False), alone(run, True)] == [(0, 0), (1, 0)]


class HearsEpochs:
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch


def epochs_heard(names_epochs):
    dataset = type("D", (Numbers, HearsEpochs), {})(8)
    sampler = type("S", (SequentialSampler, HearsEpochs), {})(dataset)
    batches = type("B", (BatchSampler, HearsEpochs), {})(sampler, 2, False)
    wrapped = Subset(ConcatDataset([dataset]), range(8))
    loader = make_accelerator().prepare(DataLoader(wrapped, batch_sampler=batches))
    for epoch in range(2):
        if names_epochs:
            loader.set_epoch(epoch)
        list(loader)
    return [getattr(each, "epoch", None) for each in (dataset, sampler, batches)]


def test_set_epoch_reaches_every_depth():
    assert on_ranks(2, epochs_heard, True) == [[1, 1, 1]] * 2


@needs_accelerate("1.16.0")
def test_an_epoch_that_is_only_counted_goes_as_deep_as_on_stock():
    """A script with a checkpoint of its own restarts the count, and skips through the order that it gets."""
    assert on_ranks(2, epochs_heard, False) == on_ranks(2, epochs_heard, False, patched=False)


def test_prepare_and_state_dict_start_no_worker_and_read_nothing():
    def run():
        options = {"num_workers": 2, "worker_init_fn": reads.note}
        for loader in make_accelerator(True).prepare(
            DataLoader(Numbers(8), **options), DataLoader(Stream(8), **options)
        ):
            assert loader.state_dict()["_num_yielded"] == 0
            iter(loader)

    reads.reset()
    alone(run)
    assert reads.count == 0


@pytest.mark.parametrize("name", ["generator", "stateful"])
def test_a_loader_pickles_as_itself_in_the_middle_of_a_loop(name):
    def run():
        loader = make_accelerator(True).prepare(ALL[name](num_workers=1, persistent_workers=True))
        for _ in loader:
            copy = pickle.loads(pickle.dumps(loader))
            return type(copy) is type(loader), len([batch for batch in copy])  # noqa: C416

    assert alone(run) == (True, 8)
