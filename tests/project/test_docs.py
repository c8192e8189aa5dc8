"""The docs say what the code does."""

import json
import os
import re
import shutil

import pytest

from tests.support.docs import run_samples, samples_in
from tests.support.harness import alone, messages
from tests.support.paths import PACKAGE, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WITH_CODE = [page for page in PAGES if "```python" in page.read_text() and page.name != "libraries.md"]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_samples_run(page, tmp_path):
    from tests.support.trainer import make_trainer, shuffled, train

    def run():
        names = {}
        if page.name == "README.md":
            theirs = make_trainer(tmp_path, shuffled)
            names = {"model": theirs.model, "args": theirs.args, "stream": shuffled(), "collator": theirs.data_collator}
        return len(run_samples(page, tmp_path, **names))

    if page.name == "README.md":
        alone(lambda: train(tmp_path, shuffled, max_steps=2))
    assert alone(run, patched=False) > 0


def test_the_loop_that_the_manual_starts_with_resumes_to_the_same_weights(tmp_path):
    def run():
        names = {}
        os.chdir(tmp_path)
        with messages() as heard:
            exec(samples_in(ROOT / "docs" / "reference" / "resuming.md")[0], names)
        return [weight.tolist() for weight in names["model"].parameters()], names["step"], heard

    weights, steps, heard = alone(run, patched=False)
    assert (steps, heard) == (75, [])
    shutil.rmtree(tmp_path / "checkpoints" / "step-60")
    *resumed, (line,) = alone(run, patched=False)
    assert resumed == [weights, steps]
    assert line.startswith("Resuming at epoch 1, step 15")


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_in(target)


def test_the_support_table_is_the_matrix():
    columns = ("python", "torch", "accelerate", "torchdata", "datasets", "transformers")
    cells = json.loads((PACKAGE / "patching" / "matrix.json").read_text())
    wanted = [
        f"| `{name}` | {' | '.join(cell.get(column, 'none') for column in columns)} |" for name, cell in cells.items()
    ]
    assert (
        re.findall(
            r"^\| `[\w-]+` \| 3\..*", (ROOT / "docs" / "reference" / "compatibility.md").read_text(), re.MULTILINE
        )
        == wanted
    )
