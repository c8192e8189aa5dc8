"""Which versions are installed, and which are tested. `matrix.json` is the one table of pins."""

import json
from importlib import metadata, resources

from packaging.version import Version

from ..messages import warn_once

LIBRARIES = ("accelerate", "torch", "torchdata", "transformers", "datasets")


def installed(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def tested_range(library: str) -> tuple[Version, Version]:
    """The oldest and the newest pin."""
    cells = json.loads(resources.files(__package__).joinpath("matrix.json").read_text())
    pins = [Version(cell[library]) for cell in cells.values() if library in cell]
    return min(pins), max(pins)


def _series(version: Version) -> tuple[int, int]:
    """A bug-fix release counts as tested if another of its series is."""
    return version.major, version.minor


def warn_if_untested(library: str, version: str) -> None:
    oldest, newest = tested_range(library)
    if not _series(oldest) <= _series(Version(version)) <= _series(newest):
        warn_once(
            f"accelerate_dl_patch is tested with {library} {oldest} to {newest}, not {version}. "
            "Check your pipeline with `python -m accelerate_dl_patch verify`, or install a tested version."
        )
