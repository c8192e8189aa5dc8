"""A prepared loader reads nothing until it is iterated, and can be pickled."""

import pickle

import pytest
from torch.utils.data import DataLoader

from tests.support.data import Numbers, Stream, reads
from tests.support.harness import alone, make_accelerator
from tests.support.loaders import ALL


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
