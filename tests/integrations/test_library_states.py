"""Runs that begin from a state that the library has saved, as when a job takes up the patch halfway."""

from functools import partial
from itertools import islice

import pytest

from tests.support import library_data as make
from tests.support.harness import alone, make_accelerator, messages
from tests.support.libraries import BATCH, SIZE, cases, in_turn, needs_libraries
from tests.support.library_data import ids_in

pytestmark = needs_libraries


def saved_natively(build, root, read):
    loader = build(root, BATCH)
    list(islice(loader, read))
    if hasattr(loader, "save_state_rank"):
        return loader.save_state_rank()
    return loader.state_dict() if hasattr(loader, "state_dict") else loader.dataset.state_dict(7 * BATCH, 0, BATCH)


def load(loader, state):
    if hasattr(loader, "restore_state_rank"):
        loader.restore_state_rank(state)
    else:
        (loader if hasattr(loader, "state_dict") else loader.dataset).load_state_dict(state)


LOADERS = {
    "energon": partial(make.energon, workers=0),
    "energon, workers": partial(make.energon, workers=2, checkpoint_every_sec=60),
    "mosaic": partial(make.mosaic, workers=0),
    "litdata": partial(make.litdata, workers=0),
    "litdata, workers": partial(make.litdata, workers=2),
    "litdata, plain": partial(make.litdata, workers=0, own_loader=False),
    "litdata, combined": partial(make.litdata_combined, workers=0),
    "nodes": lambda root, batch: make.nodes(SIZE, batch, 0),
}


@pytest.mark.parametrize(
    ("name", "read"),
    [
        *(pytest.param(name, 7, marks=in_turn if name == "mosaic" else ()) for name in LOADERS),  # in mid-round
        *((name, None) for name in ("energon", "litdata", "nodes")),
    ],
)
def test_a_state_that_was_loaded_before_prepare_lasts_through_checkpoints(name, read, root, tmp_path):
    build = partial(LOADERS[name], root, BATCH)

    def natively(state):
        load(loader := build(), state)
        return [ids_in(batch) for _ in range(3) for batch in loader]

    def prepared(state=None, checkpoint=None):
        accelerator, native, seen = make_accelerator(stateful=True), build(), []
        if state is not None:
            load(native, state)
        loader = accelerator.prepare(native)
        accelerator.load_state(checkpoint) if checkpoint else accelerator.save_state(tmp_path / "0")
        for _ in range(loader.iteration, 3):
            for batch in loader:
                seen.append(ids_in(batch))
                if not checkpoint and len(seen) in cuts:
                    accelerator.save_state(tmp_path / str(len(seen)))
        return seen

    state, cuts = alone(saved_natively, LOADERS[name], root, read), (0, 1, 10, 45)
    whole = alone(natively, state)
    assert alone(prepared, state) == whole
    for cut in cuts:
        assert alone(prepared, None, tmp_path / str(cut)) == whole[cut:], cut


@pytest.mark.parametrize("name", cases(["energon", "mosaic", "litdata", "litdata, plain", "nodes"]))
def test_a_loader_that_has_been_read_before_prepare_is_left_as_it_is(name, root):
    def run(prepares):
        accelerator, native = make_accelerator(), LOADERS[name](root, BATCH)
        load(native, state)
        next(iter(native))
        return [[ids_in(batch) for batch in (accelerator.prepare(native) if prepares else native)] for _ in range(3)]

    state = alone(saved_natively, LOADERS[name], root, 7)
    assert alone(run, True) == alone(run, False)


def test_energons_own_save_warns_once_the_loader_has_read_ahead(root):
    def run():
        loader = make_accelerator().prepare(make.energon(root, BATCH, 0))
        with messages() as before:
            loader.save_state_rank()
        next(iter(loader))
        with messages() as after:
            state = loader.save_state_rank()
        return before, after, type(state).__name__

    before, (warning,), kind = alone(run)
    assert (before, kind) == ([], "SavableDataLoaderState")
    assert "save_state_rank() is off by those batches" in warning
