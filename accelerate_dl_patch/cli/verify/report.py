"""The reports of `verify` and of `verify-script`.

Each serves a person, who prints it, a test, which asserts on it, and `--json`. So it holds plain values only.
"""

import textwrap
from dataclasses import dataclass, field
from typing import TypedDict

from .trace import StepPair

APPLY_ADVICE = "Call accelerate_dl_patch.apply() before accelerator.prepare."
STATE_ADVICE = (
    "Some state is not restored. A stream's state_dict() must hold its buffers and generators and count a sample "
    "before yielding it, and __iter__ must start from what load_state_dict() was given."
)


class LoaderDifference(TypedDict):
    resumed_after: int  # batches
    batch: int  # counted from the start of the run
    rank: int
    field: str


def loader_difference(pair: StepPair, resumed_after: int) -> LoaderDifference:
    name = pair.fields[0] if pair.fields else "the number of batches"
    return LoaderDifference(resumed_after=resumed_after, batch=pair.number, rank=pair.rank, field=name)


@dataclass
class Verification:
    """What `verify` returns. It is true if the resume was exact, and prints as a report."""

    exact: bool
    resumed_after: list[int] = field(default_factory=list)  # steps
    first_difference: LoaderDifference | None = None
    method: str | None = None  # "sought" or "replayed"
    seconds: float | None = None  # of the slowest resume, from `load_state` to the first batch
    state_bytes: int | None = None  # of the largest checkpoint's loader states, all ranks together
    error: str | None = None
    advice: list[str] = field(default_factory=list)
    # After a resume on another number of ranks, over the saved epoch and for the worst of the checkpoints:
    samples: int | None = None
    lost: int | None = None
    repeated: int | None = None

    def __bool__(self) -> bool:
        return self.exact

    def __str__(self) -> str:
        lines = ["The resume is exact." if self.exact else "The resume is NOT exact."]
        if self.error:
            lines.append(self.error)
        if self.samples is not None:
            lines.append(f"Of the epoch's {self.samples} samples, {self.lost} were lost and {self.repeated} repeated.")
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
        lines += [f"- {advice}" for advice in self.advice]
        return "\n".join(lines)


@dataclass(frozen=True)
class ScriptDifference:
    step: int  # counted from the start of the first run
    rank: int
    fields: list[str]  # of the batch; empty if the number of batches differs
    expected: str  # what the first run trained on
    found: str  # what the resumed run did


@dataclass(frozen=True)
class Verdict:
    """It has three outcomes, because a script that crashes or never saves has not been shown to resume wrongly."""

    matches: bool | None  # None if the command could not tell
    checkpoint: str | None = None
    saved_after: int | None = None  # steps
    steps_compared: int = 0
    first_difference: ScriptDifference | None = None
    cause: str | None = None  # the likely one of the difference, or the reason why the command could not tell
    notes: list[str] = field(default_factory=list)
    output: str = ""  # the script's last lines, if they may explain something

    def __str__(self) -> str:
        lines = self._outcome()
        if self.checkpoint is not None:
            lines.append(f"The checkpoint is {self.checkpoint}, saved after step {self.saved_after}.")
        lines += [f"- {note}" for note in self.notes]
        if self.output:
            lines.append("The script's last output:")
            lines.append(textwrap.indent(self.output, "    "))
        return "\n".join(lines)

    def _outcome(self) -> list[str]:
        if self.matches is None:
            return [f"Could not tell. {self.cause}"]
        difference = self.first_difference
        if difference is None:
            return [f"The batches match. Steps compared after the resume: {self.steps_compared}."]
        where = f"step {difference.step} on rank {difference.rank}"
        if difference.fields:
            where += f", in {', '.join(difference.fields)}"
        contrast = f"The first run trained on {difference.expected}, and the resumed run on {difference.found}."
        if difference.found == difference.expected:
            contrast = f"Both runs trained on {difference.expected}, but got other data there."
        return [f"The batches DIFFER, first at {where}.", contrast, f"Likely cause: {self.cause}"]
