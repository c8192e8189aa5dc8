"""Train on two CPU ranks, SIGKILL the job mid-epoch, resume it, and compare with a run that never stopped.

    python examples/demo.py

`train` is an ordinary Accelerate script. Stock and patched differ in one line of it.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, Dataset, IterableDataset

import accelerate_dl_patch

SIZE = 4000  # samples
BATCH = 4
FILES = 8  # of the split stream
RANKS = 2
MORE_RANKS = 4  # on which the split stream is resumed
SAVE_AT = 400  # a step
KILL_AT = 410
TIMEOUT = 300  # seconds for one job


class Job(NamedTuple):
    """One start of the training script."""

    data: str  # "table", "stream" or "split"
    patched: bool
    phase: str  # "whole", "kill" or "resume"
    folder: str

    @property
    def ranks(self) -> int:
        return MORE_RANKS if (self.data, self.phase) == ("split", "resume") else RANKS

    @property
    def logs(self) -> Path:
        return Path(self.folder, self.phase)

    def note(self, name: str, value: object) -> None:
        with (self.logs / name).open("a") as log:
            log.write(f"{json.dumps(value)}\n")

    def noted(self, name: str) -> list[Any]:
        return [json.loads(line) for line in (self.logs / name).read_text().splitlines()]


# The data


class Table(Dataset):
    def __init__(self, job: Job) -> None:
        self.job = job

    def __len__(self) -> int:
        return SIZE

    def __getitem__(self, index: int) -> dict[str, Any]:
        self.job.note("reads", index)
        return {"id": index, "input": torch.tensor([index / SIZE]) + 0.01 * torch.randn(1)}  # augmented


class Stream(IterableDataset):
    def __init__(self, table: Table) -> None:
        self.table = table
        self.position = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        while self.position < SIZE:
            self.position += 1
            yield self.table[self.position - 1]

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


def make_loader(job: Job) -> DataLoader:
    table = Table(job)
    if job.data == "table":
        return DataLoader(table, BATCH, shuffle=True)
    if job.data == "stream":
        return DataLoader(Stream(table), BATCH)
    import datasets

    files = datasets.Dataset.from_dict({"id": range(SIZE)}).to_iterable_dataset(FILES)
    return DataLoader(files.map(lambda row: table[row["id"]]), BATCH)


# The training script


def train(job: Job) -> None:
    if job.patched:
        accelerate_dl_patch.apply()
    # Rank 0 reads "stream" for all ranks. Of "split", each rank reads its own files.
    loading = DataLoaderConfiguration(dispatch_batches=job.data == "stream")
    accelerator = Accelerator(cpu=True, dataloader_config=loading)
    set_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, make_loader(job))

    checkpoint = str(Path(job.folder, "checkpoint"))
    last_epoch = 1 if job.data == "table" else 0  # The table is killed in its second epoch.
    first_epoch = 0
    done = 0
    if job.phase == "resume":
        accelerator.load_state(checkpoint)
        first_epoch = last_epoch
        done = SAVE_AT * RANKS // accelerator.num_processes  # On more ranks, the same samples are fewer steps.
    for epoch in range(first_epoch, last_epoch + 1):
        loader.set_epoch(epoch)
        batches = accelerator.skip_first_batches(loader, done) if done else loader
        is_doomed = job.phase == "kill" and epoch == last_epoch
        for step, batch in enumerate(batches, done + 1):
            accelerator.backward((model(batch["input"]) - batch["input"].sin()).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            dies_with_the_job = is_doomed and step > SAVE_AT
            if epoch == last_epoch and not dies_with_the_job:
                job.note("trained", batch["id"].tolist())
            if is_doomed and step == SAVE_AT:
                accelerator.save_state(checkpoint)
            if is_doomed and step == KILL_AT:
                job.note("killed", accelerator.process_index)
                os.kill(os.getpid(), signal.SIGKILL)
    if accelerator.is_main_process:
        job.note("weights", [weight.tolist() for weight in model.parameters()])
    accelerator.wait_for_everyone()
    torch.distributed.destroy_process_group()


# Starting it


def run_rank(job: Job, rank: int, port: int) -> None:
    """Set what torchrun would set, and train."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(job.ranks), LOCAL_WORLD_SIZE=str(job.ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with (job.logs / "output").open("a") as output:
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())
    train(job)


