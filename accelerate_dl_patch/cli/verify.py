"""`verify`: does this loader resume exactly?

One set of processes runs the loader and saves, and another resumes, so that nothing but the checkpoints passes between
them. What they do, and how it is judged, is in `trial.py`, or in `resize.py` for another number of ranks.
"""

import multiprocessing
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import RankError
from ..process import is_distributed
from ..sources.replay import REPLAY_ADVICE
from .ranks import run_on_ranks
from .report import Verification
from .resize import Resize
from .target import NoLoaderError, Target, resolve
from .trial import Run, Trial


def verify(
    target: Target,
    *,
    ranks: int = 1,
    resume_ranks: int | None = None,
    steps: int = 48,
    stock: bool = False,
    timeout: float = 600,
) -> Verification:
    """Run a loader on local CPU ranks, checkpoint it, resume it in new processes, and compare.

    Args:
        target: A function that takes no argument and returns the DataLoader, or "module:function". The text form
            starts fresh interpreters, and so also finds an order that depends on string hashes.
        ranks: How many ranks to run.
        resume_ranks: How many ranks to resume on, if not as many. The whole first epoch is then read. Each of its
            samples has to come once, and the later epochs have to be those of a fresh run on these ranks.
        steps: How many steps to compare, over as many epochs as that takes.
        stock: Do the same without the patch.
        timeout: Seconds for each of the two runs.

    Raises:
        ValueError: An argument is wrong. A loader that fails is reported, not raised.
    """
    if resume_ranks is None:
        resume_ranks = ranks
    fewest_ranks = min(ranks, resume_ranks)
    if fewest_ranks < 1 or steps < 2:
        raise ValueError(f"verify needs at least 1 rank and 2 steps, not {fewest_ranks} and {steps}.")
    if is_distributed():
        raise ValueError("verify starts its own ranks. Call it outside of a distributed job.")
    resolve(target)
    kind = Trial if resume_ranks == ranks else Resize
    with tempfile.TemporaryDirectory() as folder:
        return _carry_out(kind(target, steps, stock, Path(folder)), ranks, resume_ranks, timeout)


def _carry_out(trial: Trial | Resize, ranks: int, resume_ranks: int, timeout: float) -> Verification:
    launch = partial(run_on_ranks, timeout=timeout, context=_context_for(trial.target))
    try:
        recorded = launch(partial(_record, trial), ranks)
    except RankError as error:
        return _failed("The first run", error)
    if isinstance(recorded[0], NoLoaderError):
        raise ValueError(str(recorded[0]))
    cuts = recorded[0].cuts
    if not cuts:
        error_text = "The loader gave no batch." if ranks == resume_ranks else "The epoch has fewer than two steps."
        return Verification(False, error=error_text, advice=["Check its data and drop_last."])
    try:
        by_rank = launch(partial(trial.resume, cuts), resume_ranks)
    except RankError as error:
        return _failed("The resumed run", error)

    *resumes, from_start = (list(runs) for runs in zip(*by_rank, strict=True))
    report = trial.judge(recorded, resumes, from_start)
    report.resumed_after = [cut.done for cut in cuts]
    report.state_bytes = max(_state_bytes(checkpoint) for checkpoint in trial.folder.iterdir())
    _add_observations(report, recorded, [run for runs in resumes for run in runs])
    return report


def _context_for(target: Target) -> Any:
    """A function may be a lambda, which only a fork can hand over."""
    if callable(target) and "fork" in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("fork")
    return multiprocessing.get_context("spawn")


def _record(trial: Trial | Resize) -> Run | NoLoaderError:
    """Wrong usage comes back as a value, because all that a rank raises counts as the loader's failure."""
    try:
        return trial.record()
    except NoLoaderError as error:
        return error


def _failed(stage: str, error: RankError) -> Verification:
    traceback = error.__cause__
    advice = str(traceback) if traceback else "Raise the timeout, or find where it hangs."
    return Verification(False, error=f"{stage} failed. {error}", advice=[advice])


def _state_bytes(checkpoint: Path) -> int:
    return sum(path.stat().st_size for path in checkpoint.glob("dl_*"))


def _add_observations(report: Verification, recorded: list[Run], resumed: list[Run]) -> None:
    report.seconds = max(run.seconds for run in resumed)
    report.method = "sought"
    if any(run.replayed for run in resumed):
        report.method = "replayed"
        report.advice.append(REPLAY_ADVICE)
    for run in recorded + resumed:
        report.advice += [message for message in run.warnings if message not in report.advice]
