"""Check each pull request alone against its pinned release, and write its patch to build/upstream/."""

import argparse
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from datetime import date
from itertools import takewhile
from pathlib import Path
from xml.etree import ElementTree

from anchors import AnchorError

HERE = Path(__file__).resolve().parent
OUTPUT = HERE.parent / "build" / "upstream"
MATRIX = HERE.parent / "accelerate_dl_patch" / "patching" / "matrix.json"
TIMEOUT = 900  # seconds for any one command

# The pytest arguments that select each project's own tests of the code that the changes touch.
SUITES = {
    "accelerate": ["tests/test_data_loader.py"],
    "datasets": ["tests/test_iterable_dataset.py", "-m", "not integration", "-k", "shuffl or resum or state_dict"],
}


class StageError(Exception):
    """A check did not hold."""


@dataclass(frozen=True)
class Outcome:
    passed: int
    skipped: int
    failures: list[str]
    log: str


def run(*command: str | Path, cwd: Path, allowed: tuple[int, ...] = (0,), env: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    # A git hook's GIT_DIR would aim these commands at the caller's repository.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    try:
        done = subprocess.run(
            words, cwd=cwd, env=inherited | (env or {}), capture_output=True, text=True, timeout=TIMEOUT
        )
    except subprocess.TimeoutExpired as error:
        raise StageError(str(error)) from error
    if done.returncode not in allowed:
        raise StageError(f"`{' '.join(words)}` exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def git(tree: Path, *arguments: str | Path) -> str:
    """Run git as the configured user, but without their hooks, signing or patch format."""
    env = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    for key, default in [("name", "accelerate_dl_patch maintainers"), ("email", "maintainers@example.invalid")]:
        value = run("git", "config", f"user.{key}", cwd=HERE, allowed=(0, 1)).strip() or default
        env |= {f"GIT_{role}_{key.upper()}": value for role in ("AUTHOR", "COMMITTER")}
    return run("git", *arguments, cwd=tree, env=env)


def ruff(tree: Path, *arguments: str | Path) -> str:
    return run(sys.executable, "-m", "ruff", *arguments, "--no-cache", cwd=tree)


def findings(tree: Path, files: list[str]) -> Counter[tuple[str, str]]:
    """What `ruff check` reports, by file. A newer ruff than the project's finds fault with untouched lines too."""
    present = [file for file in files if (tree / file).exists()]
    found = json.loads(ruff(tree, "check", "--exit-zero", "--output-format=json", *present))
    return Counter((Path(finding["filename"]).name, finding["message"]) for finding in found)


def pytest(tree: Path, *arguments: str | Path) -> Outcome:
    report = tree.parent / "report.xml"
    report.unlink(missing_ok=True)
    env = {"PYTHONPATH": str(tree / "src"), "HF_HUB_OFFLINE": "1", "HF_HOME": str(tree.parent / "cache")}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", *arguments]
    log = run(*command, cwd=tree, allowed=(0, 1), env=env | {"CUDA_VISIBLE_DEVICES": ""})
    if not report.exists():
        raise StageError(f"pytest did not run; is it installed?\n{log}")
    results = ElementTree.parse(report)
    if results.findall(".//error"):
        raise StageError(f"Tests could not be set up:\n{log}")
    passed = sum(case.find("failure") is None and case.find("skipped") is None for case in results.iter("testcase"))
    failures = [f"{failure.get('message')}\n{failure.text}" for failure in results.iter("failure")]
    return Outcome(passed, len(results.findall(".//skipped")), failures, log)


def unpack_release(project: str, scratch: Path) -> Path:
    """A git repository whose one commit is the pinned sdist."""
    version = json.loads(MATRIX.read_text())["newest"][project]
    release, sdist = scratch / f"{project}-{version}", OUTPUT / "sdists" / f"{project}-{version}.tar.gz"
    if release.exists():
        return release
    if not sdist.exists():
        options = ["--no-deps", "--no-binary", ":all:", "--no-build-isolation", "--dest", str(sdist.parent)]
        run(sys.executable, "-m", "pip", "download", *options, f"{project}=={version}", cwd=scratch)
    with tarfile.open(sdist) as archive:
        archive.extractall(scratch, filter="data")
    git(release, "init")
    git(release, "add", "--all")
    git(release, "commit", "--message", release.name)
    return release


def add_test(folder: Path, tree: Path, sibling: Path) -> Path:
    """Copy the regression test in, with the licence header of its sibling and in the project's format."""
    (source,) = folder.glob("test_*.py")
    lines = sibling.read_text(encoding="utf-8").splitlines(keepends=True)
    header = "".join(takewhile(lambda line: line.startswith("#"), lines))
    header = re.sub(r"(?<=Copyright )\d{4}", str(date.today().year), header)
    test = Path("tests", source.name)
    (tree / test).write_text(f"{header}\n{source.read_text(encoding='utf-8')}", encoding="utf-8")
    ruff(tree, "check", "--select", "I", "--fix", test)
    ruff(tree, "format", test)
    return test


def commit_message(folder: Path) -> str:
    """The description's title, problem and fix."""
    title, *parts = re.split(r"^##? ", (folder / "README.md").read_text(encoding="utf-8"), flags=re.MULTILINE)[1:]
    sections = {name: body.strip() for name, _, body in (part.partition("\n") for part in parts)}
    if missing := {"Problem", "Reproducer", "Fix", "Compatibility", "Threads"} - sections.keys():
        raise StageError(f"The description lacks these sections: {sorted(missing)}")
    return "\n\n".join([title.strip(), sections["Problem"], sections["Fix"]])


def stage(folder: Path, scratch: Path) -> str:
    """Run every check on one pull request. Its patch is written only if all of them hold."""
    patch, draft = OUTPUT / f"{folder.name}.patch", scratch / f"{folder.name}.patch"
    patch.unlink(missing_ok=True)
    change = runpy.run_path(str(folder / "change.py"))
    suite, release = SUITES[change["PROJECT"]], unpack_release(change["PROJECT"], scratch)
    edited, applied = scratch / f"{folder.name}-edited", scratch / f"{folder.name}-applied"
    git(scratch, "clone", release, edited)
    git(scratch, "clone", release, applied)

    test = add_test(folder, edited, sibling=edited / suite[0])
    before = pytest(edited, test)
    symptom = change.get("FAILS_WITH", "AssertionError|^assert ")
    if not before.failures or not all(re.search(symptom, failure) for failure in before.failures):
        raise StageError(f"Before the change, the test must fail, and only with {symptom}:\n{before.log}")

    change["edit"](edited)
    files = [str(test), *git(edited, "diff", "--name-only").splitlines()]
    git(edited, "add", *files)
    git(edited, "commit", "--message", commit_message(folder))
    git(edited, "format-patch", "-1", "--no-signature", f"--output={draft}")

    # The remaining checks run on what `git am` makes of the patch, not on the tree that it came from.
    git(applied, "am", "--whitespace=error", draft)
    if added := findings(applied, files) - findings(release, files):
        raise StageError(f"The change adds ruff findings: {list(added)}")
    ruff(applied, "format", "--diff", *files)
    after = pytest(applied, test)
    if after.failures or after.skipped:
        raise StageError(f"After the change, every case of the test must pass:\n{after.log}")
    if (helpers := HERE / f"missing_from_{change['PROJECT']}_sdist").exists():
        shutil.copytree(helpers, applied / "tests", dirs_exist_ok=True)
    theirs = pytest(applied, *suite)
    if theirs.failures or not theirs.passed:
        raise StageError(f"After the change, {release.name}'s own tests must pass:\n{theirs.log}")

    shutil.copyfile(draft, patch)
    return (
        f"{len(before.failures)} of {after.passed} fail before, none after; "
        f"{release.name}: {theirs.passed} passed, {theirs.skipped} skipped"
    )


def main() -> int:
    folders = sorted(path.parent for path in HERE.glob("*/change.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a folder's name or number (default: all)")
    known = {name: folder for folder in folders for name in (folder.name, folder.name.partition("-")[0])}
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown {', '.join(unknown)}; choose from {', '.join(folder.name for folder in folders)}")
    chosen = sorted({known[name] for name in names}) or folders

    OUTPUT.mkdir(parents=True, exist_ok=True)
    start, failed = time.monotonic(), 0
    # Outside this repository, so that pytest and ruff see the other project's settings and never ours.
    with tempfile.TemporaryDirectory() as scratch:
        for folder in chosen:
            try:
                print(f"ok    {folder.name}: {stage(folder, Path(scratch))}", flush=True)
            except (StageError, AnchorError) as error:
                failed += 1
                print(f"FAIL  {folder.name}: {error}", flush=True)
    seconds = time.monotonic() - start
    print(f"{len(chosen) - failed} of {len(chosen)} patches written to build/upstream/ in {seconds:.0f} s")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
