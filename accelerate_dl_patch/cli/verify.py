"""`verify`: does this loader resume exactly?"""

import multiprocessing
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..errors import RankError
from ..sources.base import REPLAY_ADVICE
from .ranks import run_on_ranks
from .trial import DRAW, Run, Trial, resolve


@dataclass
class Verification:
    """What `verify` returns. It is true if the resume was exact, and prints as a report."""

    exact: bool
    resumed_after: list[int] = field(default_factory=list)  # steps
    first_difference: dict[str, Any] | None = None  # "resumed_after", "batch", "rank" and "field"
    method: str | None = None  # "sought" or "replayed"
    seconds: float | None = None  # of the slowest resume, from `load_state` to the first batch
    state_bytes: int | None = None  # of the largest checkpoint's loader states, all ranks together
    error: str | None = None
    advice: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.exact

    def __str__(self) -> str:
        lines = [f"The resume is {'exact' if self.exact else 'NOT exact'}.", *filter(None, [self.error])]
        if found := self.first_difference:
            lines.append(
                f"First difference: batch {found['batch']} on rank {found['rank']}, in {found['field']}, "
                f"when resumed after batch {found['resumed_after']}."
            )
        if self.method:
            lines.append(
                f"Resumed after batches {self.resumed_after}: {self.method}, in at most {self.seconds:.3f} s, "
                f"from {self.state_bytes} bytes of state."
            )
        return "\n".join(lines + [f"- {advice}" for advice in self.advice])


def verify(
    target: str | Callable[[], Any], *, ranks: int = 1, steps: int = 48, stock: bool = False, timeout: float = 600
) -> Verification:
    """Run a loader on local CPU ranks, checkpoint it, resume it in new processes, and compare.

    Args:
        target: A function that takes no argument and returns the DataLoader, or "module:function". The text form
            starts fresh interpreters, and so also finds an order that depends on string hashes.
        ranks: How many ranks to run.
        steps: How many steps to compare, over as many epochs as that takes.
        stock: Do the same without the patch.
        timeout: Seconds for each of the two runs.

    Raises:
        ValueError: An argument is wrong. A loader that fails is reported, not raised.
    """
    if ranks < 1 or steps < 2:
        raise ValueError(f"verify needs at least 1 rank and 2 steps, not {ranks} and {steps}.")
    if dist.is_available() and dist.is_initialized():
        raise ValueError("verify starts its own ranks. Call it outside of a distributed job.")
    resolve(target)
    forks = callable(target) and "fork" in multiprocessing.get_all_start_methods()
    launch = partial(
        run_on_ranks, count=ranks, timeout=timeout, context=multiprocessing.get_context("fork" if forks else "spawn")
    )
    with tempfile.TemporaryDirectory() as folder:
        trial, stage = Trial(target, steps, stock, Path(folder)), "The first run"
        try:
            recorded = launch(trial.record)
            if isinstance(recorded[0], str):
                raise ValueError(recorded[0])
            if not recorded[0].cuts:
                return Verification(False, error="The loader gave no batch.", advice=["Check its data and drop_last."])
            stage = "The resumed run"
            resumed = launch(partial(trial.resume, recorded[0].cuts))
        except RankError as error:
            return Verification(
                False,
                error=f"{stage} failed. {error}",
                advice=[str(error.__cause__ or "Raise the timeout, or find where it hangs.")],
            )
        size = max(sum(path.stat().st_size for path in saved.glob("dl_*")) for saved in Path(folder).iterdir())
    return _judge(recorded, resumed, size, stock)


def _first_difference(recorded: list[Run], again: list[Run], after: int) -> dict[str, Any] | None:
    found: list[dict[str, Any]] = []
    for rank, (first, second) in enumerate(zip(recorded, again, strict=True)):
        wanted = first.steps[after:]
        for place, (one, other) in enumerate(zip([*wanted, {}], [*second.steps, {}], strict=False)):
            if fields := [name for name in one | other if one.get(name) != other.get(name)]:
                name = fields[0] if one and other else "the number of batches"
                found.append({"resumed_after": after, "batch": after + place + 1, "rank": rank, "field": name})
                break
    return min(found, key=lambda each: each["batch"], default=None)


def _judge(recorded: list[Run], resumed: list[list[Run]], size: int, stock: bool) -> Verification:
    *resumes, repeats = (list(runs) for runs in zip(*resumed, strict=True))
    cuts = [cut[0] for cut in recorded[0].cuts]
    differences = [_first_difference(recorded, runs, cut) for cut, runs in zip(cuts, resumes, strict=True)]
    difference = next(filter(None, differences), None)
    every_run = [run for runs in resumes for run in runs]
    replayed = any(run.replayed for run in every_run)

    advice = []
    if difference and stock:
        advice.append("Call accelerate_dl_patch.apply() before accelerator.prepare.")
    elif difference and (unsteady := _first_difference(recorded, repeats, 0)):
        advice.append(
            f"Even two runs from the start differ, in {unsteady['field']}. Something is unseeded, or kept outside the "
            "loader: draw from the global torch, NumPy or Python generator, and do not iterate over sets or the clock."
        )
    elif difference and difference["field"] == DRAW:
        advice.append("The batches are right, but reading them draws another amount of random numbers after a resume.")
    elif difference and replayed:
        advice.append("The order depends on more than the epoch. Seed the stream's own generator from set_epoch.")
    elif difference:
        advice.append(
            "Some state is not restored. A stream's state_dict() must hold its buffers and generators and count a "
            "sample before yielding it, and __iter__ must start from what load_state_dict() was given."
        )
    heard = [text for run in [*recorded, *every_run] for text in run.warnings if "verify`" not in text]
    advice += dict.fromkeys([*([REPLAY_ADVICE] if replayed else []), *heard])
    method, seconds = "replayed" if replayed else "sought", max(run.seconds for run in every_run)
    return Verification(difference is None, cuts, difference, method, seconds, size, advice=advice)
