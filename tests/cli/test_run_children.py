"""`run` reaches the interpreters that a program starts, and harms none of them."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest

from tests.support.paths import ROOT

RUN = (sys.executable, "-m", "accelerate_dl_patch", "run")
ACTIVE = "The patch is active"
UNPATCHED = "WITHOUT the patch"

# It prints whose loader it got, and under which options.
TRAINING = """
import sys

def train():
    import accelerate, torch
    accelerator = accelerate.Accelerator(cpu=True)
    loaders = [accelerator.prepare(torch.utils.data.DataLoader(range(4))) for _ in range(2)]
    settings = sys.modules["accelerate_dl_patch.settings"].settings
    owner = type(loaders[0]).__module__.partition(".")[0]
    sys.stdout.write(f"{owner} {settings.stateful} {settings.trust_checkpoint} {settings.on_mismatch}\\n")

if __name__ == "__main__":
    train()
"""


@pytest.fixture
def start(tmp_path):
    """Runs a command to its end, in a folder that holds `training.py`."""
    (tmp_path / "training.py").write_text(TRAINING)

    def start(*command, path=(), status=0):
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, [*path, ROOT])),
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        }
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
        assert result.returncode == status, result.stderr
        return result

    return start


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip())
    path.chmod(0o755)


def test_torchrun_patches_every_rank_and_rank_0_says_so_once(start):
    torchrun = "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 training.py"
    result = start(*RUN, "--stateful", "--on-mismatch", "restart", *torchrun.split())
    assert result.stdout.count("accelerate_dl_patch True False restart") == 2
    assert result.stderr.count(ACTIVE) == 1
    assert "stateful=True, on_mismatch='restart'" in result.stderr


@pytest.mark.matrix
def test_a_shell_script_that_calls_accelerate_launch(start, tmp_path):
    write(tmp_path / "job.sh", '#!/bin/sh\naccelerate launch --cpu "$1"\n')
    (tmp_path / "accelerate").mkdir()  # A folder is no reason to overlook the command of the same name.
    result = start(*RUN, "--trust-checkpoint", "job.sh", "training.py")
    assert "accelerate_dl_patch False True raise" in result.stdout
    assert result.stderr.count(ACTIVE) == 1


def test_a_script_that_spawns_its_rank(start, tmp_path):
    write(
        tmp_path / "framework.py",
        """
        import multiprocessing, training
        if __name__ == "__main__":
            rank = multiprocessing.get_context("spawn").Process(target=training.train)
            rank.start()
            rank.join()
        """,
    )
    result = start(*RUN, "--stateful", "framework.py")
    assert result.stdout == "accelerate_dl_patch True False raise\n"
    assert result.stderr.count(ACTIVE) == 1


def test_a_spawned_worker_that_runs_the_script_again_says_nothing(start, tmp_path):
    write(
        tmp_path / "workers.py",
        """
        import accelerate_dl_patch, accelerate, torch
        accelerate_dl_patch.apply()
        loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="spawn")
        loader = accelerate.Accelerator(cpu=True).prepare(loader)
        if __name__ == "__main__":
            assert len(list(loader)) == 4
        """,
    )
    assert start(sys.executable, "workers.py").stderr.count(ACTIVE) == 1


def test_an_inner_run_adds_to_the_options_of_an_outer_one(start):
    outer = (*RUN, "--stateful", "--on-mismatch", "restart")
    result = start(*outer, *RUN, "--on-mismatch", "raise", "--trust-checkpoint", "--", "python", "training.py")
    assert result.stdout == "accelerate_dl_patch True True raise\n"


@pytest.mark.matrix
@pytest.mark.parametrize(
    "first",
    [
        "from transformers import Trainer",
        "from accelerate_dl_patch import StatefulDataLoaderShard",
        pytest.param("from accelerate.data_loader import skip_first_batches", marks=pytest.mark.thorough),
        pytest.param("import accelerate.commands.launch", marks=pytest.mark.thorough),
        pytest.param("import transformers.modeling_utils", marks=pytest.mark.thorough),
        pytest.param("import accelerate_dl_patch.patching.table", marks=pytest.mark.thorough),
    ],
)
def test_whatever_imports_accelerate(first, start):
    if "transformers" in first:
        pytest.importorskip("transformers")
    code = f"{first}; import training; training.train()"
    if "Trainer" in first:
        code += "; assert Trainer.train.__wrapped__"
    result = start(*RUN, "python", "-c", code)
    assert result.stdout == "accelerate_dl_patch False False raise\n"
    assert UNPATCHED not in result.stderr


def test_a_child_that_calls_apply_has_the_last_word_and_is_patched_once(start):
    code = """
        import accelerate_dl_patch, training
        accelerate_dl_patch.apply(stateful=False, on_mismatch="restart")
        training.train()
        accelerate_dl_patch.revert()
        import accelerate
        assert not hasattr(accelerate.skip_first_batches, "__wrapped__")
    """
    result = start(*RUN, "--stateful", "--trust-checkpoint", "python", "-c", textwrap.dedent(code))
    assert result.stdout == "accelerate_dl_patch False True restart\n"


def test_a_failed_import_of_trainer_keeps_its_error_and_leaves_accelerate_patched(start, tmp_path):
    write(tmp_path / "transformers" / "__init__.py", "")
    write(tmp_path / "transformers" / "trainer.py", "import accelerate, a_missing_library")
    code = """
        try:
            import transformers.trainer
        except ImportError as error:
            print(error.name)
        import training
        training.train()
    """
    result = start(*RUN, "python", "-c", textwrap.dedent(code))
    assert result.stdout == "a_missing_library\naccelerate_dl_patch False False raise\n"


@pytest.mark.parametrize(
    "theirs",
    [None, "print('theirs', __name__)", "raise ValueError('theirs')", "import a_missing_library", "("],
    ids=["none", "working", "raising", "failed import", "bad syntax"],
)
def test_a_child_without_accelerate_starts_as_ever_with_its_own_sitecustomize(theirs, start, tmp_path):
    if theirs is not None:
        write(tmp_path / "site" / "sitecustomize.py", theirs)
    code = """
        import sys
        print(sys.path, sys.modules.get("sitecustomize"))
        print(sorted(set(sys.modules) - {"_accelerate_dl_patch_hook"}))
    """
    child = (sys.executable, "-c", textwrap.dedent(code))
    stock = start(*child, path=[tmp_path / "site"])
    under_run = start(*RUN, *child, path=[tmp_path / "site"])
    # The interpreter of `run` itself has met their module too.
    greeting = "theirs sitecustomize\n" if theirs and "print" in theirs else ""
    assert (under_run.stdout, under_run.stderr) == (greeting + stock.stdout, 2 * stock.stderr)


def test_an_unset_pythonpath_does_not_come_to_name_the_current_folder():
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    shown = subprocess.check_output([*RUN, "printenv", "PYTHONPATH"], cwd=ROOT, env=environment, text=True)
    (folder,) = shown.strip().split(os.pathsep)
    assert {path.stem for path in Path(folder).glob("*.py")} == {"sitecustomize", "_accelerate_dl_patch_hook"}


def test_a_command_does_not_wait_for_torch(start):
    result = start(sys.executable, "-X", "importtime", *RUN[1:], "true")
    assert "accelerate_dl_patch.cli" in result.stderr
    assert "torch" not in result.stderr


def test_a_child_in_an_environment_without_the_package_works_and_says_so(start, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    write(tmp_path / "accelerate.py", "works = True")
    # The outer shell takes this checkout off PYTHONPATH, where only the tests need it.
    child = 'PYTHONPATH="${PYTHONPATH%%:*}" other/bin/python -W error -c "import accelerate; print(accelerate.works)"'
    result = start(*RUN, "sh", "-c", child)
    assert result.stdout == "True\n"
    assert result.stderr.count(UNPATCHED) == 1
    assert "No module named 'accelerate_dl_patch'" in result.stderr


def test_a_child_whose_accelerate_does_not_fit_works_and_says_so(start, tmp_path):
    write(tmp_path / "accelerate.py", "__version__ = '0.1.0'")
    result = start(*RUN, "python", "-c", "import accelerate; print(accelerate.__version__)")
    assert result.stdout == "0.1.0\n"
    assert result.stderr.count(UNPATCHED) == 1
    assert "Cannot patch accelerate 0.1.0" in result.stderr


@pytest.mark.parametrize(
    ("script", "status"), [("exit 7", 7), ("kill -TERM $$", -signal.SIGTERM), ("kill -PIPE $$", -signal.SIGPIPE)]
)
def test_the_exit_status_is_the_commands_own(script, status, start):
    assert start(*RUN, "sh", "-c", script, status=status).stderr == ""


def test_the_command_has_the_process_that_was_started_and_so_gets_its_signals():
    with subprocess.Popen([*RUN, "sh", "-c", "echo $$"], cwd=ROOT, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.read()) == process.pid


def test_a_file_that_cannot_be_executed_is_named(start, tmp_path):
    write(tmp_path / "job.sh", "#!/nowhere/sh\n")
    assert "Cannot execute" in start(*RUN, "job.sh", status=126).stderr
    (tmp_path / "job.sh").chmod(0o644)
    assert "bash job.sh" in start(*RUN, "job.sh", status=2).stderr


def test_the_built_package_holds_the_files_that_children_load(tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "accelerate_dl_patch", tmp_path / "accelerate_dl_patch")
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").iterdir()
    shutil.unpack_archive(wheel, tmp_path / "installed", "zip")
    code = "import sys; print(sys.modules['_accelerate_dl_patch_hook'].__file__)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    shown = subprocess.check_output([*RUN, sys.executable, "-c", code], cwd=wheel.parent, env=environment, text=True)
    assert shown.startswith(str(tmp_path / "installed"))
