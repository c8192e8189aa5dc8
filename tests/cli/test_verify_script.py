"""`verify-script` on scripts that resume rightly, wrongly, or not at all.

A new interpreter takes seconds to import torch, so most tests fork their ranks. One starts real ones.
"""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from accelerate_dl_patch.cli import main
from accelerate_dl_patch.cli.verify import script
from tests.support.harness import FORK
from tests.support.paths import ROOT

# An epoch has 6 steps. Each word of `--habits` changes one thing.
LOOP = """
import argparse, os, shutil, time
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--habits", default="")
parser.add_argument("--every", type=int, default=4)
parser.add_argument("--resume")
args = parser.parse_args()
habits = args.habits.split()

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 12 * accelerator.num_processes

    def __getitem__(self, index):
        noise = int.from_bytes(os.urandom(4), "big") if "unseeded" in habits else torch.rand(())
        return {"x": torch.tensor([float(index)]), "noise": noise}

accelerator = Accelerator(cpu=True)
set_seed(accelerator.process_index if "seeds-by-rank" in habits else 0)
model = torch.nn.Linear(1, 1)
model, optimizer, loader, validation = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), 1e-4),
    torch.utils.data.DataLoader(Data(), 2, shuffle=True),
    torch.utils.data.DataLoader(range(8), 2),
)
done = 0
if args.resume:
    accelerator.load_state(args.resume)
    done = int(args.resume.rpartition("-")[2])
first_epoch, skip = divmod(done, 6)
if "miscounts" in habits and skip:
    skip += 1
if "restarts" in habits:
    skip = 0
for epoch in range(first_epoch, 3):
    batches = loader
    if skip and "continues" not in habits:
        batches = accelerator.skip_first_batches(loader, skip)
    if "asks-for-the-top" in habits:
        batches = accelerator.skip_first_batches(loader, 0)
    for step, batch in enumerate(batches):
        if "continues" in habits and step < skip:
            continue
        accelerator.backward(model(batch["x"]).sum())
        optimizer.step()
        done += 1
        if "hangs" in habits:
            time.sleep(600)
        if "crashes" in habits:
            raise RuntimeError("out of memory")
        if done % args.every == 0 and (accelerator.is_main_process or "main-saves" not in habits):
            if "rotates" in habits:
                shutil.rmtree(f"out/step-{done - args.every}", ignore_errors=True)
            accelerator.save_state(f"out/step-{done}")
    skip = 0
    if "evaluates" in habits:
        list(validation)
    if "ends-early" in habits and args.resume:
        break
if "cleans-up" in habits:
    shutil.rmtree("out/step-4")
"""

TRAINER = """
import sys, torch, transformers

class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}

(args,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
rows = [{"x": torch.tensor([float(number)])} for number in range(40)]
transformers.Trainer(Model(1, 1), args, train_dataset=rows).train(args.resume_from_checkpoint)
"""


def stay_in_the_fork(task, trace_path):
    sys.stdout = sys.stderr = trace_path.with_suffix(".log").open("w", buffering=1)
    task(trace_path)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop.py").write_text(LOOP)
    return tmp_path


@pytest.fixture
def check(folder, monkeypatch, capsys):
    """Runs the command with forked ranks, and returns its exit status and its JSON report."""
    monkeypatch.setattr(script, "in_new_interpreter", stay_in_the_fork)

    def run(*arguments, resume="--resume {checkpoint}"):
        status = main(["verify-script", "--json", "--timeout", "90", "--resume-args", resume, *arguments])
        return status, json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("options", "habits"),
    [
        ("", "evaluates"),
        ("", "continues"),
        ("--ranks 2", ""),
        ("--ranks 2", "main-saves continues"),
        ("--trust-checkpoint", "miscounts"),
        ("", "restarts"),
        ("--stateful", "continues"),
    ],
)
def test_a_script_that_resumes_rightly_passes_in_silence(options, habits, check, folder):
    status, report = check(*options.split(), "loop.py", "--habits", habits)
    assert (status, report["notes"]) == (0, []), report
    assert (report["saved_after"], report["steps_compared"]) == (4, 4)
    assert os.listdir(folder / "out") == ["step-4"]


