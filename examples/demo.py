"""Train on two CPU ranks, SIGKILL the job mid-epoch, resume it, and compare with a run that never stopped.

    python examples/demo.py

`train` is an ordinary Accelerate script. Stock and patched differ in one line of it.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, Dataset, IterableDataset

import accelerate_dl_patch

SIZE, BATCH, RANKS, SAVE_AT, KILL_AT = 4000, 4, 2, 400, 410


def note(name: str, value: object) -> None:
    with Path(os.environ["DEMO_LOGS"], name).open("a") as log:
        log.write(f"{json.dumps(value)}\n")


class Table(Dataset):
    def __len__(self) -> int:
        return SIZE

    def __getitem__(self, index: int) -> tuple[int, torch.Tensor]:
        note("reads", index)
        return index, torch.tensor([index / SIZE]) + 0.01 * torch.randn(1)  # augmented


class Stream(IterableDataset):
    position = 0

    def __iter__(self) -> Iterator[tuple[int, torch.Tensor]]:
        while self.position < SIZE:
            self.position += 1
            yield Table()[self.position - 1]

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


def train(data: str, checkpoint: Path, phase: str, patched: bool) -> None:
    if patched:
        accelerate_dl_patch.apply()
    accelerator = Accelerator(cpu=True)
    set_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1))
    loader = DataLoader(Stream(), BATCH) if data == "stream" else DataLoader(Table(), BATCH, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    first_epoch, done = 0, 0
    last_epoch = int(data == "table")  # The table is killed in its second epoch.
    if phase == "resume":
        accelerator.load_state(str(checkpoint))
        first_epoch, done = last_epoch, SAVE_AT
    for epoch in range(first_epoch, last_epoch + 1):
        loader.set_epoch(epoch)
        batches = accelerator.skip_first_batches(loader, done) if done else loader
        for step, (ids, inputs) in enumerate(batches, done + 1):
            accelerator.backward((model(inputs) - inputs.sin()).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            if epoch == last_epoch and (phase != "kill" or step <= SAVE_AT):  # Later steps die with the job.
                note("trained", ids.tolist())
            if phase == "kill" and (epoch, step) == (last_epoch, SAVE_AT):
                accelerator.save_state(str(checkpoint))
            if phase == "kill" and (epoch, step) == (last_epoch, KILL_AT):
                os.kill(os.getpid(), signal.SIGKILL)
    if accelerator.is_main_process:
        note("weights", [weight.tolist() for weight in model.parameters()])
    accelerator.wait_for_everyone()
    torch.distributed.destroy_process_group()


def launch(folder: Path, data: str, phase: str, patched: bool) -> dict[str, list]:
    """Run one phase under torchrun, and return what it noted."""
    logs = folder / phase
    logs.mkdir()
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--standalone", "--local-addr=127.0.0.1"]
    job = json.dumps([data, str(folder / "checkpoint"), phase, patched])
    environment = os.environ | {"DEMO_LOGS": str(logs), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *torchrun, __file__, "--job", job]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    if (result.returncode != 0) != (phase == "kill") or not (logs / "trained").exists():
        sys.exit(result.stderr)
    return {log.name: [json.loads(line) for line in log.read_text().splitlines()] for log in logs.iterdir()}


def compare(data: str, patched: bool) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        whole, killed, resumed = (launch(Path(folder), data, phase, patched) for phase in ("whole", "kill", "resume"))
    trained = Counter(sample for batch in killed["trained"] + resumed["trained"] for sample in batch)
    lost, repeated = SIZE - len(trained), trained.total() - len(trained)
    read_again = len(resumed["reads"]) - (SIZE - SAVE_AT * BATCH * RANKS)
    same = resumed["weights"] == whole["weights"]
    loader, weights = "patched" if patched else "stock", "match" if same else "differ"
    print(f"{data:8}{loader:9}{lost:6}{repeated:10}{read_again:9}   {weights}", flush=True)
    return same and not lost and not repeated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patched-only", action="store_true")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        data, checkpoint, phase, patched = json.loads(options.job)
        return train(data, Path(checkpoint), phase, patched)
    print(f"{SIZE} samples on {RANKS} ranks; checkpoint at step {SAVE_AT}, SIGKILL at step {KILL_AT}.\n")
    print("data    loader     lost  repeated  re-read   weights", flush=True)
    for data in ("table", "stream"):
        if not options.patched_only:
            compare(data, patched=False)
        if not compare(data, patched=True):
            sys.exit("The patched run did not resume exactly.")


if __name__ == "__main__":
    main()
