"""A loader inside the state that `torch.distributed.checkpoint` saves."""

import pickle

import datasets
import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

from tests.support.data import Numbers
from tests.support.harness import alone, make_accelerator, messages, needs_accelerate, on_ranks, plain, rank

# torch.distributed.checkpoint


def shuffled():
    return DataLoader(Numbers(48), 2, shuffle=True, generator=torch.Generator().manual_seed(3))


def split_stream():
    rows = datasets.Dataset.from_dict({"id": range(48)}).to_iterable_dataset(6)
    return DataLoader(rows.shuffle(seed=1, buffer_size=4), 2)


class Application:
    """A `Stateful` of the script's own."""

    def __init__(self, loader):
        self.loader = loader

    def state_dict(self):
        return {"weight": torch.ones(2), "data": [{"train": self.loader.state_dict()}]}

    def load_state_dict(self, state):
        self.loader.load_state_dict(state["data"][0]["train"])


class PickledByRank(Application):
    """Keeps the ranks' states apart by itself."""

    def state_dict(self):
        return {f"rank{rank()}": pickle.dumps(self.loader.state_dict())}

    def load_state_dict(self, state):
        self.loader.load_state_dict(pickle.loads(state[f"rank{rank()}"]))


TREES = {
    "top": lambda loader: {"loader": loader},
    "nested": lambda loader: {"data": {"loader": loader}},
    "wrapped": lambda loader: {"app": Application(loader)},
    "pickled": lambda loader: {"app": PickledByRank(loader)},
}


def prepared(make_loader, dispatch=False):
    accelerator = make_accelerator(stateful=True, dispatch_batches=dispatch)
    set_seed(0)
    return accelerator.prepare(make_loader())


def save_in_mid_epoch(loader, save):
    """The batches before the save, and those after it."""
    batches = iter(loader)
    before = [plain(next(batches)) for _ in range(3)]
    save()
    return before, [plain(batch) for batch in batches]


@pytest.mark.parametrize(("make_loader", "dispatch"), [(shuffled, False), (split_stream, False), (split_stream, True)])
def test_dcp_resumes_wherever_the_loader_is_in_the_tree(make_loader, dispatch, tmp_path):
    def save():
        loader = prepared(make_loader, dispatch)
        pending = []

        def save_all():
            for name, tree in TREES.items():
                dcp.save(tree(loader), checkpoint_id=tmp_path / name)
            group = torch.distributed.new_group()
            pending.append(dcp.async_save({"loader": loader}, checkpoint_id=tmp_path / "async", process_group=group))

        _, after = save_in_mid_epoch(loader, save_all)
        pending[0].result()
        return after

    def load():
        rests = []
        for name, tree in (TREES | {"async": TREES["top"]}).items():
            loader = prepared(make_loader, dispatch)
            dcp.load(tree(loader), checkpoint_id=tmp_path / name)
            rests.append([plain(batch) for batch in loader])
        loader = prepared(make_loader, dispatch)
        state = loader.state_dict()
        dcp.load({"loader": state}, checkpoint_id=tmp_path / "top")
        loader.load_state_dict(state)
        return [*rests, [plain(batch) for batch in loader]]

    for after, rests in zip(on_ranks(2, save), on_ranks(2, load), strict=True):
        assert len(after) == 9
        assert rests == [after] * 6


@needs_accelerate("1.12")
@pytest.mark.parametrize(
    ("make_loader", "worlds"), [(shuffled, (2, 3)), (split_stream, (2, 3)), (split_stream, (2, 1))]
)
def test_dcp_finishes_the_epoch_on_another_world_size(make_loader, worlds, tmp_path):
    def save():
        loader = prepared(make_loader)
        return save_in_mid_epoch(loader, lambda: dcp.save({"loader": loader}, checkpoint_id=tmp_path))[0]

    def load():
        loader = prepared(make_loader)
        dcp.load({"loader": loader}, checkpoint_id=tmp_path)
        return [plain(batch) for batch in loader]

    ranks = on_ranks(worlds[0], save) + on_ranks(worlds[1], load)
    assert sorted(sample for batches in ranks for (ids,) in batches for sample in ids) == list(range(48))


@needs_accelerate("1.0")
def test_dcp_says_what_a_checkpoint_lacks(tmp_path):
    def in_order():
        return DataLoader(Numbers(12), 2)

    def save_on_stock():
        loader = prepared(in_order)
        return save_in_mid_epoch(loader, lambda: dcp.save({"loader": loader}, checkpoint_id=tmp_path))[1]

    def load():
        loader = prepared(in_order)
        with pytest.raises(dcp.CheckpointException, match=r"Missing key.*other"):
            dcp.load({"other": loader}, checkpoint_id=tmp_path)
        with messages() as heard:
            lenient = dcp.DefaultLoadPlanner(allow_partial_load=True)
            dcp.load({"loader": loader, "other": prepared(in_order)}, checkpoint_id=tmp_path, planner=lenient)
        return [plain(batch) for batch in loader], " ".join(heard)

    after = alone(save_on_stock, patched=False)
    rest, heard = alone(load)
    assert rest == after
    assert "written without accelerate_dl_patch" in heard
    assert "no position for 'other'" in heard
