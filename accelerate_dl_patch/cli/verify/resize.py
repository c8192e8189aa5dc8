"""`verify --resume-ranks`: a resume on another number of ranks.

The batches of the saved epoch cannot stay the same, so its samples are counted instead: each has to come once. The
later epochs have to be those of a fresh run on the new ranks.

A loader does not say which samples a batch holds. They are told apart by the checksums of those fields that are the
same in uninterrupted runs on both numbers of ranks. That leaves out random transforms, and fields that are padded.
"""

from collections import Counter

from .checksums import Checksums
from .loop import LoopTrace
from .report import APPLY_ADVICE, STATE_ADVICE, Verification, loader_difference
from .trace import TrainedStep, first_difference, pair_up

SampleKey = tuple[int | None, ...]  # the checksums of the fields that tell samples apart


def judge_resize(
    recorded: list[LoopTrace], resumes: list[list[LoopTrace]], fresh: list[LoopTrace], stock: bool
) -> Verification:
    """Each list of traces is by rank. `resumes` has one for each save, and `fresh` began at the start."""
    old = recorded[0]
    new = fresh[0]
    droppable = max(trace.droppable_steps * max(map(len, trace.first_epoch), default=0) for trace in (old, new))
    names = _telling_fields(_samples(old.first_epoch), _samples(new.first_epoch), droppable)
    if not names:
        error = f"Even uninterrupted epochs on {len(recorded)} and on {len(fresh)} ranks have other samples."
        advice = (
            "If every field is random or padded, add one with the sample's id. If there is one, the data is not split "
            "rightly over the ranks, or each epoch draws other samples."
        )
        return Verification(False, error=error, advice=[advice])

    in_old = _count(old.first_epoch, names)
    # With `drop_last`, the two uninterrupted epochs may lack different samples, and the resumed one others.
    known = in_old | _count(new.first_epoch, names)
    lost = repeated = 0
    difference = None
    for point, resumed in zip(old.save_points, resumes, strict=True):
        epoch = old.first_epoch[: point.done] + resumed[0].first_epoch
        got = _count(epoch, names)
        missing = (known - got).total()
        if missing > droppable:
            lost = max(lost, missing)
        allowed = known | Counter(set(got)) if droppable else known
        repeated = max(repeated, (got - allowed).total())
        wrong = first_difference(pair_up(_later_steps(fresh, names), _later_steps(resumed, names), len(epoch)))
        if wrong and not difference:
            difference = loader_difference(wrong, point.done)
    exact = not (lost or repeated or difference)
    report = Verification(exact, first_difference=difference, samples=in_old.total(), lost=lost, repeated=repeated)
    report.advice = _advice(report, stock, distinct=len(in_old))
    return report


def _advice(report: Verification, stock: bool, distinct: int) -> list[str]:
    advice = []
    if not report.exact and stock:
        advice.append(APPLY_ADVICE)
    elif report.lost or report.repeated:
        advice.append(STATE_ADVICE)
    elif report.first_difference:
        advice.append(
            "The saved epoch is whole, but a later one is not that of a fresh run on the new ranks. Let the order "
            "depend on a seed and the epoch alone, as FeistelSampler's does."
        )
    if report.samples and distinct < report.samples / 2:
        advice.append(
            f"Only {distinct} samples could be told apart, so some losses would not show. Add a field with the "
            "sample's id."
        )
    return advice


def _samples(steps: list[list[Checksums]]) -> list[Checksums]:
    return [sample for step in steps for sample in step]


def _telling_fields(old: list[Checksums], new: list[Checksums], droppable: int) -> list[str]:
    names = []
    for name in dict.fromkeys(name for sample in old for name in sample):
        in_old = {sample.get(name) for sample in old}
        in_new = {sample.get(name) for sample in new}
        unshared = max(len(in_old - in_new), len(in_new - in_old))
        if unshared <= min(droppable, len(in_old) // 2):
            names.append(name)
    return names


def _count(steps: list[list[Checksums]], names: list[str]) -> Counter[SampleKey]:
    return Counter(tuple(map(sample.get, names)) for sample in _samples(steps))


def _later_steps(traces: list[LoopTrace], names: list[str]) -> list[list[TrainedStep]]:
    """Each rank's steps, with a step's samples put together again as one batch of the fields in `names`."""

    def joined(samples: list[Checksums]) -> Checksums:
        return {name: hash(tuple(sample.get(name, 0) for sample in samples)) for name in names}

    return [[TrainedStep([joined(step.batches)]) for step in trace.steps] for trace in traces]
