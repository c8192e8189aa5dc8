"""`inspect` on whole, old and damaged checkpoints."""

import json
import os
import shutil

import pytest

from accelerate_dl_patch.cli import main
from tests.support.format_cases import CUT
from tests.support.harness import Script, on_ranks
from tests.support.loaders import ALL
from tests.support.paths import FIXTURES


def test_inspect(tmp_path, capsys):
    script = Script(ALL["augmented"], 2)
    on_ranks(2, lambda: script.run(save=lambda accelerator, cut: cut == (1, 2) and accelerator.save_state(tmp_path)))
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    positions = json.loads(capsys.readouterr().out)["positions"]
    assert [(p["rank"], p["epoch"], p["step"], p["samples"], p["layout"]["world"]) for p in positions] == [
        (0, 1, 2, 12, 2),
        (1, 1, 2, 12, 2),
    ]
    (tmp_path / "dl_position_0_rank1.bin").unlink()
    assert main(["inspect", str(tmp_path)]) == 1
    assert "rank1.bin is missing" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["format1/indexed", "format2/indexed", "format2/split-by-file"])
def test_inspect_reads_older_formats(name, tmp_path, capsys):
    checkpoint = shutil.copytree(FIXTURES / name, tmp_path / "checkpoint")
    assert main(["inspect", str(checkpoint), "--json"]) == 0
    positions = json.loads(capsys.readouterr().out)["positions"]
    assert [(each["rank"], each["epoch"], each["step"]) for each in positions] == [(0, *CUT), (1, *CUT)]
    assert all(name.startswith(f"format{each['format']}/") for each in positions)
    (checkpoint / "dl_position_unfinished_rank1").touch()
    assert main(["inspect", str(checkpoint)]) == 1
    assert "rank 1 never finished" in capsys.readouterr().out


@pytest.fixture(scope="module")
def saved_by_main_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")

    def save(accelerator, cut):
        if cut == (0, 2) and accelerator.is_main_process:
            accelerator.save_state(folder)

    on_ranks(2, lambda: Script(ALL["sequential"], 2, epochs=1).run(save=save))
    return folder


def test_inspect_accepts_a_save_by_the_main_process_alone(saved_by_main_process, capsys):
    assert main(["inspect", str(saved_by_main_process)]) == 0
    text = capsys.readouterr().out
    assert "rank 0: epoch 0, step 2" in text
    assert "Ranks [1] have no files here" in text


@pytest.mark.parametrize(
    ("name", "kept_bytes", "said"),
    [
        ("dl_position_0_rank0.bin", 200, "rank0.bin is truncated or damaged"),
        ("dl_position_0_rank0.bin", None, "has lost its dl_position_* files"),
        ("dl_complete_rank0.json", None, "rank 0 never finished"),
        ("dl_complete_rank0.json", 20, "rank 0 never finished"),
    ],
)
def test_inspect_names_the_damage(name, kept_bytes, said, saved_by_main_process, tmp_path, capsys):
    checkpoint = shutil.copytree(saved_by_main_process, tmp_path / "checkpoint")
    if kept_bytes is None:
        (checkpoint / name).unlink()
    else:
        os.truncate(checkpoint / name, kept_bytes)
    assert main(["inspect", str(checkpoint)]) == 1
    assert said in capsys.readouterr().out


def test_inspect_needs_trainers_last_file(tmp_path, capsys):
    checkpoint = shutil.copytree(FIXTURES / "format2" / "trainer", tmp_path / "checkpoint")
    assert main(["inspect", str(checkpoint)]) == 0
    (checkpoint / "trainer_state.json").unlink()
    assert main(["inspect", str(checkpoint)]) == 1
    assert "Trainer never finished" in capsys.readouterr().out
