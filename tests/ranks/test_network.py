"""The store and the transport: back ends without one, and networks on which gloo does not work."""

import os
import socket
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch.utils.data import DataLoader

import accelerate_dl_patch
from accelerate_dl_patch import already_sharded
from tests.support.data import Stream
from tests.support.harness import (
    Script,
    count_no_collectives,
    in_step,
    loads_without_a_random_state,
    make_accelerator,
    on_own_node,
    on_ranks,
    outcome,
    rank,
)
from tests.support.loaders import ALL
from tests.support.unequal_shards import train, unequal_shards

pytestmark = pytest.mark.matrix


def break_gloo():
    """The default group is up, as NCCL would be, but no further gloo group can be made."""
    os.environ["GLOO_SOCKET_IFNAME"] = "nosuchif0"


@pytest.mark.parametrize("name", ["augmented", "stateless"])
def test_a_resume_needs_only_the_default_group(name, tmp_path):
    script = Script(ALL[name], 2, options={"dispatch_batches": False}, epochs=1)

    def resume():
        make_accelerator()
        break_gloo()
        return script.run(tmp_path, (0, 2))

    whole = on_ranks(2, lambda: script.run(save=lambda saver, cut: cut == (0, 2) and saver.save_state(tmp_path)))
    assert on_ranks(2, resume) == [log[2:] for log in whole]


def test_a_node_without_gloo_is_an_error_on_every_rank_that_names_the_remedy():
    def run():
        loader = make_accelerator().prepare(DataLoader(Stream(8)))
        if rank() == 1:
            break_gloo()
        return outcome(list, loader)

    assert all("GLOO_SOCKET_IFNAME" in error and "rank 1" in error for error in on_ranks(2, run, timeout=30))


def test_a_restart_finds_nothing_of_the_attempt_before_in_the_store(tmp_path):
    def attempt(number, stuck):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        dist.init_process_group(
            "gloo", store=dist.PrefixStore(f"{number}", store), rank=int(os.environ["RANK"]), world_size=2
        )
        # torch's own keys are apart for each attempt here, and the patch's are not, as under torchrun.
        dist.distributed_c10d._get_default_store = lambda: store
        loader = make_accelerator().prepare(DataLoader(Stream(8)))
        accelerate_dl_patch.apply(timeout=0.3 if stuck else 30)
        return None if stuck and rank() == 1 else outcome(list, loader)

    assert "did not enter" in on_ranks(2, attempt, 0, True)[0]
    assert on_ranks(2, attempt, 1, False) == on_ranks(2, attempt, 2, False) == ["no error"] * 2


def start_without_a_store():
    """Under MPI, torch registers a store whose every method raises, and counts no collectives."""
    dist.init_process_group("gloo")
    groups = dist.distributed_c10d._world.pg_map
    groups[dist.group.WORLD] = groups[dist.group.WORLD][0], dist.PrefixStore("0/", dist.Store())
    count_no_collectives()
    return make_accelerator(stateful=True)


@pytest.mark.parametrize("loader", [lambda: DataLoader(Stream(12)), lambda: unequal_shards()], ids=["sent", "split"])
@loads_without_a_random_state
def test_a_back_end_without_a_store_gets_a_stand_in(loader, tmp_path):
    def run():
        folder = on_own_node(tmp_path)
        accelerator = start_without_a_store()
        prepared = accelerator.prepare(loader())
        seen = train(accelerator, prepared)
        accelerator.save_state(folder / "step-6")
        accelerator.load_state(accelerate_dl_patch.latest_checkpoint(folder))
        return seen, prepared.iteration

    assert on_ranks(2, run, timeout=40) == [(list(range(12)), 1)] * 2


class FailsAtLength(Stream):
    def __iter__(self):
        yield from range(3)
        if rank() == 1:
            (b"x" * 9_000_000 + b"\xff").decode()  # The error holds all of that.
        yield from range(3)


