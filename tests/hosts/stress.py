"""SIGKILL ranks and workers at seeded random moments, resume each time, and compare with an undisturbed run."""

import argparse
import contextlib
import glob
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import datasets
import psutil
import torch
from accelerate.utils import ProjectConfiguration, set_seed
from torch.utils.data import DataLoader

from accelerate_dl_patch import RankError, already_sharded
from accelerate_dl_patch.checkpoint import files

from .. import conftest  # noqa: F401
from ..data import Augmented, StatefulStream, noisy_collate
from ..harness import make_accelerator, on_ranks, rank

SAVE_EVERY = 3


def shuffled_rows():
    return datasets.Dataset.from_dict({"id": range(200)}).to_iterable_dataset(4).shuffle(seed=1, buffer_size=16)


LOADERS = {
    "map-style": lambda: DataLoader(Augmented(150), 4, shuffle=True, num_workers=1, persistent_workers=True),
    "dispatched stream": lambda: DataLoader(shuffled_rows(), 4, num_workers=2),
    "unequal shards": lambda: already_sharded(
        DataLoader(StatefulStream(*[(110, 0), (150, 110)][rank()]), 4, collate_fn=noisy_collate, num_workers=1)
    ),
    "no workers": lambda: DataLoader(Augmented(150), 4, shuffle=True),
}


class Steps:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def kill_later(folder, delay, of_worker):
    time.sleep(delay)
    workers = multiprocessing.active_children() if of_worker else []
    saving = glob.glob(f"{folder}/checkpoints/*/dl_position_unfinished_*")  # Path.glob raises if rotation deletes one.
    (folder / "kill").write_text("worker" if workers else "rank, during a save" if saving else "rank")
    os.kill(workers[0].pid if workers else os.getpid(), signal.SIGKILL)


def train(name, folder, last_step, kill=None):
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=2)
    accelerator, steps = make_accelerator(stateful=True, project_config=project), Steps()
    set_seed(rank())
    model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), LOADERS[name]())
    accelerator.register_for_checkpointing(steps)
    if files.newest_whole(files.numbered(folder / "checkpoints", "checkpoint_")):
        accelerator.load_state()
    accelerator.wait_for_everyone()
    project.iteration = steps.count // SAVE_EVERY
    if kill is not None and kill[0] == rank():
        threading.Thread(target=kill_later, args=(folder, *kill[1:]), daemon=True).start()
    while last_step is None or steps.count < last_step:
        if kill is not None and (folder / "kill").exists():
            raise InterruptedError("The kill hit a worker that had finished.")
        for batch in loader:
            inputs = sum(field.float() for field in batch.values())[:, None] / 100
            accelerator.backward((model(inputs) - inputs.sin()).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            steps.count += 1
            if steps.count == last_step:
                break
            if steps.count % SAVE_EVERY == 0 and (folder / "saves").exists():
                accelerator.save_state()
    return [weight.tolist() for weight in model.parameters()]


def resources():
    """What this process holds, who else runs its command line, and all shared memory."""
    me = psutil.Process()
    others = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            others += [process.pid] if process.cmdline() == me.cmdline() and process.pid != me.pid else []
    return {"processes": others, "descriptors": range(me.num_fds()), "shared memory": sorted(os.listdir("/dev/shm"))}


def survive(name, kills, chance):
    with tempfile.TemporaryDirectory() as temporary:
        folder, tally = Path(temporary), Counter()
        (folder / "saves").touch()
        for _ in range(kills):
            kill = chance.randrange(2), chance.uniform(0, 0.5), chance.random() < 0.25
            try:
                on_ranks(2, train, name, folder, None, kill, timeout=60)
            except RankError as error:
                if "no answer" in str(error) or not (folder / "kill").exists():
                    raise
            tally[(folder / "kill").read_text()] += 1
            (folder / "kill").unlink()
        saved = files.numbered(folder / "checkpoints", "checkpoint_")
        last_step = (int(saved[-1].name.split("_")[1]) + 10) * SAVE_EVERY
        same = on_ranks(2, train, name, folder, last_step) == on_ranks(
            2, train, name, folder / "whole", last_step, timeout=300
        )
    print(f"{name}: {dict(tally)}; after {last_step} steps the weights {'match' if same else 'DIFFER'}", flush=True)
    return same


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    before, chance = resources(), random.Random(options.seed)
    results = [survive(name, options.kills // len(LOADERS), chance) for name in LOADERS]
    time.sleep(1)
    after = resources()
    left = {key: sorted(set(after[key]) - set(before[key])) for key in after}
    print("left behind:", left)
    # A kill between the creation and the unlinking of a multiprocessing lock leaves its name. No code can prevent it.
    leaks = [name for names in left.values() for name in names if not str(name).startswith("sem.")]
    sys.exit(not all(results) or bool(leaks))