def run_forked(job: Job) -> bool:
    """Whether the job ran to its end. Each rank is a new process, forked from a server that has done the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["accelerate", "datasets", "torch._dynamo"])
    with socket.socket() as reservation:  # While it is open, the system gives its port to nobody else.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        ranks = [context.Process(target=run_rank, args=(job, rank, port), daemon=True) for rank in range(job.ranks)]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + TIMEOUT
        while any(rank.is_alive() for rank in ranks) and time.monotonic() < deadline:
            if any(rank.exitcode for rank in ranks):
                break
            time.sleep(0.05)
        for rank in ranks:  # As under torchrun, no rank outlives one that has failed.
            rank.kill()
            rank.join()
    return all(rank.exitcode == 0 for rank in ranks)


def run_under_torchrun(job: Job) -> bool:
    """The same, with a launcher and ranks that each import torch anew."""
    options = [f"--nproc-per-node={job.ranks}", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, __file__, "--job", json.dumps(job)]
    with (job.logs / "output").open("a") as output:
        return subprocess.run(command, stdout=output, stderr=output, timeout=TIMEOUT).returncode == 0


def launch(job: Job, torchrun: bool) -> Job:
    doing = {"whole": "a run that never stops", "kill": "a run that is killed", "resume": "the resume"}[job.phase]
    print(f"{job.data}, {loader_name(job.patched)}: {doing}, on {job.ranks} ranks ... ", end="", flush=True)
    started = time.monotonic()
    job.logs.mkdir()
    finished = run_under_torchrun(job) if torchrun else run_forked(job)
    went_as_planned = (job.logs / "killed").exists() if job.phase == "kill" else finished
    if not went_as_planned:
        sys.exit(f"failed:\n{(job.logs / 'output').read_text()}")
    print(f"{time.monotonic() - started:.1f} s", flush=True)
    return job


# The comparison


class Outcome(NamedTuple):
    """One row of the table."""

    data: str
    ranks: str
    loader: str
    lost: int
    repeated: int
    read_again: int
    weights: str


def loader_name(patched: bool) -> str:
    return "patched" if patched else "stock"


def compare(data: str, patched: bool, torchrun: bool) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        killed = launch(Job(data, patched, "kill", folder), torchrun)
        resumed = launch(Job(data, patched, "resume", folder), torchrun)
        weights = "n/a"  # More ranks make larger steps, so no run that never stopped has the same weights.
        if resumed.ranks == killed.ranks:
            whole = launch(Job(data, patched, "whole", folder), torchrun)
            weights = "match" if resumed.noted("weights") == whole.noted("weights") else "differ"
        trained = Counter(sample for job in (killed, resumed) for batch in job.noted("trained") for sample in batch)
        left_at_the_save = SIZE - SAVE_AT * BATCH * RANKS
        return Outcome(
            data=data,
            ranks=f"{killed.ranks} -> {resumed.ranks}",
            loader=loader_name(patched),
            lost=SIZE - len(trained),
            repeated=trained.total() - len(trained),
            read_again=len(resumed.noted("reads")) - left_at_the_save,
            weights=weights,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--patched-only", action="store_true", help="leave out the runs on stock Accelerate")
    parser.add_argument("--torchrun", action="store_true", help="start each run with torchrun, which takes longer")
    parser.add_argument("--job", help=argparse.SUPPRESS)  # what torchrun starts
    options = parser.parse_args()
    if options.job:
        train(Job(*json.loads(options.job)))
        return

    os.environ["OMP_NUM_THREADS"] = "1"  # The ranks share the cores.
    print(f"{SIZE} samples on {RANKS} ranks; checkpoint at step {SAVE_AT}, SIGKILL at step {KILL_AT}.\n", flush=True)
    kinds = ["table", "stream"]
    if importlib.util.find_spec("datasets"):
        kinds.append("split")
    else:
        print("The stream that is split by rank is left out, because it needs `pip install datasets`.\n")
    variants = [True] if options.patched_only else [False, True]
    outcomes = [compare(data, patched, options.torchrun) for data in kinds for patched in variants]

    row = "{:8}{:9}{:9}{:>6}{:>10}{:>9}   {}"
    print()
    print(row.format("data", "ranks", "loader", "lost", "repeated", "re-read", "weights"))
    for outcome in outcomes:
        print(row.format(*outcome))
    for outcome in outcomes:
        if outcome.loader == "patched" and (outcome.lost or outcome.repeated or outcome.weights == "differ"):
            sys.exit(f"The patched run on {outcome.data!r} did not resume exactly.")


if __name__ == "__main__":
    main()
