"""A script that resumes elsewhere than it stopped hears so once, and one that resumes rightly hears nothing."""

from itertools import islice

import datasets
import pytest
import torch
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

import accelerate_dl_patch
from tests.support.harness import alone, make_accelerator, warnings_in


def train(folder, resume=None, stateful=False, window=1, batch=1, **options):
    """One epoch of 12 samples, saved after 4 steps. `resume(accelerator, loader)` gives the resumed run's batches."""
    accelerate_dl_patch.apply(**options)
    accelerator = make_accelerator(stateful)
    set_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer, loader = accelerator.prepare(
        torch.optim.SGD(model.parameters(), 0.1), DataLoader(range(12), batch, True)
    )
    if resume:
        accelerator.load_state(folder)
    batches, seen = iter(resume(accelerator, loader) if resume else loader), []
    while fetched := list(islice(batches, window)):
        model(torch.ones(1)).backward()  # Only the optimizer's step shows that this trains.
        optimizer.step()
        seen += torch.cat(fetched).tolist()
        if not resume and len(seen) == 4:
            accelerator.save_state(folder)
    return seen if resume else seen[4:]


def skipping(count):
    return lambda accelerator, loader: accelerator.skip_first_batches(loader, count)


def as_it_is(accelerator, loader):
    return loader


def by_continue(accelerator, loader):
    return (batch for step, batch in enumerate(loader) if step >= 4)


def after_a_peek(accelerator, loader):
    list(islice(loader, 3))
    return loader


@pytest.mark.parametrize(
    ("resume", "options", "step"),
    [(skipping(7), {}, 8), (skipping(2), {}, 3), (skipping(0), {}, 1), (skipping(2), {"window": 4}, 6)],
    ids=["further", "not as far", "from the top", "not as far, in windows"],
)
def test_a_skip_to_another_step_goes_there_and_is_told_both_steps_and_the_line(resume, options, step, tmp_path):
    wanted = alone(lambda: train(tmp_path, **options))
    seen, (warning,) = alone(warnings_in, lambda: train(tmp_path, resume, **options))
    assert seen != wanted
    assert f"after step 4 of epoch 0, but the script went on training at step {step}," in warning
    assert f"{__file__}:" in warning
    assert "not recognised" not in warning
    assert "skip_first_batches(loader, 4)" in warning


@pytest.mark.parametrize(
    ("resume", "options"),
    [
        (skipping(4), {}),
        (skipping(4), {"window": 4}),
        (by_continue, {}),
        (by_continue, {"window": 4}),
        (by_continue, {"stateful": True}),
        (as_it_is, {}),
        (as_it_is, {"window": 4}),
        (after_a_peek, {}),
        (as_it_is, {"stateful": True}),
        (after_a_peek, {"stateful": True}),
        (skipping(7), {"trust_checkpoint": True}),
        (skipping(0), {"trust_checkpoint": True}),
    ],
)
def test_a_right_resume_is_quiet(resume, options, tmp_path):
    wanted = alone(lambda: train(tmp_path, **options))
    assert alone(warnings_in, lambda: train(tmp_path, resume, **options)) == (wanted, [])


@pytest.mark.parametrize(("count", "is_right"), [(4, True), (2, True), (3, False)])
def test_after_a_resize_the_count_may_be_the_old_or_the_converted_one(count, is_right, tmp_path):
    wanted = alone(train, tmp_path)
    seen, told = alone(warnings_in, lambda: train(tmp_path, skipping(count), batch=2))
    assert (seen == wanted, not told) == (is_right, is_right)


def epochs(folder, first=0, saves_at=None, trains=True):
    accelerator = make_accelerator()
    set_seed(0)
    loader, evaluation = accelerator.prepare(DataLoader(range(6), shuffle=True), DataLoader(range(2)))
    if first:
        accelerator.load_state(folder)
    for epoch in range(first, 2):
        loader.set_epoch(epoch)
        for step, _ in enumerate(loader, 1):
            if trains:
                accelerator.backward(torch.ones(1, requires_grad=True).sum())
            if (epoch, step) == saves_at:
                accelerator.save_state(folder)
        list(evaluation)


@pytest.mark.parametrize(
    ("step", "said"), [(3, "the rest of the saved epoch is lost"), (6, "left that evaluation out")]
)
def test_going_on_with_the_next_epoch_is_told_what_it_leaves_out(step, said, tmp_path):
    alone(epochs, tmp_path, 0, (0, step))
    _, (warning,) = alone(warnings_in, epochs, tmp_path, 1)
    assert said in warning


def test_a_script_that_never_trains_is_told_of_the_evaluation_too(tmp_path):
    alone(epochs, tmp_path, 0, (0, 6), False)
    _, (warning,) = alone(warnings_in, epochs, tmp_path, 1, None, False)
    assert "left that evaluation out" in warning


def rows(seed):
    return datasets.Dataset.from_dict({"id": range(48)}).to_iterable_dataset(8).shuffle(seed=seed, buffer_size=4)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_unseeded_shuffle_resumes_without_loss(workers, tmp_path):
    def run(resume):
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(DataLoader(rows(None), 3, num_workers=workers))
        if resume:
            accelerator.load_state(tmp_path)
        batches = iter(loader)
        if not resume:
            list(islice(batches, 5))
            accelerator.save_state(tmp_path)
        return [batch["id"].tolist() for each in (batches, loader) for batch in each]

    assert alone(run, False) == alone(run, True)
