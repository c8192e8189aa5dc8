"""These tests use the real libraries. `nox -s libraries` installs them."""

import pytest

from .. import library_data
from ..harness import alone

LIBRARIES = ("megatron.energon", "streaming", "litdata", "webdataset", "torchdata.nodes")
SIZE, BATCH = 72, 3
# Mosaic's processes find each other through shared memory with fixed names, so its tests take turns.
in_turn = pytest.mark.xdist_group("mosaic")


def cases(names):
    return [pytest.param(name, marks=in_turn if "mosaic" in name else ()) for name in names]


def saver(folder, *cuts):
    return lambda accelerator, cut: cut in cuts and accelerator.save_state(folder / str(cut))


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    for library in LIBRARIES:
        pytest.importorskip(library)  # here, so that the forked ranks have them already
    folder = tmp_path_factory.mktemp("libraries")
    alone(library_data.write_all, folder, SIZE, patched=False)
    return folder


@pytest.fixture(autouse=True)
def _forget_killed_ranks(request, root):
    yield
    from streaming.base.util import clean_stale_shared_memory

    if request.node.get_closest_marker("xdist_group"):
        alone(clean_stale_shared_memory, patched=False)
