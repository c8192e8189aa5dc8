"""What `verify` returns.

One record serves a person, who prints it, a test, which asserts on it, and `--json`. So it holds plain values only.
"""

from dataclasses import dataclass, field
from typing import TypedDict


class Difference(TypedDict):
    resumed_after: int  # batches
    batch: int  # counted from the start of the run
    rank: int
    field: str


@dataclass
class Verification:
    """What `verify` returns. It is true if the resume was exact, and prints as a report."""

    exact: bool
    resumed_after: list[int] = field(default_factory=list)  # steps
    first_difference: Difference | None = None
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