def test_an_error_that_is_larger_than_the_store_takes_at_once_reaches_all_ranks():
    def run():
        loader = make_accelerator().prepare(already_sharded(DataLoader(FailsAtLength(0))))
        return outcome(list, in_step(loader))

    assert all(error.startswith("UnicodeDecodeError") for error in on_ranks(2, run))


@loads_without_a_random_state
def test_epochs_and_lone_calls_leave_no_keys_in_the_store(tmp_path):
    def run():
        folder = on_own_node(tmp_path)
        accelerator = make_accelerator()
        empty_on_one = already_sharded(DataLoader(Stream(3 * rank())))
        loaders = accelerator.prepare(DataLoader(range(4), shuffle=True), DataLoader(Stream(4)), empty_on_one)
        counts = []
        for _ in range(8):
            for loader in loaders:
                train(accelerator, loader)
            accelerator.save_state(folder / "step-1")
            accelerator.load_state(folder / "step-1")
            if rank() == 1:
                accelerate_dl_patch.latest_checkpoint(folder)
            accelerator.wait_for_everyone()
            counts.append(dist.distributed_c10d._get_default_store().num_keys())
            accelerator.wait_for_everyone()
        return counts

    counts, _ = on_ranks(2, run)
    assert counts[-1] - counts[2] < 3  # A key may be on its way out as they are counted.


@pytest.mark.parametrize("has_gloo", [True, False])
@loads_without_a_random_state
def test_finding_and_loading_a_checkpoint_runs_no_collective_of_the_script(has_gloo, tmp_path):
    """Under NCCL each would need a GPU, and buffers on it for all ranks' data."""
    script = Script(ALL["stateful iterator"], 2, options={"dispatch_batches": False}, epochs=1)

    def save():
        return script.run(save=lambda saver, cut: cut == (0, 2) and saver.save_state(on_own_node(tmp_path) / "s2"))

    def load():
        folder = on_own_node(tmp_path, swapped=True)
        accelerator, loader = script.start()
        if not has_gloo:
            break_gloo()
        before = dist.group.WORLD._get_sequence_number_for_group()
        accelerator.load_state(accelerate_dl_patch.latest_checkpoint(folder))
        return dist.group.WORLD._get_sequence_number_for_group() - before, [[batch.tolist()] for batch in loader]

    logs = on_ranks(2, save)
    assert on_ranks(2, load) == [(0, [entry[1] for entry in log[2:]]) for log in logs]


@pytest.mark.parametrize("has_gloo", [True, False])
def test_gather_for_metrics_reads_nothing_from_the_device(has_gloo):
    def run():
        accelerator = make_accelerator()
        if not has_gloo:
            break_gloo()
            return accelerator.gather_for_metrics(torch.ones(1 + rank())).shape
        accelerator.gather = lambda tensor: torch.cat([tensor, tensor])
        return accelerator.gather_for_metrics(torch.ones(1 + rank(), device="meta")).shape  # It has no values.

    assert on_ranks(2, run) == [(3,), (3,)]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_the_process_group_can_be_made_again_on_the_same_port():
    def run():
        seen = []
        for _ in range(2):
            accelerator = make_accelerator()
            seen.append(train(accelerator, accelerator.prepare(unequal_shards())))
            accelerator.wait_for_everyone()
            group = weakref.ref(dist.group.WORLD)
            dist.destroy_process_group()
            assert group() is None, "It keeps its store's server alive, with the old keys."
            assert os.environ["RANK"] != "0" or not is_listening(int(os.environ["MASTER_PORT"]))
            for state in (AcceleratorState, GradientState, PartialState):
                state._reset_state()
            time.sleep(0.5 * int(os.environ["RANK"]))  # As on stock, rank 1 must not reach the old server.
        return seen, [thread.name for thread in threading.enumerate() if "accelerate_dl_patch" in thread.name]

    assert on_ranks(2, run, timeout=40) == [([list(range(12))] * 2, [])] * 2
