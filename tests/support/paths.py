"""Places in the repository."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "accelerate_dl_patch"
TESTS = ROOT / "tests"
FIXTURES = TESTS / "fixtures"
