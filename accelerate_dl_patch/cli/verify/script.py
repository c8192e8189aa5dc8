"""The two runs of `verify-script`, and whether they can be compared at all.

The steps that the first run takes after its checkpoint are what the resumed run has to repeat. So no third,
uninterrupted run is needed, and a script that sets no seed can be checked too.
"""

import math
import os
import shlex
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..run import Program
from .causes import likely_cause
from .launch import FORK_IF_POSSIBLE, in_new_interpreter, launch
from .report import ScriptDifference, Verdict
from .trace import RankTrace, StepPair, TracedCheckpoint, TrainedStep, first_difference, pair_up, warnings_of
from .watch import ScriptWatcher

_PLACEHOLDER = "{checkpoint}"


class _CannotTellError(Exception):
    def __init__(self, reason: str, traces: list[RankTrace]) -> None:
        shown = next((trace for trace in traces if trace.exit_status), traces[0])
        self.verdict = Verdict(None, cause=reason, notes=warnings_of(traces), output=shown.output)


def verify_script(program: Program, resume_args: str, *, ranks: int, steps: int, timeout: float) -> Verdict:
    """Raises `ValueError` if an argument is wrong. A script that fails is reported, not raised."""
    if program.executable and not os.path.isfile(program.name):
        raise ValueError(f"{program.name} is a command. Give verify-script the Python script, and use --ranks.")
    if ranks < 1 or steps < 1 or not timeout > 0:
        raise ValueError(f"--ranks, --steps and --timeout must be positive, not {ranks}, {steps} and {timeout:g}.")
    try:
        added = shlex.split(resume_args)
    except ValueError as error:
        raise ValueError(f"--resume-args cannot be split into words ({error}). Quote it as for a shell.") from error
    try:
        return _run_twice(program, added, ranks, steps, timeout)
    except _CannotTellError as error:
        return error.verdict


def _run_twice(program: Program, added: list[str], ranks: int, most_steps: int, timeout: float) -> Verdict:
    # Standard output is for the report, which may be JSON.
    print(f"Running {program.name} until it is past its first checkpoint.", file=sys.stderr)
    first = _run(ScriptWatcher(program, most_steps, resumes=False), ranks, timeout)
    saves = _saves_of(first)
    saved = saves[0]
    steps = min(most_steps, *(len(trace.steps) - saved.after_steps for trace in first))
    if steps < 1:
        remedy = "Make it save earlier, or train for longer."
        raise _CannotTellError(f"The script took no step after its first checkpoint. {_ending(first)} {remedy}", first)

    added = [word.replace(_PLACEHOLDER, saved.folder) for word in added]
    print(f"Running it again with: {shlex.join(added)}", file=sys.stderr)
    resuming = replace(program, command=[*program.command, *added])
    resumed = _run(ScriptWatcher(resuming, steps, resumes=True), ranks, timeout)
    pairs = _pair_up(first, resumed, saved, _load_of(resumed, saves), steps)
    if not pairs:
        raise _CannotTellError(f"The resumed run took no step. {_ending(resumed)}", resumed)

    compared = len({pair.number for pair in pairs})
    verdict = Verdict(True, saved.folder, saved.after_steps, compared, notes=warnings_of(resumed + first))
    if wrong := first_difference(pairs):
        difference = ScriptDifference(wrong.number, wrong.rank, wrong.fields, _name(wrong.wanted), _name(wrong.found))
        cause = likely_cause(wrong, first[wrong.rank], saved.after_steps)
        return replace(verdict, matches=False, first_difference=difference, cause=cause)
    notes = []
    if compared < steps:
        notes.append(f"The resumed run took only {compared} of {steps} steps. {_ending(resumed)}")
    if other_draws := next((pair for pair in pairs if pair.found.rng_state != pair.wanted.rng_state), None):
        notes.append(
            f"Torch's random generator differs from step {other_draws.number} on rank {other_draws.rank}, so dropout "
            "and noise are not those of the first run."
        )
    return replace(verdict, notes=notes + verdict.notes)


