"""Prints each median with its quartiles and its ratio to the group's first line, and writes them as JSON."""

import argparse
import json
import logging
import os
import platform
from importlib import import_module
from pathlib import Path

import accelerate_dl_patch
import tests.conftest  # noqa: F401  The same environment as the tests' ranks.
from tests.support.harness import alone

from .targets import judged

GROUPS = ("overhead", "ranks", "stalls", "resume", "infile", "resize", "footprint", "libraries")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}; all by default")
parser.add_argument("--output", type=Path, default=Path("build"))
options = parser.parse_args()
if unknown := set(options.groups) - set(GROUPS):
    parser.error(f"there is no group {unknown.pop()}")
logging.getLogger("accelerate_dl_patch").setLevel(logging.WARNING)
options.output.mkdir(exist_ok=True)

report = {"machine": f"{platform.machine()}, {os.cpu_count()} cores", "versions": accelerate_dl_patch.status().versions}
for group in options.groups or GROUPS:
    module = import_module(f"benchmarks.{group}")
    report[group] = module.run()
    for title, rows in report[group].items():
        print(title, flush=True)
        for name, value in rows.items():
            if isinstance(value, dict):
                median, low, high = (1000 * value[key] for key in ("median", "q1", "q3"))
                ratio = "{median:.3f}x  [{q1:.3f}, {q3:.3f}]".format(**value["ratio"])
                print(f"  {name:28}{median:10.4g} ms  [{low:.4g}, {high:.4g}]  {ratio}")
            else:
                print(f"  {name:28}{value:10.6g}")
    if hasattr(module, "plot"):
        module.plot(report[group], options.output / f"{group}.png")
if {"resume", "infile", "libraries"} & set(report):  # Mosaic's processes were killed, and left their shared memory.
    alone(import_module("streaming.base.util").clean_stale_shared_memory, patched=False)
report["targets"] = judged(report)
for title, row in report["targets"].items():
    verdict = "met" if row["result"] <= row["target"] else "MISSED"
    print(f"{title:48}{row['result']:6.3f}  target {row['target']:.2f}  {verdict}")
(options.output / "bench.json").write_text(json.dumps(report, indent=2))
