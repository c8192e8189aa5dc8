"""Which loader gets which position, and what happens if its data has changed."""

from itertools import islice

import pytest
import torch
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

import accelerate_dl_patch
from tests.support.data import Augmented, StatefulStream, Stream
from tests.support.harness import (
    Script,
    alone,
    make_accelerator,
    on_ranks,
    outcome,
    warnings_in,
)
from tests.support.saves import CUT, saving

pytestmark = pytest.mark.matrix


# Other loaders, other data


def three_loaders(names, folder, load_after=None):
    """Saves if `load_after` is None. Returns what the training loader gives after its third step."""
    makers = {
        "train": lambda: DataLoader(Augmented(20), 2, shuffle=True),
        "validation": lambda: DataLoader(range(6), 2),
        "longer validation": lambda: DataLoader(range(8), 2),
        "stream": lambda: DataLoader(Stream(6), 2),
    }
    accelerator, loaders = make_accelerator(stateful=True), {}
    set_seed(0)
    for place, name in enumerate([*names, None]):
        if place == load_after:
            accelerator.load_state(folder)
        if name:
            loaders[name] = accelerator.prepare(makers[name]())
    batches = iter(loaders["train"])
    if load_after is None:
        kept = iter(loaders["validation"])
        next(kept)
        accelerator.backward(torch.ones(1, requires_grad=True).sum())
        kept.close()
        for _ in islice(batches, 3):
            accelerator.backward(torch.ones(1, requires_grad=True).sum())
        accelerator.save_state(folder)
    seen = []
    for batch in batches:
        accelerator.backward(torch.ones(1, requires_grad=True).sum())
        seen.append(str(batch))
    return seen, torch.rand(()).item()


@pytest.mark.parametrize(
    ("names", "load_after"),
    [
        (["stream", "validation", "train"], 3),
        (["train"], 1),
        (["validation", "train"], 1),
        (["train", "validation"], 0),
    ],
    ids=["other order", "fewer", "one after the load", "all after the load"],
)
def test_loaders_find_their_positions(names, load_after, tmp_path):
    wanted = on_ranks(2, three_loaders, ["train", "validation", "stream"], tmp_path)
    assert on_ranks(2, three_loaders, names, tmp_path, load_after) == wanted


def test_a_changed_validation_loader_blocks_nothing(tmp_path):
    def run(size):
        accelerator = make_accelerator(stateful=True)
        train, validation = accelerator.prepare(DataLoader(range(8)), DataLoader(range(size)))
        if size != 6:
            accelerator.load_state(tmp_path)
            return len(list(train)), len(list(validation))
        for _ in islice(train, 1):
            accelerator.backward(torch.ones(1, requires_grad=True).sum())
            for _ in islice(validation, 2):
                accelerator.save_state(tmp_path)

    alone(run, 6)
    assert alone(warnings_in, run, 9) == ((7, 9), [])


def on_more_data(folder, cut, style, **options):
    Script(lambda: DataLoader(range(8), 2, shuffle=True), style=style).run(save=saving(lambda: folder, cut=cut))
    accelerate_dl_patch.apply(**options)
    accelerator, loader = Script(lambda: DataLoader(range(12), 2, shuffle=True), style=style).start()
    accelerator.load_state(folder)
    epoch = loader.iteration
    return epoch, len(list(accelerator.skip_first_batches(loader, 2) if cut == CUT else loader))


@pytest.mark.parametrize(
    ("cut", "style", "options", "wanted", "said"),
    [
        ((1, 4), "stateful", {}, (2, 6), []),
        (CUT, "skip", {}, (0, 4), ["gets another order, as on stock"]),
        (CUT, "stateful", {"on_mismatch": "restart"}, (1, 6), ["epoch 1 starts again"]),
    ],
    ids=["between epochs", "a bookmark", "restart"],
)
def test_a_position_that_meets_other_data(cut, style, options, wanted, said, tmp_path):
    result, told = alone(warnings_in, lambda: on_more_data(tmp_path, cut, style, **options))
    assert result == wanted
    assert all(part in warning for part, warning in zip(said, told, strict=True))


def test_a_loader_that_would_continue_in_other_data_is_refused_with_the_remedies(tmp_path):
    error = alone(outcome, on_more_data, tmp_path, CUT, "stateful")
    assert error.startswith("CheckpointError")
    assert all(part in error for part in ("was 8 and is 12", 'on_mismatch="restart"', "ignore_data_skip"))
    assert "not 'skip'" in outcome(lambda: accelerate_dl_patch.apply(on_mismatch="skip"))


def test_a_stream_that_has_grown_between_epochs_is_read_whole(tmp_path):
    alone(lambda: Script(lambda: DataLoader(StatefulStream(8), 2)).run(save=saving(lambda: tmp_path, cut=(0, 4))))
    log = alone(Script(lambda: DataLoader(StatefulStream(12), 2), epochs=2).run, tmp_path, (1, 0))
    assert [sample for _, (batch,), _, _ in log for sample in batch] == list(range(11, -1, -1))