def _run(watcher: ScriptWatcher, ranks: int, timeout: float) -> list[RankTrace]:
    traces = launch(partial(_start_rank, watcher, ranks), ranks, timeout, FORK_IF_POSSIBLE, _is_done, sweep=True)
    failed = next((rank for rank, trace in enumerate(traces) if trace.exit_status), None)
    if failed is not None:
        failure = f"failed: rank {failed} exited with {traces[failed].exit_status}"
    elif not _is_done(traces):
        failure = f"was not done after {timeout:g} s"
    else:
        return traces
    if watcher.resumes:
        raise _CannotTellError(f"The resumed run {failure}. Check --resume-args and its output.", traces)
    progress = f"Steps taken: {len(traces[0].steps)}. Checkpoints saved: {int(any(trace.saves for trace in traces))}."
    remedy = "Make sure that it runs by itself and saves early, or raise --timeout."
    raise _CannotTellError(f"The first run {failure}. {progress} {remedy}", traces)


def _start_rank(watcher: ScriptWatcher, ranks: int, trace_path: Path) -> None:
    if ranks > 1:
        os.environ.update(ACCELERATE_USE_CPU="true", CUDA_VISIBLE_DEVICES="")
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    in_new_interpreter(watcher.run, trace_path)


def _is_done(traces: list[RankTrace]) -> bool:
    if any(trace.exit_status for trace in traces):
        return True
    # Where only the main process saves, the others are never stopped. They only have to get as far as it did.
    enough = min((len(trace.steps) for trace in traces if trace.stopped), default=math.inf)
    return all(trace.is_over or len(trace.steps) >= enough for trace in traces)


def _saves_of(first: list[RankTrace]) -> list[TracedCheckpoint]:
    """The first checkpoint, under each name that the script has given it."""
    if saves := [save for trace in first for save in trace.saves]:
        return saves
    steps = len(first[0].steps)
    if any(trace.stopped for trace in first):
        reason = f"The script saved no checkpoint. {_ending(first)} Give it an empty output folder."
    elif steps == 0:
        reason = (
            "The script was not seen to train on a batch. Its loader has to go through accelerator.prepare or Trainer, "
            "in the process that this command starts: leave out torchrun and accelerate launch, and use --ranks."
        )
    else:
        reason = (
            f"The script ended after step {steps} and saved no checkpoint on the way. Pass the arguments that make it "
            "call accelerator.save_state, or Trainer's --save_steps without --save_only_model."
        )
    raise _CannotTellError(reason, first)


def _load_of(resumed: list[RankTrace], saves: list[TracedCheckpoint]) -> TracedCheckpoint:
    loads = [trace.loads[-1] for trace in resumed if trace.loads]
    if not loads:
        remedy = f"Pass --resume-args that make the script load {saves[0].folder}."
        raise _CannotTellError(f"The second run loaded no checkpoint. {_ending(resumed)} {remedy}", resumed)
    loaded = loads[0]
    if not any(map(loaded.is_same, saves)):
        problem = f"The second run loaded {loaded.folder}, but the first had saved {saves[0].folder}."
        remedy = f"Give the script an empty output folder, or use {_PLACEHOLDER} in --resume-args."
        raise _CannotTellError(f"{problem} {remedy}", resumed)
    return loaded


def _pair_up(
    first: list[RankTrace], resumed: list[RankTrace], saved: TracedCheckpoint, loaded: TracedCheckpoint, steps: int
) -> list[StepPair]:
    wanted = [trace.steps[saved.after_steps :][:steps] for trace in first]
    found = [trace.steps[loaded.after_steps :][:steps] for trace in resumed]
    for rank, own in enumerate(found):
        if own:
            # A script that skips by `continue` is handed batches to drop.
            kept = len(wanted[rank][0].batches)
            own[0] = replace(own[0], batches=own[0].batches[-kept:], places=own[0].places[-kept:])
    # A missing step counts only if the script has ended by itself.
    pairs = pair_up(wanted, found, saved.after_steps)
    return [pair for pair in pairs if pair.found.batches or resumed[pair.rank].exit_status is not None]


def _name(step: TrainedStep) -> str:
    if not step.batches:
        return "nothing"
    epoch, number = step.places[0]
    several = f"{len(step.batches)} batches from " if len(step.batches) > 1 else ""
    return f"{several}batch {number} of epoch {epoch}"


def _ending(traces: list[RankTrace]) -> str:
    reason = next((trace.stopped for trace in traces if trace.stopped), None)
    return f"It was stopped because {reason}." if reason else "It ran to its end."
