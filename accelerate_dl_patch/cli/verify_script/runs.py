"""The two runs of `verify-script`, and whether they can be compared at all.

The steps that the first run takes after its checkpoint are what the resumed run has to repeat. So no third,
uninterrupted run is needed, and a script that sets no seed can be checked too.
"""

import shlex
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from ..run import Program
from .compare import compare
from .launch import Launcher, Run
from .trace import Checkpoint, Saved
from .verdict import Verdict

_PLACEHOLDER = "{checkpoint}"


class _CannotTellError(Exception):
    def __init__(self, reason: str, run: Run) -> None:
        super().__init__(reason)
        self.run = run


def verify_script(program: Program, resume_args: str, *, ranks: int, steps: int, timeout: float) -> Verdict:
    """Raises `ValueError` if an argument is wrong. A script that fails is reported, not raised."""
    if ranks < 1 or steps < 1 or not timeout > 0:
        raise ValueError(f"--ranks, --steps and --timeout must be positive, not {ranks}, {steps} and {timeout:g}.")
    try:
        added = shlex.split(resume_args)
    except ValueError as error:
        raise ValueError(f"--resume-args cannot be split into words ({error}). Quote it as for a shell.") from error
    try:
        with tempfile.TemporaryDirectory() as folder:
            return _run_twice(Launcher(ranks, timeout), program, added, steps, Path(folder))
    except _CannotTellError as error:
        warnings = list(dict.fromkeys(error.run.warnings))
        return Verdict(None, cause=str(error), notes=warnings, output=error.run.output)


def _run_twice(launcher: Launcher, program: Program, added: list[str], most_steps: int, folder: Path) -> Verdict:
    _announce(f"Running {program.command[0]} until it is past its first checkpoint.")
    first = launcher.run(program, most_steps, resumes=False, folder=folder / "first")
    saves = _saves_of(first)
    saved = saves[0]
    steps = min(most_steps, *(len(each.steps) - saved.after_steps for each in first.traces))
    if steps < 1:
        raise _CannotTellError(
            f"The script took no step after its first checkpoint. {_why_it_ended(first)} Make it save earlier, or "
            "train for longer.",
            first,
        )

    added = [word.replace(_PLACEHOLDER, saved.folder) for word in added]
    _announce(f"Running it again with: {shlex.join(added)}")
    resuming = replace(program, command=(*program.command, *added))
    resumed = launcher.run(resuming, steps, resumes=True, folder=folder / "resumed")
    loaded = _load_of(resumed, saves)
    verdict = compare(first, resumed, saved, loaded, steps)
    if verdict.steps_compared == 0:
        raise _CannotTellError(f"The resumed run took no step. {_why_it_ended(resumed)}", resumed)
    if verdict.matches and verdict.steps_compared < steps:
        note = f"The resumed run took only {verdict.steps_compared} of {steps} steps. {_why_it_ended(resumed)}"
        return replace(verdict, notes=[note, *verdict.notes])
    return verdict


def _saves_of(first: Run) -> list[Saved]:
    """The first checkpoint, under each name that the script has given it."""
    saves = [save for each in first.traces for save in each.saves]
    steps = len(first.traces[0].steps)
    if first.failure is not None:
        progress = f"Steps taken: {steps}. Checkpoints saved: {min(len(saves), 1)}."
        remedy = "Make sure that it runs by itself and saves early, or raise --timeout."
        raise _CannotTellError(f"The first run {first.failure}. {progress} {remedy}", first)
    if saves:
        return saves
    if any(each.held for each in first.traces):
        raise _CannotTellError(
            f"The script saved no checkpoint. {_why_it_ended(first)} Give it an empty output folder.", first
        )
    if steps == 0:
        raise _CannotTellError(
            "The script was not seen to train on a batch. Its loader has to go through accelerator.prepare or Trainer, "
            "in the process that this command starts: leave out torchrun and accelerate launch, and use --ranks.",
            first,
        )
    raise _CannotTellError(
        f"The script ended after step {steps} and saved no checkpoint on the way. Pass the arguments that make it "
        "call accelerator.save_state, or Trainer's --save_steps without --save_only_model.",
        first,
    )


def _load_of(resumed: Run, saves: list[Saved]) -> Checkpoint:
    if resumed.failure is not None:
        raise _CannotTellError(f"The resumed run {resumed.failure}. Check --resume-args and its output.", resumed)
    loads = [each.loads[-1] for each in resumed.traces if each.loads]
    if not loads:
        raise _CannotTellError(
            f"The second run loaded no checkpoint. {_why_it_ended(resumed)} Pass --resume-args that make the script "
            f"load {saves[0].folder}.",
            resumed,
        )
    loaded = loads[0]
    if not any(map(loaded.is_same, saves)):
        raise _CannotTellError(
            f"The second run loaded {loaded.folder}, but the first had saved {saves[0].folder}. Give the script an "
            f"empty output folder, or use {_PLACEHOLDER} in --resume-args.",
            resumed,
        )
    return loaded


def _why_it_ended(run: Run) -> str:
    for each in run.traces:
        if each.held is not None:
            return f"It was stopped because {each.held.reason}."
    return "It ran to its end."


def _announce(message: str) -> None:
    print(message, file=sys.stderr)  # Standard output is for the report, which may be JSON.
