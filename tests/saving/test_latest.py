"""Finding the latest complete checkpoint."""

import os
import signal
from pathlib import Path

import pytest
from accelerate.utils import ProjectConfiguration
from torch.utils.data import DataLoader

from accelerate_dl_patch import RankError, latest_checkpoint
from tests.support.harness import (
    alone,
    make_accelerator,
    on_ranks,
    outcome,
    rank,
    warnings_in,
)
from tests.support.saves import rewrite

pytestmark = pytest.mark.matrix


def test_a_kill_during_a_save_leaves_the_last_checkpoint_to_load(tmp_path):
    class DiesWhenSaved:
        armed = False

        def state_dict(self):
            return os.kill(os.getpid(), signal.SIGKILL) if self.armed and rank() == 1 else {}

        def load_state_dict(self, state):
            pass

    def run(resume):
        project = ProjectConfiguration(
            str(tmp_path), automatic_checkpoint_naming=True, total_limit=1, iteration=int(resume)
        )
        accelerator, bomb = make_accelerator(True, project_config=project), DiesWhenSaved()
        loader = accelerator.prepare(DataLoader(range(20)))
        accelerator.register_for_checkpointing(bomb)
        if resume:
            assert "never finished" in outcome(accelerator.load_state, tmp_path / "checkpoints" / "checkpoint_1")
            accelerator.load_state(None)
        for step, batch in enumerate(loader):
            bomb.armed = step == 1
            accelerator.save_state()
            if resume:
                accelerator.wait_for_everyone()
                return batch.item()

    with pytest.raises(RankError):
        on_ranks(2, run, False)
    assert on_ranks(2, run, True) == [2, 3]
    assert os.listdir(tmp_path / "checkpoints") == ["checkpoint_1"]


def test_the_latest_checkpoint_may_be_stocks_under_any_name(tmp_path):
    def save():
        for name in ("iter_9", "iter_10"):
            make_accelerator().save_state(tmp_path / name)

    alone(save, patched=False)
    (tmp_path / "samples_11").mkdir()
    assert alone(latest_checkpoint, tmp_path) == str(tmp_path / "iter_10")


def saved_under(folder, *names):
    accelerator = make_accelerator()
    accelerator.prepare(DataLoader(range(8)))
    for name in names:
        accelerator.save_state(folder / name)


@pytest.mark.parametrize(
    ("names", "patched"),
    [
        (["epoch_9_step_900", "epoch_11_step_1100"], True),
        (["epoch_9_step_900", "epoch_11_step_1100"], False),
        (["loss_0.9_step_9", "loss_0.2_step_10"], True),
        (["step_900", "epoch_2"], True),
    ],
)
def test_the_latest_checkpoint_does_not_depend_on_the_order_of_a_download(names, patched, tmp_path):
    alone(saved_under, tmp_path, *names, patched=patched)
    for age, name in enumerate(names):
        os.utime(tmp_path / name, (2e9 - age,) * 2)
    assert alone(latest_checkpoint, tmp_path) == str(tmp_path / names[-1])


def test_finding_the_latest_checkpoint_lists_each_folder_once(tmp_path):
    def run():
        listed, listdir = [], os.listdir
        os.listdir = lambda path: (listed.append(path), listdir(path))[1]
        return latest_checkpoint(tmp_path), len(listed)

    alone(saved_under, tmp_path, *(f"epoch_{step}_step_{step}" for step in range(40)))
    found, listings = alone(run)
    assert found.endswith("epoch_39_step_39")
    assert listings < 50


@pytest.mark.parametrize("fault", ["unreadable", "deep record", "deep trainer state", "wrong types"])
def test_a_folder_that_cannot_be_read_is_passed_over(fault, tmp_path):
    def run():
        listdir = os.listdir

        def as_another_user(path):
            if Path(path).name in ("step-2", "theirs-7"):
                raise PermissionError(13, "Permission denied")
            return listdir(path)

        if fault == "unreadable":
            os.listdir = as_another_user
        return warnings_in(latest_checkpoint, tmp_path)

    alone(saved_under, tmp_path, "step-1", "step-2")
    (tmp_path / "theirs-7").mkdir()
    record = tmp_path / "step-2" / "dl_complete_rank0.json"
    if fault == "deep record":
        record.write_text("[" * 200_000)
    elif fault == "deep trainer state":
        (tmp_path / "step-2" / "rng_state.pth").touch()
        (tmp_path / "step-2" / "trainer_state.json").write_text("[" * 200_000)
    elif fault == "wrong types":
        rewrite(record, lambda text: text.replace(b'"processes": 1', b'"processes": 1e99'))
    found, (warning,) = alone(run)
    assert found == str(tmp_path / "step-1")
    assert "step-2 was never finished or cannot be read" in warning
