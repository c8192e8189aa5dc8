"""The command line: `verify`, `inspect` and `run`."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from typing import Any

from .run import run


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("accelerate-dl-patch", description="Exact data loader resume for Accelerate.")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "check that your DataLoader resumes exactly (exit 0 if so, 1 if not)"
    verify = commands.add_parser("verify", help=about, description=about)
    verify.add_argument("target", metavar="MODULE:FUNCTION", help="takes no argument and returns the DataLoader")
    verify.add_argument("--ranks", type=int, default=1, help="local CPU ranks (default: 1)")
    verify.add_argument("--steps", type=int, default=48, help="steps to compare (default: 48)")
    verify.add_argument("--timeout", type=float, default=600, help="seconds for each of the two runs (default: 600)")
    verify.add_argument("--stock", action="store_true", help="do the same without the patch")

    about = "show the positions in a checkpoint (exit 0 if its files are whole, 1 if not)"
    inspect = commands.add_parser("inspect", help=about, description=about)
    inspect.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder from save_state or Trainer")
    for command in (verify, inspect):
        command.add_argument("--json", action="store_true", help="print the result as JSON")

    about = "apply the patch, then run a script or module unchanged"
    runner = commands.add_parser("run", help=about, description=about)
    runner.add_argument("--stateful", action="store_true", help="as apply(stateful=True)")
    runner.add_argument("-m", dest="module", action="store_true", help="PROGRAM is a module, as for python -m")
    runner.add_argument("program", nargs=argparse.REMAINDER, metavar="PROGRAM [ARGS]")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command == "run":
        if problem := run(options.program, options.module, options.stateful):
            parser.error(problem)
        return 0
    report: Any
    try:
        if options.command == "verify":
            from .verify import verify

            sys.path.insert(0, "")  # A console script, unlike `python -m`, does not look in the current folder.
            report = verify(
                options.target, ranks=options.ranks, steps=options.steps, stock=options.stock, timeout=options.timeout
            )
        else:
            from .inspect import inspect

            report = inspect(options.checkpoint)
    except ValueError as error:
        parser.error(str(error))
    print(json.dumps(dataclasses.asdict(report), indent=2) if options.json else report)
    return 0 if report else 1
