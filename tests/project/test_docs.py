"""The docs say what the code does."""

import ast
import json
import os
import re
import shutil
import sys
from itertools import islice
from pathlib import Path

import datasets
import pytest
import torch
from torch.utils.data import DataLoader

import accelerate_dl_patch
from tests.support.docs import run_samples, samples_in
from tests.support.harness import alone, make_accelerator, messages
from tests.support.paths import PACKAGE, ROOT

README = ROOT / "README.md"
GUIDE = ROOT / "docs" / "guide.md"
REFERENCE = ROOT / "docs" / "reference"
DOCS = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS, *sorted((ROOT / "upstream").rglob("*.md"))]
# The samples of libraries.md run with those libraries' tests.
WITH_CODE = [page for page in (README, *DOCS) if samples_in(page) and page not in (GUIDE, REFERENCE / "libraries.md")]
ONE_LINE, LOOP, TRAINER, STREAM, *OTHER_SAMPLES = samples_in(GUIDE)


def path_of(page):
    return str(page.relative_to(ROOT))


def trainers_arguments(folder):
    """What a sample with a `Trainer` takes for granted."""
    from tests.support.trainer import make_trainer, shuffled

    theirs = make_trainer(folder, shuffled, max_steps=4, save_steps=2)
    return {"model": theirs.model, "args": theirs.args, "stream": shuffled(), "collator": theirs.data_collator}


def names_after(sample, folder, **names):
    os.chdir(folder)
    exec(sample, names)
    return names


def weights_of(model):
    return [weight.tolist() for weight in model.parameters()]


@pytest.mark.parametrize("page", WITH_CODE, ids=path_of)
def test_the_code_samples_run(page, tmp_path):
    from tests.support.trainer import shuffled, train

    def run():
        datasets.config.HF_HUB_OFFLINE = True
        datasets.config.HF_DATASETS_CACHE = tmp_path / "cache"
        names = trainers_arguments(tmp_path) if page == README else {}
        return len(run_samples(page, tmp_path, **names))

    if page == README:
        alone(lambda: train(tmp_path, shuffled, max_steps=2))
    assert alone(run, patched=False) > 0


@pytest.mark.parametrize("sample", [ONE_LINE, *OTHER_SAMPLES], ids=["apply", "verify", "warnings"])
def test_a_sample_of_the_guide_runs_on_its_own(sample, tmp_path):
    assert alone(lambda: "accelerate_dl_patch" in names_after(sample, tmp_path), patched=False)


def test_the_guides_loop_resumes_to_the_same_weights(tmp_path):
    def run():
        with messages() as heard:
            names = names_after(LOOP, tmp_path)
        return weights_of(names["model"]), names["step"], heard

    weights, steps, heard = alone(run, patched=False)
    assert (steps, heard) == (75, [])
    shutil.rmtree(tmp_path / "checkpoints" / "step-60")
    *resumed, (line,) = alone(run, patched=False)
    assert resumed == [weights, steps]
    assert line.startswith("Resuming at epoch 1, step 15")
    assert line in GUIDE.read_text()


def test_the_guides_trainer_starts_and_then_resumes_to_the_same_weights(tmp_path):
    def run():
        with messages() as heard:
            names = names_after(TRAINER, tmp_path, **trainers_arguments(tmp_path))
        return weights_of(names["model"]), heard

    weights, heard = alone(run, patched=False)
    assert heard == []
    shutil.rmtree(tmp_path / "checkpoint-4")
    resumed, (line,) = alone(run, patched=False)
    assert resumed == weights
    assert line.startswith("Resuming at epoch 0")


def test_the_guides_stream_resumes_without_a_replay(tmp_path):
    def run():
        stream = names_after(STREAM, tmp_path)["Numbers"]
        first, second = make_accelerator().prepare(DataLoader(stream()), DataLoader(stream()))
        second.load_state_dict([first.state_dict() for _ in islice(first, 40)][-1])
        with messages() as heard:
            return [batch.item() for batch in second], heard

    assert alone(run) == (list(range(40, 1000)), ["Resuming at epoch 0, step 40: the loader seeks straight there."])


def test_the_warnings_that_the_guide_quotes_exist():
    nodes = [node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    table = GUIDE.read_text().partition("| The warning says |")[2]
    quotes = re.findall(r"^\| (.*?) \|", table, re.MULTILINE)
    assert quotes
    assert [quote for quote in quotes if not any(quote in text for text in texts)] == []


def test_every_public_name_is_in_the_reference():
    text = (REFERENCE / "cli.md").read_text()
    assert [name for name in accelerate_dl_patch.__all__ if not re.search(rf"`{name}\b", text)] == []


def test_the_readme_lists_every_page():
    assert [path_of(page) for page in DOCS if f"]({path_of(page)}) |" not in README.read_text()] == []


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=path_of)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_in(target), f"{file}#{anchor}"


def test_the_support_table_is_the_matrix():
    columns = ("python", "torch", "accelerate", "torchdata", "datasets", "transformers")
    cells = json.loads((PACKAGE / "patching" / "matrix.json").read_text())
    wanted = [
        f"| `{name}` | {' | '.join(cell.get(column, 'none') for column in columns)} |" for name, cell in cells.items()
    ]
    assert re.findall(r"^\| `[\w-]+` \| 3\..*", (REFERENCE / "compatibility.md").read_text(), re.MULTILINE) == wanted


def test_the_architecture_names_the_files_that_a_resume_runs_through(tmp_path):
    def train(resumes):
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(DataLoader(torch.arange(40), 4, shuffle=True))
        called = set()
        sys.setprofile(lambda frame, event, _: event == "call" and called.add(Path(frame.f_code.co_filename)))
        if resumes:
            accelerator.load_state(tmp_path)
        for step, _ in enumerate(loader, 1):
            accelerator.backward(torch.ones((), requires_grad=True))
            if step == 4 and not resumes:
                accelerator.save_state(tmp_path)
        sys.setprofile(None)
        return {path.relative_to(PACKAGE).as_posix() for path in called if path.is_relative_to(PACKAGE)}

    alone(train, False)
    ran = alone(train, True) - {"patching/imports.py"}  # Python asks that one about every import.
    rows = re.findall(r"^\| \d \|.*", (ROOT / "docs" / "architecture.md").read_text(), re.MULTILINE)
    assert ran == set(re.findall(r"`([\w/]+\.py)`", "".join(rows)))


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / "architecture.md").read_text())
    assert [name for name in named if not (PACKAGE / name).exists() and not (ROOT / name).exists()] == []
