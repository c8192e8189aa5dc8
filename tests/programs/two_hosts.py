"""A job on two hosts under torchrun, which is killed and restarted, and whose ranks come late.

Each host is a network namespace with its own host name, and with its own disk under the same path as the other's.
Making them takes root, `ip` and `unshare`. Without those the run is skipped.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration, set_seed

import accelerate_dl_patch
from tests.programs.stress import LOADERS
from tests.support.harness import make_accelerator

ADDRESSES = ("10.213.0.1", "10.213.0.2")  # They exist only inside the two namespaces.
STEPS, SAVE_EVERY = 150, 3
LATE = 12  # seconds
TIMEOUT = 900


def train(name, disk, plans):
    """The script of one rank. `plans` has what happens in each attempt, and then nothing does."""
    accelerate_dl_patch.apply(timeout=120)
    attempts = disk / "attempts"
    attempt = int(attempts.read_text()) if attempts.exists() else 0
    attempts.write_text(str(attempt + 1))
    # gloo would read the addresses of the attempt before. The patch's own keys are left to fend for themselves.
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group("gloo", store=dist.PrefixStore(f"attempt {attempt}", store), rank=rank, world_size=size)
    dist.distributed_c10d._get_default_store = lambda: store
    plan = plans[attempt] if attempt < len(plans) else {}

    def reach(place):
        if plan.get("late") == [rank, place]:
            time.sleep(LATE)

    accelerator = make_accelerator(stateful=True, project_config=ProjectConfiguration(save_on_each_node=True))
    set_seed(rank)
    model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), LOADERS[name]())
    step = 0
    reach("find")
    if checkpoint := accelerate_dl_patch.latest_checkpoint(disk):
        reach("load")
        accelerator.load_state(checkpoint)
        step = int(checkpoint.rpartition("-")[2])
    reach("loop")
    with (disk / "starts").open("a") as starts:
        print(step, file=starts)
    kill_at = step + plan["after"] if plan.get("victim") == rank else None
    while step < STEPS:
        for batch in loader:
            inputs = sum(field.float() for field in batch.values())[:, None] / 100
            accelerator.backward((model(inputs) - inputs.sin()).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step == kill_at:
                threading.Timer(plan["delay"], os.kill, (os.getpid(), signal.SIGKILL)).start()
            if step == STEPS:
                break
            if step % SAVE_EVERY == 0:
                accelerator.save_state(disk / f"step-{step}")
    (disk / "weights").write_text(json.dumps([weight.tolist() for weight in model.parameters()]))
    accelerator.wait_for_everyone()


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@contextlib.contextmanager
def hosts():
    names = [f"accelerate-dl-patch-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as undo:
        for name in names:
            ip("netns", "add", name)
            undo.callback(ip, "netns", "delete", name)
        ip("link", "add", "eth0", "netns", names[0], "type", "veth", "peer", "name", "eth0", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/30", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def can_make_hosts():
    try:
        with hosts() as names:
            ip("netns", "exec", names[0], "unshare", "--mount", "--uts", "true")
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


def start_agent(host, number, root, name, plans):
    disk, mount_point = root / f"disk{number}", root / "disk"
    disk.mkdir(parents=True)
    mount_point.mkdir(exist_ok=True)
    (root / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{at} host{n}\n" for n, at in enumerate(ADDRESSES)))
    set_up = 'mount --bind "$1" "$2" && mount --bind "$3" /etc/hosts && hostname "$4" && shift 4 && exec "$@"'
    enter = ["ip", "netns", "exec", host, "unshare", "--mount", "--uts", "sh", "-c", set_up, "sh"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    restarts = ["--rdzv-backend=c10d", "--rdzv-endpoint=host0:29400", f"--max-restarts={3 * len(plans)}"]
    script = ["-m", __spec__.name, "--as-rank", name, mount_point, json.dumps(plans)]
    command = [*enter, disk, mount_point, root / "hosts", f"host{number}", *torchrun, *restarts, *script]
    with (root / f"log{number}").open("w") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"GLOO_SOCKET_IFNAME": "eth0"})


def run_job(names, root, name, plans):
    """For each host, its weights and the step at which each attempt began."""
    agents = [start_agent(host, number, root, name, plans) for number, host in enumerate(names)]
    try:
        codes = [agent.wait(TIMEOUT) for agent in agents]
    finally:
        for agent in agents:
            if agent.poll() is None:
                for process in [*psutil.Process(agent.pid).children(recursive=True), agent]:
                    process.kill()
    if any(codes):
        sys.exit("\n".join((root / f"log{number}").read_text()[-6000:] for number in range(2)))
    disks = [root / f"disk{number}" for number in range(2)]
    return [((disk / "weights").read_text(), (disk / "starts").read_text().split()) for disk in disks]


def survive(names, name, kills, chance):
    places = ["find", "load", "loop"]
    plans = [
        {
            "late": [chance.randrange(2), places[attempt % 3]],
            "victim": chance.randrange(2),
            "after": chance.randrange(4, 16),
            "delay": chance.uniform(0, 0.02),
        }
        for attempt in range(kills)
    ]
    with tempfile.TemporaryDirectory() as root:
        (wanted, _), _ = run_job(names, Path(root, "whole"), name, [])
        (first, starts), (second, other_starts) = run_job(names, Path(root, "killed"), name, plans)
    holds = first == second == wanted and starts == other_starts and len(set(starts)) > 1
    print(
        f"{name}, two hosts: began at steps {starts} and {other_starts}; {'match' if holds else 'DIFFER'}", flush=True
    )
    return holds


if __name__ == "__main__":
    if sys.argv[1:2] == ["--as-rank"]:
        train(sys.argv[2], Path(sys.argv[3]), json.loads(sys.argv[4]))
        sys.exit()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--restarts", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    options, _ = parser.parse_known_args()
    if not shutil.which("ip") or not can_make_hosts():
        print("SKIPPED: network namespaces cannot be made here.")
        sys.exit()
    with hosts() as made:
        chance = random.Random(options.seed)
        results = [survive(made, name, options.restarts, chance) for name in ("dispatched stream", "unequal shards")]
    sys.exit(not all(results))
