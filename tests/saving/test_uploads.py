"""What `upload_folder` takes of a checkpoint holds no training sample, and still resumes on the right ones."""

import shutil

import datasets
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from accelerate_dl_patch import LoaderAdapter, register_adapter
from tests.support.data import StatefulStream
from tests.support.harness import (
    Script,
    alone,
    loads_without_a_random_state,
    make_accelerator,
    needs_accelerate,
    on_ranks,
    outcome,
    warnings_in,
)
from tests.support.uploads import TEXT, TOKENS, holds_rows, upload

pytestmark = [pytest.mark.matrix, loads_without_a_random_state]


def row(number):
    return {"id": TOKENS + number, "text": f"{TEXT} {number}"}


def ids(rows):
    return torch.tensor([each["id"] for each in rows])


def shuffled(**options):
    rows = datasets.Dataset.from_list([row(number) for number in range(48)]).to_iterable_dataset(4)
    return DataLoader(rows.shuffle(seed=1, buffer_size=7), 3, collate_fn=ids, **options)


class Delayed(IterableDataset):
    """Holds rows back, also from one epoch to the next, and has them in its state."""

    def __init__(self):
        self.done, self.held = 0, []

    def __iter__(self):
        while self.done < 30:
            self.held.append(row(self.done))
            self.done += 1
            if len(self.held) > 4:
                yield self.held.pop(self.done % 3)
        self.done = 0

    def state_dict(self):
        return {"done": self.done, "held": list(self.held)}

    def load_state_dict(self, state):
        self.done, self.held = state["done"], list(state["held"])


class Endless(IterableDataset):
    """Keeps the next row, which has nothing but numbers, in its state."""

    done = 0

    def __iter__(self):
        while True:
            self.done += 1
            yield {"id": TOKENS + self.done}

    def state_dict(self):
        return {"done": self.done, "next": {"id": TOKENS + self.done + 1}}

    def load_state_dict(self, state):
        self.done = state["done"]


class Remembers:
    """Map-style, with the latest rows in its state."""

    latest = ()

    def __len__(self):
        return 30

    def __getitem__(self, number):
        self.latest = (row(number), *self.latest[:2])
        return row(number)

    def state_dict(self):
        return {"latest": self.latest}

    def load_state_dict(self, state):
        self.latest = state["latest"]


class OwnLoader(Delayed):
    def __iter__(self):
        return (ids([each]) for each in super().__iter__())


class OwnAdapter(LoaderAdapter):
    snapshot_every = 2
    retraces = True

    @classmethod
    def matches(cls, loader):
        return isinstance(loader, OwnLoader)


def own_loader():
    register_adapter(OwnAdapter)
    return OwnLoader()


SCRIPTS = {
    "shuffle buffer": Script(shuffled),
    "workers": Script(lambda: shuffled(num_workers=2, persistent_workers=True), style="skip"),
    "dispatched": Script(shuffled, 2),
    "split by file": Script(shuffled, 2, options={"dispatch_batches": False}),
    "own state": Script(lambda: DataLoader(Delayed(), 2, collate_fn=ids), epochs=4),
    "strided": Script(lambda: DataLoader(Delayed(), 1, collate_fn=ids), 2, options={"dispatch_batches": False}),
    "endless": Script(lambda: DataLoader(Endless(), 2, collate_fn=ids), epochs=4, cap=7),
    "map-style": Script(lambda: DataLoader(Remembers(), 3, shuffle=True, collate_fn=ids)),
    "map-style, workers": Script(lambda: DataLoader(Remembers(), 3, collate_fn=ids, num_workers=2)),
    "another library": Script(own_loader, epochs=4),
}


def save(script, cut, folder):
    return on_ranks(script.world, lambda: script.run(save=lambda saver, at: at == cut and saver.save_state(folder)))


