import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
from torch.utils.data import DataLoader

from accelerate_dl_patch import FeistelSampler, verify
from accelerate_dl_patch.cli import main
from accelerate_dl_patch.settings import settings

from .data import Numbers, StatefulStream, Stream
from .format_cases import CUT, FIXTURES
from .harness import Script, alone, on_ranks
from .loaders import ALL

ROOT = Path(__file__).parent.parent


def command(*arguments, cwd):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True, timeout=200
    )


class CountsLate(StatefulStream):
    def __iter__(self):
        for sample in self.ids[self.done :]:
            yield sample
            self.done += 1
        self.done = 0


class ForgetsItsBuffer(StatefulStream):
    def __iter__(self):
        buffer = []
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) == 5:
                yield buffer.pop(random.randrange(5))
        yield from buffer


class Unseeded(Numbers):
    def __getitem__(self, index):
        return {"id": index, "crop": np.random.default_rng().random()}


class CannotLoad(StatefulStream):
    def load_state_dict(self, state):
        raise NotImplementedError("not written yet")


def test_verify_passes_a_sound_loader_and_fails_it_in_stock():
    report = verify(ALL["augmented"], ranks=2)
    assert (report.exact, report.method, report.first_difference, report.advice) == (True, "sought", None, [])
    assert report.resumed_after == [3, 4, 24]
    assert report.state_bytes > 0 < report.seconds
    stock = verify(ALL["augmented"], ranks=2, stock=True)
    assert not stock
    assert "apply()" in str(stock)


def test_verify_says_how_to_avoid_a_replay():
    report = verify(lambda: DataLoader(Stream(200), 2))
    assert (report.exact, report.method) == (True, "replayed")
    assert "state_dict()" in report.advice[0]


@pytest.mark.parametrize(
    ("dataset", "field", "advice"),
    [
        (CountsLate(200), "batch", "count a sample before yielding"),
        (ForgetsItsBuffer(200), "batch", "must hold its buffers"),
        (Unseeded(200), "batch['crop']", "unseeded"),
    ],
    ids=["late", "buffer", "unseeded"],
)
def test_verify_finds_the_first_difference(dataset, field, advice):
    report = verify(lambda: DataLoader(type(dataset)(200), 2))
    assert report.first_difference == {"resumed_after": 3, "batch": 4, "rank": 0, "field": field}
    assert not report
    assert advice in str(report)


def test_verify_reports_a_crash():
    report = verify(lambda: DataLoader(CannotLoad(200), 2), ranks=2)
    assert not report
    assert "not written yet" in report.error


def split_stream():
    rows = datasets.Dataset.from_dict({"id": range(60)})
    return DataLoader(rows.to_iterable_dataset(6).shuffle(seed=0, buffer_size=4), 2)


def test_verify_resumes_a_split_stream_on_more_ranks():
    report = verify(split_stream, ranks=2, resume_ranks=3, steps=6)
    assert (report.exact, report.samples, report.lost, report.repeated) == (True, 60, 0, 0), str(report)
    assert report.resumed_after == [1, 3]


def test_verify_counts_the_samples_that_a_resize_loses():
    report = verify(lambda: DataLoader(ForgetsItsBuffer(40), 2), ranks=1, resume_ranks=2, steps=6)
    assert (report.exact, report.samples) == (False, 40), str(report)
    assert report.lost - report.repeated == 4  # what the buffer held
    assert "must hold its buffers" in str(report)


def test_a_resize_is_not_failed_for_random_transforms_or_drop_last():
    def make_loader():
        return DataLoader(Unseeded(41), 3, sampler=FeistelSampler(41), drop_last=True)

    report = verify(make_loader, ranks=2, resume_ranks=1, steps=6)
    assert report.exact, str(report)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["verify", "tests.loaders"], "MODULE:FUNCTION"),
        (["verify", "nowhere:loader"], "Cannot import"),
        (["verify", "tests.loaders:sampled"], "takes no argument"),
        (["verify", "tests.loaders:seeded", "--ranks", "0"], "at least 1 rank"),
        (["verify", "tests.loaders:seeded", "--resume-ranks", "0"], "at least 1 rank"),
        (["verify-script", __file__], "--resume-args"),
        (["verify-script", "--resume-args", "--resume", "nowhere.py"], "no script"),
        (["verify-script", "--resume-args", "'unclosed", __file__], "cannot be split"),
        (["verify-script", "--resume-args", "", "--steps", "0", __file__], "must be positive"),
        (["verify-script", "--resume-args", "", "sh", __file__], "is a command"),
        (["run", "-m", "nowhere"], "no module"),
        (["inspect", "nowhere"], "not a folder"),
        (["run"], "needs a script"),
        (["run", "nowhere.py"], "no script"),
    ],
)
def test_wrong_usage_exits_with_2(arguments, said, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert said in capsys.readouterr().err


def test_a_target_that_returns_no_loader_is_wrong_usage():
    with pytest.raises(ValueError, match="returned a list"):
        verify(lambda: [1])


def test_verify_from_a_shell_finds_an_order_that_depends_on_string_hashes(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from torch.utils.data import DataLoader\n"
        "def loader():\n"
        "    return DataLoader(list({str(number) for number in range(200)}), 2)\n"
    )
    result = command("-m", "accelerate_dl_patch", "verify", "mine:loader", "--json", cwd=tmp_path)
    assert result.returncode == 1, result.stderr
    assert json.loads(result.stdout)["first_difference"]["batch"] == 4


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


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        ("--stateful", "", (True, False, "raise")),
        ("--trust-checkpoint --on-mismatch restart", "", (False, True, "restart")),
        ("", "--stateful --trust-checkpoint", (False, False, "raise")),
    ],
)
def test_run_takes_only_the_options_before_the_program(ours, theirs, options, tmp_path):
    script = tmp_path / "empty.py"
    script.touch()

    def run():
        main(["run", *ours.split(), str(script), *theirs.split()])
        return (settings.stateful, settings.trust_checkpoint, settings.on_mismatch), sys.argv[1:]

    assert alone(run, patched=False) == (options, theirs.split())


@pytest.mark.parametrize(
    "launch",
    [
        "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 -m accelerate_dl_patch run theirs.py",
        "-m accelerate.commands.launch --cpu -m accelerate_dl_patch run -m theirs",
    ],
    ids=["torchrun, script", "accelerate launch, module"],
)
def test_run_patches_unchanged_code(launch, tmp_path):
    (tmp_path / "theirs.py").write_text(
        "import sys, accelerate, torch\n"
        "loader = accelerate.Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(range(4)))\n"
        "sys.stdout.write(f'{__name__} {type(loader).__module__} {sys.argv[1:]}\\n')\n"
    )
    result = command(*launch.split(), "--lr", "3", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("__main__ accelerate_dl_patch.loaders.shard ['--lr', '3']") == 1 + ("nproc" in launch)
