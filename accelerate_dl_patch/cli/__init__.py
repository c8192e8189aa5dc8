"""The command line: `verify`, `verify-script`, `inspect` and `run`.

Each command has a module of its own, which is imported only when it is asked for, because most of them import torch.
A command raises `ValueError` for wrong usage, and otherwise returns a report that prints as text or as JSON.
"""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from .arguments import make_parser, with_resume_args_joined
from .run import Program, find_executable, run


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    if arguments is None:
        arguments = sys.argv[1:]
    options = parser.parse_args(with_resume_args_joined(arguments))
    try:
        if options.command == "verify":
            return _verify(options)
        if options.command == "verify-script":
            return _verify_script(options)
        if options.command == "inspect":
            return _inspect(options)
        program = _program(options)
    except ValueError as error:
        parser.error(str(error))
    run(program)  # The program's own errors are no wrong usage.
    return 0


def _verify(options: argparse.Namespace) -> int:
    from .verify import verify

    _look_in_current_folder()
    report = verify(
        options.target,
        ranks=options.ranks,
        resume_ranks=options.resume_ranks,
        steps=options.steps,
        stock=options.stock,
        timeout=options.timeout,
    )
    _show(report, options)
    return 0 if report.exact else 1


def _verify_script(options: argparse.Namespace) -> int:
    program = _program(options)
    if program.executable is not None:
        name = program.command[0]
        if not os.path.isfile(name):
            raise ValueError(f"{name} is a command. Give verify-script the Python script, and use --ranks.")
        program = dataclasses.replace(program, executable=None)  # The script is watched from inside its process.
    from .verify_script.runs import verify_script

    verdict = verify_script(
        program, options.resume_args, ranks=options.ranks, steps=options.steps, timeout=options.timeout
    )
    _show(verdict, options)
    return verdict.exit_status


def _inspect(options: argparse.Namespace) -> int:
    from .inspect import inspect

    report = inspect(options.checkpoint)
    _show(report, options)
    return 0 if report.whole else 1


def _program(options: argparse.Namespace) -> Program:
    if options.module:
        _look_in_current_folder()
    words = options.program
    if words[:1] == ["--"]:  # argparse leaves it in.
        words = words[1:]
    may_be_command = bool(words) and not options.module
    program = Program(
        command=tuple(words),
        is_module=options.module,
        stateful=options.stateful,
        trust_checkpoint=options.trust_checkpoint,
        on_mismatch=options.on_mismatch,
        executable=find_executable(words[0]) if may_be_command else None,
    )
    program.check()
    return program


def _look_in_current_folder() -> None:
    """A console script, unlike `python -m`, does not import from there."""
    sys.path.insert(0, "")


def _show(report: Any, options: argparse.Namespace) -> None:
    if options.json:
        print(json.dumps(dataclasses.asdict(report), indent=2))
    else:
        print(report)
