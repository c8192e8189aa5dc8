"""The docs say what the code does, and imports run one way."""

import ast
import graphlib
import json
import os
import re
import shutil
import sys

import pytest

from .docs import ROOT, run_samples, samples_in
from .harness import alone, messages

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PACKAGE = ROOT / "accelerate_dl_patch"
WITH_CODE = [page for page in PAGES if "```python" in page.read_text() and page.name != "libraries.md"]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_samples_run(page, tmp_path):
    from .test_trainer import make_trainer, shuffled, train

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
            exec(samples_in(ROOT / "docs" / "resuming.md")[0], names)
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
    assert re.findall(r"^\| `.*", (ROOT / "docs" / "versions.md").read_text(), re.MULTILINE) == wanted


def test_the_canary_has_a_record_of_all_that_it_watches():
    from .hosts import canary

    recorded = json.loads(canary.RECORD.read_text())["code"]
    assert list(recorded) == canary.WATCHED
    assert "gone" not in recorded.values()


def imports_of_each_folder():
    """The package's folders and top-level files, with those of them that each imports from."""
    uses = {}
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                names = [node.module] if node.module else [alias.name for alias in node.names]
                uses.setdefault(parts[0], set()).update(name.split(".")[0] for name in names)
    return uses


def test_the_core_never_imports_an_integration():
    importers = {name for name, used in imports_of_each_folder().items() if "integrations" in used}
    assert importers == {"patching", "cli"}


def test_only_integrations_import_an_outside_library():
    dependencies = {"accelerate", "numpy", "packaging", "psutil", "torch", "torchdata", "tqdm"}
    own = {"accelerate_dl_patch", "_accelerate_dl_patch_hook"}
    outside = set()
    for path in set(PACKAGE.rglob("*.py")) - set((PACKAGE / "integrations").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                outside.update((path.name, alias.name.split(".")[0]) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                outside.add((path.name, node.module.split(".")[0]))
    assert {each for each in outside if each[1] not in dependencies | own | sys.stdlib_module_names} == set()


def test_imports_run_one_way():
    uses = imports_of_each_folder()
    graphlib.TopologicalSorter(uses).prepare()  # It raises on a cycle.
    layers = re.findall(r"^\| `(\w+)/`", (ROOT / "docs" / "architecture.md").read_text(), re.MULTILINE)
    assert set(layers) == {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    for place, layer in enumerate(layers):
        assert uses[layer].isdisjoint(layers[:place]), layer
