"""The runs whose checkpoints are kept in `fixtures/`, and how a new format's fixtures are written.

python -m tests.support.format_cases tests/fixtures/format4 NAME...
"""

import json
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import datasets
import torch
from torch.utils.data import DataLoader

import accelerate_dl_patch
from accelerate_dl_patch import already_sharded
from tests import conftest  # noqa: F401
from tests.support import library_data
from tests.support.data import Numbers, SelfShufflingStream, StatefulStream, noisy_collate
from tests.support.harness import Script, alone, make_accelerator, on_ranks, rank
from tests.support.loaders import ALL

CUT = (1, 2)


def shuffled_rows(shards=2, **options):
    rows = datasets.Dataset.from_dict({"id": range(12 * shards)}).to_iterable_dataset(shards)
    return DataLoader(rows.shuffle(seed=1, buffer_size=6), 3, **options)


def unequal_shards():
    return already_sharded(DataLoader(StatefulStream(*[(20, 0), (23, 20)][rank()]), 3))


class CountingCollator:
    def __init__(self):
        self.calls = 0

    def __call__(self, samples):
        self.calls += 1
        return torch.tensor(samples) + 100 * self.calls


SCRIPTS = {
    "indexed": Script(lambda: ALL["generator"](num_workers=1), 2),
    "stream": Script(lambda: DataLoader(StatefulStream(23), 3, collate_fn=noisy_collate)),
    "datasets": Script(shuffled_rows),
    "nodes": Script(lambda: library_data.nodes(12, 3, 0)),
    "nodes-last-batch": Script(lambda: library_data.nodes(6, 3, 0)),
    "own-sampler": Script(ALL["in place"], style="skip"),
    "stateless": Script(lambda: DataLoader(SelfShufflingStream(23), 3)),
    "persistent": Script(lambda: ALL["stateful"](num_workers=2, persistent_workers=True)),
    "dispatched": Script(ALL["stateful"], 2, options={"dispatch_batches": True}),
    "dispatched-workers": Script(partial(shuffled_rows, 4, num_workers=2), 2),
    "unequal-shards": Script(unequal_shards, 2),
    "split-by-file": Script(partial(shuffled_rows, 4), 2, options={"dispatch_batches": False}),
    "counting-collator": Script(lambda: DataLoader(StatefulStream(23), 3, collate_fn=CountingCollator())),
    "resized": Script(partial(shuffled_rows, 6), 3, options={"dispatch_batches": False}),
}
BEGAN_ON = {"resized": 2}  # ranks, up to the step before the cut
LIBRARIES = ("energon", "mosaic", "litdata_combined", "webdataset")  # Its single dataset stores a path.


def library_script(name, root):
    return Script(partial(getattr(library_data, name), root, 3, 0), describe=library_data.ids_in)


def run_trainer(folder, resume=None):
    from tests.support.trainer import shuffled, train

    return train(folder, shuffled, resume, max_steps=14, save_steps=9, gradient_accumulation_steps=3)


def run_without_skipping(folder, resumed):
    """The checkpoint knows this loop by its words, so leave them as they are."""
    accelerator = make_accelerator()
    loader = accelerator.prepare(DataLoader(range(12), 2))
    if resumed:
        accelerator.load_state(str(folder))
    seen = []
    for step, batch in enumerate(loader, 1):
        accelerator.backward(torch.ones((), requires_grad=True))
        seen.append(batch.tolist())
        if step == 2 and not resumed:
            accelerator.save_state(str(folder))
            seen = []
    return seen


class WithBadSamples(Numbers):
    def __getitem__(self, index):
        if index in (1, 9):
            raise ValueError("not an image")
        return index


def run_interrupted(folder, resumed):
    """It saves before it has trained on its third batch. One bad sample is allowed, and the second is too many."""
    accelerate_dl_patch.apply(skip_errors=1)
    accelerator = make_accelerator(stateful=True)
    loader = accelerator.prepare(DataLoader(WithBadSamples(12), 2))
    if resumed:
        accelerator.load_state(str(folder))
    seen = []
    with suppress(ValueError):
        for step, batch in enumerate(loader, 1):
            if step == 3 and not resumed:
                accelerator.save_state(str(folder))
                seen = []
            accelerator.backward(torch.ones((), requires_grad=True))
            seen.append(batch.tolist())
    return seen


def as_json(value):
    return json.loads(json.dumps(value))


def rest_of(folder):
    return json.loads((folder / "rest.json").read_text())


def saving_at(cut, folder):
    return lambda accelerator, at: at == cut and accelerator.save_state(folder)


def write(name, folder):
    if name == "trainer":
        with tempfile.TemporaryDirectory(dir=folder.parent) as output:
            rest = alone(run_trainer, Path(output))["seen"][-30:]
            Path(output, "checkpoint-9").rename(folder)
        (folder / "training_args.bin").unlink()
    elif name == "no-skip":
        rest = alone(run_without_skipping, folder, False)
    elif name == "interrupted":
        rest = alone(run_interrupted, folder, False)
    else:
        with tempfile.TemporaryDirectory() as root:
            if name in LIBRARIES:
                alone(library_data.write_all, Path(root), 72, patched=False)
            script = SCRIPTS.get(name) or library_script(name, Path(root))
            start = {}
            if name in BEGAN_ON:
                start = {"load": Path(root), "at": (CUT[0], CUT[1] - 1)}
                on_ranks(BEGAN_ON[name], partial(script.run, save=saving_at(start["at"], root)))
            logs = on_ranks(script.world, partial(script.run, save=saving_at(CUT, folder), **start))
        rest = [[entry for entry in log if entry[0] > CUT] for log in logs]
    (folder / ".cache" / "huggingface" / ".gitignore").unlink(missing_ok=True)
    (folder / "rest.json").write_text(json.dumps(rest) + "\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    for each in sys.argv[2:]:
        write(each, Path(sys.argv[1], each).resolve())
