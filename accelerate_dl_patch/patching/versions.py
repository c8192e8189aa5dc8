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
    cells = json.loads(resources.files(__package__).joinpath("matrix.json").read_text())
    pins = [Version(cell[library]) for cell in cells.values() if library in cell]
    return min(pins), max(pins)


def warn_if_untested(library: str, version: str) -> None:
    oldest, newest = tested_range(library)
    if not oldest.release[:2] <= Version(version).release[:2] <= newest.release[:2]:
        warn_once(
            f"accelerate_dl_patch is tested with {library} {oldest} to {newest}, not {version}. "
            "Check your pipeline with `python -m accelerate_dl_patch verify`, or install a tested version."
        )
