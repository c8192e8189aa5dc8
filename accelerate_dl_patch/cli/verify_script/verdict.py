"""The report of `verify-script`.

It has three outcomes, because a script that crashes or never saves has not been shown to resume wrongly. The text
form is for people, and the fields are what `--json` prints.
"""

import textwrap
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Difference:
    step: int  # counted from the start of the first run
    rank: int
    fields: list[str]  # of the batch; empty if the number of batches differs
    expected: str  # what the first run trained on
    found: str  # what the resumed run did


@dataclass(frozen=True)
class Verdict:
    matches: bool | None  # None if the command could not tell
    checkpoint: str | None = None
    saved_after: int | None = None  # steps
    steps_compared: int = 0
    first_difference: Difference | None = None
    cause: str | None = None  # the likely one of the difference, or the reason why the command could not tell
    notes: list[str] = field(default_factory=list)
    output: str = ""  # the script's last lines, if they may explain something

    @property
    def exit_status(self) -> int:
        return {True: 0, False: 1, None: 2}[self.matches]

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