def samples_after(cut, logs):
    return [[entry[:3] for entry in log if entry[0] > cut] for log in logs]


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_upload_holds_no_row_and_resumes_on_the_right_ones(name, tmp_path):
    script = SCRIPTS[name]
    cut = (script.epochs - 2, 5)
    whole = save(script, cut, tmp_path / "output" / "checkpoint-5")
    assert any(map(holds_rows, (tmp_path / "output" / "checkpoint-5").glob(".cache/huggingface/*.bin")))
    upload(tmp_path / "output", tmp_path / "hub")
    resumed = on_ranks(script.world, script.run, tmp_path / "hub" / "checkpoint-5", cut)
    assert samples_after(cut, resumed) == samples_after(cut, whole)


def test_a_state_of_counters_needs_no_second_file(tmp_path):
    save(Script(lambda: DataLoader(StatefulStream(20), 2)), (1, 5), tmp_path)
    assert not (tmp_path / ".cache").exists()


def test_a_loader_that_is_also_registered_for_checkpointing_publishes_no_row(tmp_path):
    def run(load):
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(shuffled())
        accelerator.register_for_checkpointing(loader)
        if load:
            accelerator.load_state(tmp_path / "hub")
        batches = iter(loader)
        if not load:
            next(batches)
            accelerator.save_state(tmp_path / "local")
        return [batch.tolist() for batch in batches]

    wanted = alone(run, False)
    upload(tmp_path / "local", tmp_path / "hub")
    assert alone(run, True) == wanted


def leg(load, steps, folder):
    accelerator = make_accelerator(stateful=True, dispatch_batches=False)
    loader, seen = accelerator.prepare(shuffled()), []
    if load:
        accelerator.load_state(load)
    for step, batch in enumerate(loader, 1):
        seen += accelerator.gather_for_metrics(batch - TOKENS).tolist()
        if step == steps:
            accelerator.save_state(folder)
            break
    return seen


@needs_accelerate("1.12")  # which splits a stream by file
def test_an_upload_resumes_on_other_ranks_unless_its_epoch_had_changed_hands_already(tmp_path):
    first = on_ranks(2, leg, None, 3, tmp_path / "first")[0]
    upload(tmp_path / "first", tmp_path / "hub")
    for world in (1, 3):
        assert sorted(first + on_ranks(world, leg, tmp_path / "hub", None, None)[0]) == list(range(48))
    alone(leg, tmp_path / "first", 2, tmp_path / "second")
    upload(tmp_path / "second", tmp_path / "hub again")
    assert "lacks the files in its .cache folder" in alone(outcome, leg, tmp_path / "hub again", None, None)


def test_a_damaged_file_of_samples_names_its_remedy_and_one_of_another_save_is_ignored(tmp_path):
    script = SCRIPTS["shuffle buffer"]
    save(script, (0, 2), tmp_path / "other")
    whole = save(script, (1, 5), tmp_path / "own")
    name = ".cache/huggingface/dl_samples_0_rank0.bin"
    path = tmp_path / "own" / name
    path.write_bytes(path.read_bytes()[:-9])
    assert "damaged: its checksum does not match. Delete that file" in alone(outcome, script.run, tmp_path / "own")
    shutil.copy(tmp_path / "other" / name, path)
    resumed, told = alone(warnings_in, script.run, tmp_path / "own", (1, 5))
    assert (samples_after((1, 5), [resumed]), told) == (samples_after((1, 5), whole), [])


def test_trainer_publishes_no_row_and_resumes_from_its_upload(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(torch.nn.Linear):
        def forward(self, ids):
            seen.append(ids.tolist())
            return {"loss": self.weight.sum()}

    def run(folder, resume):
        quiet = {"report_to": [], "disable_tqdm": True, "remove_unused_columns": False, "use_cpu": True}
        args = transformers.TrainingArguments(str(folder), max_steps=6, save_steps=2, **quiet)
        transformers.Trainer(Model(1, 1), args, lambda rows: {"ids": ids(rows)}, shuffled().dataset).train(resume)
        return seen

    seen = []
    whole = alone(run, tmp_path / "output", None)
    upload(tmp_path / "output", tmp_path / "hub")
    assert alone(run, tmp_path / "again", str(tmp_path / "hub" / "checkpoint-2")) == whole[2:]
