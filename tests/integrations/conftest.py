"""The fixtures behind `needs_libraries`."""

import time
from multiprocessing.shared_memory import SharedMemory
from unittest import mock

import pytest

from tests.support import library_data
from tests.support.harness import alone
from tests.support.libraries import SIZE

LIBRARIES = ("megatron.energon", "streaming", "litdata", "webdataset", "torchdata.nodes")


def patient_shared_memory(name, create, size):
    """Mosaic's ranks race to create a block. On a busy machine, the loser may open it before it has a size."""
    for _ in range(500):
        try:
            return SharedMemory(name, create, size)
        except ValueError as error:
            if "empty file" not in str(error):
                raise
            time.sleep(0.01)
    raise TimeoutError(f"The shared memory {name} has stayed empty.")


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    for library in LIBRARIES:
        pytest.importorskip(library)  # here, so that the forked ranks have them already
    folder = tmp_path_factory.mktemp("libraries")
    alone(library_data.write_all, folder, SIZE, patched=False)
    with mock.patch("streaming.base.shared.memory.BuiltinSharedMemory", patient_shared_memory):
        yield folder


@pytest.fixture
def forget_killed_ranks(request, root):
    yield
    from streaming.base.util import clean_stale_shared_memory

    if request.node.get_closest_marker("xdist_group"):
        alone(clean_stale_shared_memory, patched=False)
