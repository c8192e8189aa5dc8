"""Imports run one way, and the tests are laid out as the package is."""

import ast
import graphlib
import re
import sys

from tests.support.paths import PACKAGE, ROOT, TESTS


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


def test_the_folders_of_the_tests_mirror_the_package():
    of_the_package = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    with_tests = {path.relative_to(TESTS).parts[0] for path in TESTS.glob("*/**/test_*.py")}
    assert with_tests == of_the_package | {"end_to_end", "project"}
    for path in TESTS.glob("test_*.py"):
        assert (PACKAGE / path.name.removeprefix("test_")).exists()


def imported_names(path):
    """Each part of each dotted name that the file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module:
            yield from node.module.split(".")
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                yield from alias.name.split(".")


def test_nothing_imports_a_test_file():
    test_files = {path.stem for path in TESTS.rglob("test_*.py")}
    files = [*TESTS.rglob("*.py"), *(ROOT / "benchmarks").rglob("*.py")]
    assert [path for path in files if test_files.intersection(imported_names(path))] == []
