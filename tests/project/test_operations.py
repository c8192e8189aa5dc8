"""The operator's page: its samples do what it says."""

import os
import signal

import datasets
import pytest
from accelerate import Accelerator
from torch.utils.data import DataLoader

from tests.support.docs import samples_in
from tests.support.faults import gathered
from tests.support.harness import alone, make_accelerator, messages, on_ranks
from tests.support.hf_streams import table
from tests.support.paths import ROOT

PAGE = ROOT / "docs" / "operations.md"
SET_UP, NOTICE, BAD_SAMPLES, FIND, SKIP, MIXTURE = samples_in(PAGE)


def names_after(folder, *samples):
    os.chdir(folder)
    datasets.config.HF_HUB_OFFLINE = True
    datasets.config.HF_DATASETS_CACHE = folder / "cache"
    names = {}
    for sample in (SET_UP, *samples):
        exec(sample, names)
    return names


def ids_of(steps):
    return [batch["id"].tolist() for _, batch in steps]


def test_the_loop_saves_on_a_notice(tmp_path):
    def run():
        stock = Accelerator.backward
        steps = iter(range(1, 101))

        def backward(*args):
            if next(steps) == 7 and os.environ["RANK"] == "1":
                signal.raise_signal(signal.SIGTERM)
            return stock(*args)

        Accelerator.backward = backward
        make_accelerator()
        return names_after(tmp_path, NOTICE)["step"]

    assert on_ranks(2, run) == [8, 8]
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-8"]


def test_the_spikes_samples_are_found_and_then_skipped(tmp_path):
    recording = NOTICE.replace("    is_preempted =", "    seen.append(batch['id'].tolist())\n    is_preempted =")
    seen = alone(lambda: names_after(tmp_path, "seen = []", recording)["seen"])
    rows = NOTICE.splitlines()[1]
    assert alone(lambda: names_after(tmp_path, rows, FIND)["suspect"]["id"].tolist()) == seen[26]
    assert alone(lambda: ids_of(names_after(tmp_path, rows, SKIP)["after_the_spike"])) == seen[30:]


@pytest.mark.parametrize(("is_stream", "size", "batches"), [(False, 4, 1), (True, 2, 2)], ids=["map-style", "stream"])
def test_one_process_finds_the_step_of_several_ranks(is_stream, size, batches, tmp_path):
    def loader(size):
        if is_stream:
            return DataLoader(table(80).shuffle(seed=0, buffer_size=8), size, num_workers=2)
        return DataLoader([{"id": each} for each in range(80)], size, shuffle=True)

    def find():
        accelerator = make_accelerator()
        prepared = accelerator.prepare(loader(size))
        accelerator.load_state(tmp_path)
        from_the_checkpoint = [batch["id"].tolist() for batch in accelerator.skip_first_batches(prepared, 4)]
        return [each for batch in from_the_checkpoint[5 * batches :][:batches] for each in batch]

    (steps,), _ = on_ranks(2, lambda: gathered(lambda: loader(2), epochs=1, save=(4, tmp_path)))
    assert alone(find) == steps[9]


def test_one_process_finds_a_step_of_trainer(tmp_path):
    from tests.support.trainer import make_trainer, table, train

    def find():
        trainer = make_trainer(tmp_path, table, per_device_train_batch_size=4)
        accelerator, loader = trainer.accelerator, trainer.get_train_dataloader()
        accelerator.load_state(tmp_path / "checkpoint-3")
        return next(iter(accelerator.skip_first_batches(loader, 6)))["labels"][:, 0].tolist()

    results = on_ranks(2, lambda: train(tmp_path, table, max_steps=8, save_steps=3))
    assert alone(find) == [each for result in results for each in result["seen"][12:14]]


def test_the_mixture_goes_on_and_logs_the_line_that_is_shown(tmp_path):
    def run():
        with messages() as heard:
            names = names_after(tmp_path, MIXTURE)
        return ids_of(names["before"] + names["after"]), heard

    batches, heard = alone(run)
    ids = [each for batch in batches for each in batch]
    assert len(ids) == len(set(ids)) == 360
    for first in (0, 1000, 2000):
        own = sorted(each - first for each in ids if first <= each < first + 1000)
        assert own[:-16] == list(range(len(own) - 16))  # The last may be in the shuffle buffer.
    assert heard[0] in PAGE.read_text()
