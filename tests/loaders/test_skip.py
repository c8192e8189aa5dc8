"""`skip_first_batches`, and what a resume reads."""

from itertools import islice

import pytest
from torch.utils.data import (
    DataLoader,
)

from tests.support.data import Numbers, StatefulIteratorStream, StatefulStream, Stream, reads
from tests.support.harness import (
    Script,
    alone,
    make_accelerator,
    messages,
    on_ranks,
    outcome,
    plain,
)
from tests.support.loaders import ALL


def test_two_skips_over_map_style_data_add_up():
    def run():
        accelerator = make_accelerator()
        loader = accelerator.prepare(DataLoader(range(9)))
        skipped = accelerator.skip_first_batches(accelerator.skip_first_batches(loader, 2), 3)
        return len(skipped), [batch.item() for batch in skipped]

    assert alone(run) == alone(run, patched=False) == (4, [5, 6, 7, 8])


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
