"""The likely cause of the first difference that `verify-script` has found."""

from .trace import RankTrace, StepPair

_REMEDY = "If it skips by a count of its own, make that the number of batches that it has had of the epoch."
_TOO_EARLY = f"The script goes on before the saved position, so samples are trained on again. {_REMEDY}"
_TOO_LATE = f"The script goes on beyond the saved position, so samples are lost. {_REMEDY}"


def likely_cause(pair: StepPair, first_run: RankTrace, saved_after: int) -> str:
    if not pair.found.batches:
        return "The resumed script ended early. Check the step and the epoch that it works out from the checkpoint."
    wanted = pair.wanted.places[0]
    found = pair.found.places[0]
    if found != wanted:
        if pair.number > saved_after + 1:
            return (
                "The script resumed at the right batch, but ended the epoch at another, or skipped again. "
                "Skip only in the first epoch after the resume, and count the skipped batches as part of it."
            )
        return _TOO_EARLY if found < wanted else _TOO_LATE
    if len(pair.found.batches) != len(pair.wanted.batches):
        return "The script takes another number of batches for a step. Keep the gradient accumulation as it was."

    # The loader is at the right place, and gives other data there.
    epoch, number_in_epoch = wanted
    for number, step in enumerate(first_run.steps, 1):
        if step.places[0][0] == epoch and step == pair.found:
            return (
                f"These are the batches of the first run's step {number}, so the data has not gone on from where it "
                "was. Check the state_dict() and load_state_dict() of the dataset or the sampler."
            )
    if not first_run.saves and pair.found.rng_state != pair.wanted.rng_state:
        return (
            f"Rank {pair.rank} took no part in the save, so its random generators are not restored. These are probably "
            "the same samples with other random transforms: switch those off to make sure. To keep them too, save on "
            "all ranks or seed the ranks alike."
        )
    if len(pair.fields) < len(pair.wanted.batches[0]):
        return (
            "Some fields are the same, so these are probably the same samples with other random transforms. Draw from "
            "the global torch, NumPy or Python generator, and save on all ranks or seed them alike."
        )
    if number_in_epoch == 1 and pair.number > saved_after + 1:
        return (
            "The saved epoch ended rightly, but the next has another order or other random transforms. Seed the "
            "sampler from the epoch, and do the same random work between epochs after a resume as before it."
        )
    return (
        "The loader is at the right place, but its order or its random transforms are others. Seed whatever builds "
        "and shuffles the data, and save on all ranks or seed them alike. `verify` tests the loader by itself."
    )
