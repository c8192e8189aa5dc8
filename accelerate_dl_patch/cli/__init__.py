"""The command line: `verify`, `verify-script`, `inspect` and `run`.

Each command has a module of its own, which is imported only when it is asked for, because most of them import torch.
A command raises `ValueError` for wrong usage, and otherwise returns a report that prints as text or as JSON.
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from typing import Any

from .arguments import make_parser, with_resume_args_joined
from .run import Program, run

_EXIT_STATUS = {True: 0, False: 1, None: 2}  # by whether a check has passed; None if it could not tell


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(with_resume_args_joined(sys.argv[1:] if arguments is None else arguments))
    if options.command == "verify" or getattr(options, "module", False):
        sys.path.insert(0, "")  # A console script, unlike `python -m`, does not import from the current folder.
    try:
        if options.command != "run":
            report, has_passed = _check(options)
            print(json.dumps(dataclasses.asdict(report), indent=2) if options.json else report)
            return _EXIT_STATUS[has_passed]
        program = _program(options)
    except ValueError as error:
        parser.error(str(error))
    run(program)  # The program's own errors are no wrong usage.
    return 0


def _check(options: argparse.Namespace) -> tuple[Any, bool | None]:
    """The command's report, and whether the check has passed."""
    if options.command == "inspect":
        from .inspect import inspect

        inspection = inspect(options.checkpoint)
        return inspection, inspection.whole
    shared = {"ranks": options.ranks, "steps": options.steps, "timeout": options.timeout}
    if options.command == "verify":
        from .verify.loader import verify

        verification = verify(options.target, resume_ranks=options.resume_ranks, stock=options.stock, **shared)
        return verification, verification.exact
    program = _program(options)
    from .verify.script import verify_script

    verdict = verify_script(program, options.resume_args, **shared)
    return verdict, verdict.matches


def _program(options: argparse.Namespace) -> Program:
    words = options.program
    if words[:1] == ["--"]:  # argparse leaves it in.
        words = words[1:]
    names = ("stateful", "trust_checkpoint", "on_mismatch", "skip_errors")
    values = {name: getattr(options, name) for name in names}
    given = {name: value for name, value in values.items() if value is not None and value is not False}
    return Program(words, options.module, given)
