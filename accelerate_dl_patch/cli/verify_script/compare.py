"""The first step at which the resumed run differs from the first run, and its likely cause.

Only the batches' contents decide. The loader's epoch and batch numbers merely explain a difference, because a script
that steers its own sampler gets the right batches under other numbers.
"""

from dataclasses import dataclass, replace

from ..checksums import differing_fields
from .launch import Run
from .trace import Checkpoint, Step, Trace
from .verdict import Difference, Verdict

_REMEDY = "If it skips by a count of its own, make that the number of batches that it has had of the epoch."
_TOO_EARLY = f"The script goes on before the saved position, so samples are trained on again. {_REMEDY}"
_TOO_LATE = f"The script goes on beyond the saved position, so samples are lost. {_REMEDY}"


@dataclass(frozen=True)
class _Pair:
    """The same step on one rank, in both runs."""

    number: int
    rank: int
    first: Step
    resumed: Step | None  # None if the script had ended

    @property
    def fields(self) -> list[str]:
        if self.resumed is None or len(self.resumed.batches) != len(self.first.batches):
            return []
        found = []
        for one, other in zip(self.first.batches, self.resumed.batches, strict=True):
            found += differing_fields(one.checksums, other.checksums)
        return list(dict.fromkeys(found))

    @property
    def differs(self) -> bool:
        return self.resumed is None or not _has_same_batches(self.first, self.resumed)


def compare(first: Run, resumed: Run, saved: Checkpoint, loaded: Checkpoint, steps: int) -> Verdict:
    pairs = _pair_up(first, resumed, saved, loaded, steps)
    compared = len({pair.number for pair in pairs})
    warnings = list(dict.fromkeys(resumed.warnings + first.warnings))
    verdict = Verdict(True, saved.folder, saved.after_steps, compared, notes=warnings)
    wrong = next((pair for pair in pairs if pair.differs), None)
    if wrong is None:
        return replace(verdict, notes=_note_on_draws(pairs) + warnings)
    difference = Difference(wrong.number, wrong.rank, wrong.fields, _describe(wrong.first), _describe(wrong.resumed))
    cause = _likely_cause(wrong, first.traces[wrong.rank], saved.after_steps)
    return replace(verdict, matches=False, first_difference=difference, cause=cause)


def _pair_up(first: Run, resumed: Run, saved: Checkpoint, loaded: Checkpoint, steps: int) -> list[_Pair]:
    """In the order of steps, then of ranks."""
    pairs = []
    for place in range(steps):
        for rank, (before, after) in enumerate(zip(first.traces, resumed.traces, strict=True)):
            number = saved.after_steps + place + 1
            wanted = before.steps[number - 1]
            if loaded.after_steps + place < len(after.steps):
                found = after.steps[loaded.after_steps + place]
                if place == 0:
                    # A script that skips by `continue` is handed batches to drop.
                    found = replace(found, batches=found.batches[-len(wanted.batches) :])
                pairs.append(_Pair(number, rank, wanted, found))
            elif after.exit_status is not None:
                pairs.append(_Pair(number, rank, wanted, None))
    return pairs


def _has_same_batches(one: Step, other: Step) -> bool:
    return [batch.checksums for batch in one.batches] == [batch.checksums for batch in other.batches]


def _describe(step: Step | None) -> str:
    if step is None:
        return "nothing"
    first = step.batches[0]
    if len(step.batches) == 1:
        return f"batch {first.number} of epoch {first.epoch}"
    return f"{len(step.batches)} batches from batch {first.number} of epoch {first.epoch}"


def _likely_cause(pair: _Pair, first_run: Trace, saved_after: int) -> str:
    if pair.resumed is None:
        return "The resumed script ended early. Check the step and the epoch that it works out from the checkpoint."
    wanted = pair.first.batches[0]
    found = pair.resumed.batches[0]
    if found.place != wanted.place:
        if pair.number > saved_after + 1:
            return (
                "The script resumed at the right batch, but ended the epoch at another, or skipped again. "
                "Skip only in the first epoch after the resume, and count the skipped batches as part of it."
            )
        return _TOO_EARLY if found.place < wanted.place else _TOO_LATE
    if len(pair.resumed.batches) != len(pair.first.batches):
        return "The script takes another number of batches for a step. Keep the gradient accumulation as it was."
    return _cause_of_other_data(pair, pair.resumed, first_run, saved_after)


def _cause_of_other_data(pair: _Pair, resumed: Step, first_run: Trace, saved_after: int) -> str:
    """The loader is at the right place, and gives other data there."""
    wanted = pair.first.batches[0]
    for number, step in enumerate(first_run.steps, 1):
        if step.batches[0].epoch == wanted.epoch and _has_same_batches(step, resumed):
            return (
                f"These are the batches of the first run's step {number}, so the data has not gone on from where it "
                "was. Check the state_dict() and load_state_dict() of the dataset or the sampler."
            )
    if not first_run.saves and resumed.draws != pair.first.draws:
        return (
            f"Rank {pair.rank} took no part in the save, so its random generators are not restored. These are probably "
            "the same samples with other random transforms: switch those off to make sure. To keep them too, save on "
            "all ranks or seed the ranks alike."
        )
    if len(pair.fields) < len(wanted.checksums):
        return (
            "Some fields are the same, so these are probably the same samples with other random transforms. Draw from "
            "the global torch, NumPy or Python generator, and save on all ranks or seed them alike."
        )
    if wanted.number == 1 and pair.number > saved_after + 1:
        return (
            "The saved epoch ended rightly, but the next has another order or other random transforms. Seed the "
            "sampler from the epoch, and do the same random work between epochs after a resume as before it."
        )
    return (
        "The loader is at the right place, but its order or its random transforms are others. Seed whatever builds "
        "and shuffles the data, and save on all ranks or seed them alike. `verify` tests the loader by itself."
    )


def _note_on_draws(pairs: list[_Pair]) -> list[str]:
    for pair in pairs:
        if pair.resumed is not None and pair.resumed.draws != pair.first.draws:
            return [
                f"Torch's random generator differs from step {pair.number} on rank {pair.rank}, so dropout and noise "
                "are not those of the first run."
            ]
    return []
