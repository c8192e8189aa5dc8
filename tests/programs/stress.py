"""Kill and preempt ranks and workers at seeded moments, resume each time, and compare with an undisturbed run."""

import argparse
import contextlib
import glob
import multiprocessing
import os
import random
import signal
import subprocess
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

from accelerate_dl_patch import RankError, already_sharded, latest_checkpoint, preempted
from tests import conftest  # noqa: F401
from tests.support.data import Augmented, StatefulStream, noisy_collate
from tests.support.harness import make_accelerator, on_ranks, rank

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
    count = saves = 0

    def state_dict(self):
        return {"count": self.count, "saves": self.saves}

    def load_state_dict(self, state):
        vars(self).update(state)


def is_being_saved(folder):
    # Path.glob would raise if rotation deleted a folder under it.
    begun = glob.glob(f"{folder}/*/checkpoints/*/dl_position_0_rank0.bin")
    return any(not Path(path).with_name("dl_complete_rank0.json").exists() for path in begun)


def strike_later(folder, delay, kind):
    time.sleep(delay)
    workers = [each.pid for each in multiprocessing.active_children()]
    if kind == "notice":  # It comes from another process, and to all of this rank's.
        (folder / "kill").write_text("notice")
        subprocess.run(["sh", "-c", f"kill {' '.join(map(str, [os.getpid(), *workers]))}"], capture_output=True)
        return
    if kind == "worker" and workers:  # The job rides that out, and saves some more before its rank is killed too.
        (folder / "kill").write_text("worker, then rank")
        with contextlib.suppress(ProcessLookupError):
            os.kill(workers[0], signal.SIGKILL)
        time.sleep(1)
    else:
        (folder / "kill").write_text("rank, during a save" if is_being_saved(folder) else "rank")
    os.kill(os.getpid(), signal.SIGKILL)


def train(name, folder, disks, last_step, kill=None):
    """`disks` has the number of each rank's disk."""
    disk, is_own = folder / f"disk{disks[rank()]}", len(set(disks)) > 1
    if is_own:
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    project = ProjectConfiguration(str(disk), automatic_checkpoint_naming=True, total_limit=2, save_on_each_node=is_own)
    accelerator, steps = make_accelerator(stateful=True, project_config=project), Steps()
    set_seed(rank())
    model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), LOADERS[name]())
    accelerator.register_for_checkpointing(steps)
    if latest_checkpoint(disk / "checkpoints"):
        accelerator.load_state()
    assert project.iteration == steps.saves
    preempted()  # It listens from here on.
    if kill is not None and kill[0] == rank():
        threading.Thread(target=strike_later, args=(folder, *kill[1:]), daemon=True).start()
    while last_step is None or steps.count < last_step:
        for batch in loader:
            inputs = sum(field.float() for field in batch.values())[:, None] / 100
            accelerator.backward((model(inputs) - inputs.sin()).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            steps.count += 1
            if steps.count == last_step:
                break
            is_preempted = preempted()
            if is_preempted or (steps.count % SAVE_EVERY == 0 and (folder / "saves").exists()):
                steps.saves += 1
                accelerator.save_state()
            if is_preempted:
                return steps.count
    return [weight.tolist() for weight in model.parameters()]


def resources():
    """What this process holds, who else runs its command line, and all shared memory."""
    me = psutil.Process()
    others = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            others += [process.pid] if process.cmdline() == me.cmdline() and process.pid != me.pid else []
    return {"processes": others, "descriptors": range(me.num_fds()), "shared memory": sorted(os.listdir("/dev/shm"))}


def survive(name, disk_per_node, kills, chance):
    def disks():
        """Nodes come back under any rank."""
        return chance.sample([0, 1], 2) if disk_per_node else [0, 0]

    with tempfile.TemporaryDirectory() as temporary:
        folder, tally = Path(temporary), Counter()
        (folder / "saves").touch()
        for _ in range(kills):
            kill = chance.randrange(2), chance.uniform(0, 0.5), chance.choice(["rank", "rank", "worker", "notice"])
            try:
                stopped_at = on_ranks(2, train, name, folder, disks(), None, kill, timeout=60)
                assert len(set(stopped_at)) == 1
            except RankError as error:
                if "no answer" in str(error) or kill[2] == "notice" or not (folder / "kill").exists():
                    raise
            tally[(folder / "kill").read_text()] += 1
            (folder / "kill").unlink()
        newest = max((int(path.name.split("_")[1]) for path in folder.glob("*/checkpoints/*")), default=0)
        last_step = (newest + 10) * SAVE_EVERY
        resumed = on_ranks(2, train, name, folder, disks(), last_step)
        same = resumed == on_ranks(2, train, name, folder / "whole", disks(), last_step, timeout=300)
    storage = "a disk per node" if disk_per_node else "one disk"
    verdict = "match" if same else "DIFFER"
    print(f"{name}, {storage}: {dict(tally)}; after {last_step} steps the weights {verdict}", flush=True)
    return same


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options, _ = parser.parse_known_args()  # `nox -s stress` gives the same ones to `two_hosts.py`.
    before, chance = resources(), random.Random(options.seed)
    runs = [(name, disk_per_node) for disk_per_node in (False, True) for name in LOADERS]
    results = [survive(*run, options.kills // len(runs), chance) for run in runs]
    time.sleep(1)
    after = resources()
    left = {key: sorted(set(after[key]) - set(before[key])) for key in after}
    print("left behind:", left)
    # A kill between the creation and the unlinking of a multiprocessing lock leaves its name. No code can prevent it.
    leaks = [name for names in left.values() for name in names if not str(name).startswith("sem.")]
    sys.exit(not all(results) or bool(leaks))
