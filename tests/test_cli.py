import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

from accelerate_dl_patch import verify
from accelerate_dl_patch.cli import main

from .data import Numbers, StatefulStream, Stream
from .harness import Script, on_ranks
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


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["verify", "tests.loaders"], "MODULE:FUNCTION"),
        (["verify", "nowhere:loader"], "Cannot import"),
        (["verify", "tests.loaders:sampled"], "takes no argument"),
        (["verify", "tests.loaders:seeded", "--ranks", "0"], "at least 1 rank"),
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
