"""The fixtures behind `needs_libraries`."""

import pytest

from tests.support import library_data
from tests.support.harness import alone
from tests.support.libraries import SIZE

LIBRARIES = ("megatron.energon", "streaming", "litdata", "webdataset", "torchdata.nodes")


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    for library in LIBRARIES:
        pytest.importorskip(library)  # here, so that the forked ranks have them already
    folder = tmp_path_factory.mktemp("libraries")
    alone(library_data.write_all, folder, SIZE, patched=False)
    return folder


@pytest.fixture
def forget_killed_ranks(request, root):
    yield
    from streaming.base.util import clean_stale_shared_memory

    if request.node.get_closest_marker("xdist_group"):
        alone(clean_stale_shared_memory, patched=False)
