"""`run`: its options, and the program that it patches."""

import sys

import pytest

from accelerate_dl_patch.cli import main
from accelerate_dl_patch.settings import settings
from tests.support.commands import command
from tests.support.harness import alone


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


def test_run_takes_a_limit_of_bad_samples_and_hands_it_to_its_children(tmp_path):
    code = "import accelerate; from accelerate_dl_patch.settings import settings; print(repr(settings.skip_errors))"
    run = ["-m", "accelerate_dl_patch", "run", "--skip-errors"]
    assert command(*run, "12", sys.executable, "-c", code, cwd=tmp_path).stdout == "12\n"
    assert "it takes a number of samples" in command(*run, "many", sys.executable, cwd=tmp_path).stderr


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
