"""`verify`: does this loader resume exactly?

One set of processes runs the loader and saves, and another resumes, so that nothing but the checkpoints passes between
them.
"""

import tempfile
from functools import partial
from pathlib import Path

from ...errors import RankError
from ...process import is_distributed
from ...sources.replay import REPLAY_ADVICE
from .launch import FORK_IF_POSSIBLE, run_on_ranks
from .loop import DRAWS, LoaderFactory, LoopTrace, NoLoaderError, Trial, resolve
from .report import APPLY_ADVICE, STATE_ADVICE, Verification, loader_difference
from .resize import judge_resize
from .trace import StepPair, first_difference, pair_up, warnings_of


def verify(
    target: str | LoaderFactory,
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
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(target, steps, stock, resume_ranks != ranks, Path(folder))
        return _run_twice(trial, ranks, resume_ranks, timeout)


def _run_twice(trial: Trial, ranks: int, resume_ranks: int, timeout: float) -> Verification:
    # A function may be a lambda, which only a fork can hand over.
    start_method = FORK_IF_POSSIBLE if callable(trial.target) else "spawn"
    stage = "The first run"
    try:
        recorded = run_on_ranks(trial.record, ranks, timeout, start_method)
        if isinstance(recorded[0], NoLoaderError):
            raise ValueError(str(recorded[0]))
        points = recorded[0].save_points
        if not points:
            reason = "The epoch has fewer than two steps." if trial.resizes else "The loader gave no batch."
            return Verification(False, error=reason, advice=["Check its data and drop_last."])
        stage = "The resumed run"
        by_rank = run_on_ranks(partial(trial.resume, points), resume_ranks, timeout, start_method)
    except RankError as error:
        advice = str(error.__cause__ or "Raise the timeout, or find where it hangs.")  # The cause is the traceback.
        return Verification(False, error=f"{stage} failed. {error}", advice=[advice])

    *resumes, fresh = (list(traces) for traces in zip(*by_rank, strict=True))
    judge = judge_resize if trial.resizes else _judge
    report = judge(recorded, resumes, fresh, trial.stock)
    resumed = [trace for traces in resumes for trace in traces]
    report.resumed_after = [point.done for point in points]
    report.state_bytes = max(_state_bytes(checkpoint) for checkpoint in trial.folder.iterdir())
    report.seconds = max(trace.seconds for trace in resumed)
    report.method = "sought"
    if any(trace.replayed for trace in resumed):
        report.method = "replayed"
        report.advice.append(REPLAY_ADVICE)
    report.advice += [message for message in warnings_of(recorded + resumed) if message not in report.advice]
    return report


def _state_bytes(checkpoint: Path) -> int:
    return sum(path.stat().st_size for path in checkpoint.rglob("dl_*"))


def _judge(
    recorded: list[LoopTrace], resumes: list[list[LoopTrace]], fresh: list[LoopTrace], stock: bool
) -> Verification:
    """Each list of traces is by rank. `resumes` has one for each save, and `fresh` began at the start."""
    for point, resumed in zip(recorded[0].save_points, resumes, strict=True):
        if wrong := _compare(recorded, resumed, point.done):
            advice = APPLY_ADVICE if stock else _advice(wrong, resumed, unsteady=_compare(recorded, fresh, 0))
            return Verification(False, first_difference=loader_difference(wrong, point.done), advice=[advice])
    return Verification(True)


def _compare(recorded: list[LoopTrace], resumed: list[LoopTrace], done: int) -> StepPair | None:
    wanted = [trace.steps[done:] for trace in recorded]
    return first_difference(pair_up(wanted, [trace.steps for trace in resumed], done))


def _advice(wrong: StepPair, resumed: list[LoopTrace], unsteady: StepPair | None) -> str:
    if unsteady is not None:
        return (
            f"Even two runs from the start differ, in {loader_difference(unsteady, 0)['field']}. Something is "
            "unseeded, or kept outside the loader: draw from the global torch, NumPy or Python generator, and do not "
            "iterate over sets or the clock."
        )
    if wrong.fields == [DRAWS]:
        return "The batches are right, but reading them draws another amount of random numbers after a resume."
    if any(trace.replayed for trace in resumed):
        return "The order depends on more than the epoch. Seed the stream's own generator from set_epoch."
    return STATE_ADVICE
