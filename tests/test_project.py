"""The docs say what the code does, and imports run one way."""

import ast
import graphlib
import json
import re

import pytest

from .docs import ROOT, run_samples
from .harness import alone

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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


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


def test_imports_run_one_way():
    uses = {}
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                names = [node.module] if node.module else [alias.name for alias in node.names]
                uses.setdefault(parts[0], set()).update(name.split(".")[0] for name in names)
    order = list(graphlib.TopologicalSorter(uses).static_order())
    layers = ["state", "checkpoint", "sources", "ranks", "loaders", "trainer", "patching", "cli"]
    assert [part for part in order if part in layers] == layers