@pytest.mark.parametrize(
    ("options", "habits", "step", "found", "cause"),
    [
        ("", "asks-for-the-top", 5, "batch 1 of epoch 0", "trained on again"),
        ("", "miscounts", 5, "batch 6 of epoch 0", "samples are lost"),
        ("", "unseeded", 5, "batch 5 of epoch 0", "same samples with other random transforms"),
        ("", "ends-early", 7, "nothing", "ended early"),
    ],
)
def test_a_wrong_resume_gets_its_first_step_and_its_cause(options, habits, step, found, cause, check):
    status, report = check(*options.split(), "loop.py", "--habits", habits)
    assert status == 1, report
    assert report["first_difference"]["step"] == step
    assert report["first_difference"]["found"] == found
    assert cause in report["cause"]


def test_a_rank_that_has_not_saved_is_compared_too(check):
    status, report = check("--ranks", "2", "loop.py", "--habits", "main-saves seeds-by-rank")
    assert status == 1, report
    assert report["first_difference"]["rank"] == 1
    assert report["first_difference"]["fields"] == ["batch['noise']"]
    assert "Rank 1 took no part in the save" in report["cause"]


@pytest.mark.parametrize(
    ("arguments", "resume", "reason", "output"),
    [
        ("loop.py --every 100", "--resume {checkpoint}", "saved no checkpoint", ""),
        ("loop.py --every 18", "--resume {checkpoint}", "no step after its first checkpoint", ""),
        ("loop.py --habits crashes", "--resume {checkpoint}", "first run failed", "out of memory"),
        ("loop.py", "--every 4", "loaded no checkpoint", ""),
        ("loop.py", "--typo", "resumed run failed", "unrecognized arguments: --typo"),
        ("--timeout 1 loop.py --habits hangs", "--resume {checkpoint}", "not done after 1 s", ""),
    ],
)
def test_it_says_why_it_cannot_tell(arguments, resume, reason, output, check):
    status, report = check(*arguments.split(), resume=resume)
    assert (status, report["matches"]) == (2, None), report
    assert reason in report["cause"]
    assert output in report["output"]


def test_a_checkpoint_from_another_run_is_not_taken_for_the_first(check):
    assert check("loop.py", "--every", "3")[0] == 0
    status, report = check("loop.py", resume="--resume out/step-3")
    assert status == 2, report
    assert "but the first had saved" in report["cause"]


def test_a_script_is_stopped_before_it_deletes_its_checkpoint(check, folder):
    status, report = check("loop.py", "--habits", "rotates")
    assert status == 0, report
    assert (folder / "out" / "step-4" / "dl_position_0_rank0.bin").exists()


@pytest.mark.parametrize(("added", "status"), [("", 0), ("--ignore_data_skip", 1)])
def test_trainer_is_compared_by_optimizer_steps(added, status, check, folder):
    pytest.importorskip("transformers.trainer")
    (folder / "trainer.py").write_text(TRAINER)
    arguments = (
        "trainer.py --output_dir out --use_cpu --report_to none --per_device_train_batch_size 2 "
        "--gradient_accumulation_steps 2 --save_steps 3 --save_total_limit 1"
    )
    found, report = check(*arguments.split(), resume=f"--resume_from_checkpoint {{checkpoint}} {added}")
    assert (found, report["saved_after"], report["steps_compared"]) == (status, 3, 3), report
    assert os.listdir(folder / "out") == ["checkpoint-3"]


def command(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "accelerate_dl_patch", "verify-script", *arguments],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        text=True,
    )


def test_from_a_shell(folder):
    with command(
        "--timeout", "100", "--resume-args", "--resume out/step-4", "loop.py", "--habits", "asks-for-the-top"
    ) as run:
        text = run.stdout.read()
    assert run.returncode == 1
    assert "first at step 5 on rank 0" in text
    assert "loop.py:" in text  # The patch's own warning names the line to change.


def wait_for(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_command_that_is_killed_leaves_no_rank_behind(folder, monkeypatch):
    monkeypatch.setattr(script, "in_new_interpreter", stay_in_the_fork)
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    (folder / "idle.py").write_text("import time\nopen('started', 'w').close()\ntime.sleep(200)\n")
    run = FORK.Process(target=main, args=(["verify-script", "--resume-args", "", "idle.py"],))
    run.start()
    try:
        wait_for((folder / "started").exists)
        (rank,) = psutil.Process(run.pid).children()
    finally:
        run.kill()
    wait_for(lambda: has_ended(rank))


def test_a_comparison_that_is_cut_short_says_so(check):
    _, report = check("loop.py", "--habits", "ends-early cleans-up")
    assert "took only 2 of 4 steps. It was stopped because it was about to delete" in report["notes"][0]
