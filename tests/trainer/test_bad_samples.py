"""`skip_errors` under Trainer."""

import pytest
from torch.utils.data import Dataset

import accelerate_dl_patch
from tests.support.harness import on_ranks
from tests.support.trainer import stream, train

pytestmark = pytest.mark.matrix

SIZE, BAD = 44, {5, 12, 13, 30}


def checked(row):
    if row["tokens"][0] in BAD:
        raise OSError("cannot identify image file")
    return row


class Table(Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return checked({"tokens": [index, 1]})


@pytest.mark.parametrize("data", [Table, lambda: stream(SIZE).map(checked)], ids=["map-style", "stream"])
def test_it_trains_on_every_good_sample_and_resumes_to_the_same_weights(data, tmp_path):
    def run(resume=None):
        accelerate_dl_patch.apply(skip_errors=len(BAD))
        return train(tmp_path, data, resume, max_steps=11, save_steps=4, dataloader_num_workers=1)

    whole = on_ranks(2, run)
    assert {each for result in whole for each in result["seen"]} == set(range(SIZE)) - BAD
    assert on_ranks(2, run, tmp_path / "checkpoint-4")[0]["weights"] == whole[0]["weights"]
