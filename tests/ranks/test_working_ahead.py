"""A dispatched stream's batches travel while the script trains, and nothing else shows it."""

import dataclasses
import gc
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from itertools import count, islice

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import accelerate_dl_patch
from accelerate_dl_patch.ranks import channel
from accelerate_dl_patch.sources.stream import collector, weighing
from tests.support.data import StatefulStream, Stream, noise, reads
from tests.support.harness import (
    FORK,
    accelerate_has,
    draws,
    make_accelerator,
    on_ranks,
    outcome,
    plain,
    rank,
    thorough_except,
)

pytestmark = pytest.mark.matrix


def comes_true(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(condition())


def train(accelerator):
    accelerator.backward(torch.ones((), requires_grad=True))


def own_threads():
    return [
        thread.name for thread in threading.enumerate() if thread.name.endswith(("collector", "sender", "receiver"))
    ]


def pin_with(function):
    """There is no pinned memory without a GPU."""
    stock = channel.Inbox.__init__
    channel.Inbox.__init__ = lambda inbox, transport, _: stock(inbox, transport, function)


class Endless(IterableDataset):
    def __init__(self, width=1):
        self.width = width

    def __iter__(self):
        return (torch.full((self.width,), reads.note(number)) for number in count())


@pytest.mark.parametrize(
    ("options", "width", "window"),
    [
        ({"num_workers": 1}, 1, 1),
        ({"num_workers": 1}, 1, 5),
        ({"num_workers": 1, "drop_last": True}, 1, 1),
        ({"num_workers": 1, "persistent_workers": True}, 1, 1),
        ({}, 100_000, 1),
    ],
    ids=["workers", "window", "drop_last", "persistent", "no workers"],
)
def test_the_next_batches_arrive_and_are_pinned_while_no_script_asks(options, width, window):
    pinned = FORK.Value("i", 0)

    def pin(batch):
        if rank() == 2:
            pinned.value += 1
        return batch

    def run():
        pin_with(pin)
        accelerator = make_accelerator()
        batches = iter(accelerator.prepare(DataLoader(Endless(width), 1, **options)))
        for _ in range(2):
            list(islice(batches, window))
            train(accelerator)
        return comes_true(lambda: pinned.value >= 3 * window)

    assert on_ranks(3, run) == [True] * 3


_reads_in_this_worker = count()


class Tracing(Stream):
    """Its samples show all that the worker has ever read, through state that no checkpoint sees."""

    def __iter__(self):
        for sample in self.mine():
            yield {"id": sample, "noise": noise(), "reads": next(_reads_in_this_worker)}


@dataclasses.dataclass(frozen=True)
class Job:
    world: int
    size: int
    workers: int
    persistent: bool
    drop_last: bool
    window: int
    cap: int  # the step at which the first epoch is broken off

    @classmethod
    def drawn(cls, seed):
        chance = random.Random(seed)
        world = chance.choice([1, 2, 3])
        size = world * 4 * chance.randrange(3, 8)
        return cls(world, size, 1 + seed % 2, seed % 3 == 0, seed % 5 == 0, chance.choice([1, 3]), 1 + seed % 4)

    def run(self, pause_seed):
        chance = random.Random(f"{pause_seed} {rank()}")
        accelerator = make_accelerator()
        is_patched = accelerate_dl_patch.status().applied
        set_seed(0)
        options = {"num_workers": self.workers, "persistent_workers": self.persistent, "drop_last": self.drop_last}
        loader = accelerator.prepare(DataLoader(Tracing(self.size), 2, **options))
        log, positions = [], []
        for cap in (self.cap, None):
            for step, batch in enumerate(loader, 1):
                log.append((plain(batch), draws(), accelerator.gradient_state.end_of_dataloader))
                if step % self.window == 0:
                    train(accelerator)
                time.sleep(0 if pause_seed is None else chance.choice([0, 0, 0.05]))
                if is_patched:
                    positions.append([loader.state_dict()[key] for key in ("step", "samples")])
                if step == cap:
                    break
        return log, positions


@pytest.mark.parametrize("seed", thorough_except(list(range(60)), *range(7)))
def test_batches_draws_and_positions_do_not_depend_on_how_far_the_work_has_come(seed):
    job = Job.drawn(seed)
    stock = on_ranks(job.world, job.run, None, patched=False)
    quick = on_ranks(job.world, job.run, None)
    ranks = job.world if accelerate_has("0.33") else 1  # Before that, stock's other ranks draw no seed for workers.
    assert [log for log, _ in quick[:ranks]] == [log for log, _ in stock[:ranks]], job
    assert on_ranks(job.world, job.run, seed) == quick, job


def test_a_save_holds_the_batches_handed_out_although_more_have_arrived(tmp_path):
    def run(resumes):
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(DataLoader(StatefulStream(40), 2, num_workers=1))
        if resumes:
            accelerator.load_state(tmp_path)
        seen = []
        for batch in loader:
            seen.append(batch.tolist())
            train(accelerator)
            if len(seen) == 3 and not resumes:
                assert comes_true(lambda: reads.count >= 2 * (4 * 2 + 1 + 2))  # two more are with the worker
                accelerator.save_state(tmp_path)
        return seen

    reads.reset()
    assert [whole[3:] for whole in on_ranks(2, run, False)] == on_ranks(2, run, True)


class Unsendable:
    """It gets from the worker to rank 0, and no further."""

    def __reduce__(self):
        if get_worker_info() is None:
            raise TypeError("sample 13")
        return Unsendable, ()


class Failing(Stream):
    def __init__(self, how):
        super().__init__(40)
        self.how = how

    def __iter__(self):
        for sample in self.ids:
            if sample == 13 and self.how == "raises":
                raise ValueError("sample 13")
            if sample == 13 and self.how == "hangs":
                time.sleep(60)
            yield Unsendable() if sample == 13 else sample


@pytest.mark.parametrize(
    ("how", "error"), [("raises", "sample 13"), ("cannot be sent", "sample 13"), ("hangs", "timed out after 1 seconds")]
)
def test_an_error_that_is_met_early_is_raised_at_its_step(how, error):
    def run():
        accelerator = make_accelerator()
        seen = []

        def loop():
            for batch in accelerator.prepare(DataLoader(Failing(how), 1, num_workers=1, collate_fn=list, timeout=1)):
                seen.extend(batch)
                if len(seen) % 4 == 0:
                    train(accelerator)
                    time.sleep(0.2)

        return outcome(loop), seen, comes_true(lambda: not own_threads())

    for number, (raised, seen, is_clean) in enumerate(on_ranks(2, run)):
        assert error in raised
        assert (seen, is_clean) == (list(range(number, 12, 2)), True)


class SlowOnce(Stream):
    def __iter__(self):
        for sample in self.ids:
            time.sleep(1.5 * (sample == 4))
            yield sample


def test_the_loaders_timeout_counts_only_while_the_script_waits():
    def run():
        seen = []
        for batch in make_accelerator().prepare(DataLoader(SlowOnce(8), 1, num_workers=1, timeout=1)):
            seen.append(batch.item())
            time.sleep(2.5 * (len(seen) == 1))
        return seen

    assert on_ranks(2, run) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_a_worker_that_is_killed_during_a_step_stops_all_ranks_at_one_step():
    def run():
        seen = []

        def loop():
            for batch in make_accelerator().prepare(DataLoader(Endless(), 1, num_workers=1)):
                seen.append(batch)
                if len(seen) == 3 and rank() == 0:
                    os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)

        return outcome(loop).partition(":")[0], len(seen)

    first, second = on_ranks(2, run)
    assert first == second
    assert first[0] != "no error"


@pytest.mark.parametrize("late", [None, 0, 1])
def test_breaks_nested_passes_and_forks_leave_nothing_behind(late):
    def fork_and_drop(batches):
        if (child := os.fork()) == 0:
            try:
                batches.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)

    def run():
        accelerator = make_accelerator()
        loader = accelerator.prepare(DataLoader(Endless(), 1, num_workers=1))
        in_process = iter(accelerator.prepare(DataLoader(Endless(100_000), 1)))
        seen, open_files = [], []
        for _ in range(3):
            for step, batch in enumerate(loader):
                seen += [batch.item(), next(iter(loader)).item(), next(in_process)[0, 0].item()]
                fork_and_drop(in_process)
                if step == 1:
                    time.sleep(0.7 * (rank() == late))
                    break
            dist.barrier()
            assert comes_true(lambda: len(own_threads()) == rank())  # the receiver of `in_process`
            del batch
            gc.collect()
            assert comes_true(lambda: "QueueFeederThread" not in str(threading.enumerate()))
            open_files.append(len(os.listdir("/dev/fd")))
        dist.barrier()
        in_process.close()
        assert open_files[1] == open_files[2]
        return seen, comes_true(lambda: not own_threads()), multiprocessing.active_children()

    for own, result in enumerate(on_ranks(2, run)):
        wanted = [each + own for step in range(6) for each in (2 * (step % 2), 0, 2 * step)]
        assert result == (wanted, True, [])


class Gated(Stream):
    def __init__(self, gate):
        super().__init__(40)
        self.gate = gate

    def __iter__(self):
        for sample in self.ids:
            if sample == 3:
                self.gate.wait()
            yield torch.tensor([sample, next(_reads_in_this_worker)])


def test_leaving_a_loop_does_not_wait_for_persistent_workers_and_the_next_pass_is_stocks():
    def run(is_open):
        gate = FORK.Event()
        if is_open:
            gate.set()
        loader = make_accelerator().prepare(DataLoader(Gated(gate), 1, num_workers=1, persistent_workers=True))
        first = next(iter(loader)).tolist()
        gate.set()
        return first, next(iter(loader)).tolist()

    assert on_ranks(2, run, False, timeout=30) == on_ranks(2, run, True, patched=False)


def test_views_that_are_held_ahead_stay_views_of_each_other():
    whole = torch.arange(12).view(3, 4).share_memory_()
    inputs, labels = whole[:, :-1], whole[:, 1:]
    assert weighing.take_out_of_shared_memory([inputs, labels]) < 2 * whole.nbytes + 100
    inputs[0, 1] = -1
    assert (labels[0].tolist(), labels.stride(), labels.is_shared()) == ([-1, 2, 3], (4, 1), False)


LEAVES_A_PASS_OPEN = """
import itertools, sys, time, torch, accelerate, accelerate_dl_patch
accelerate_dl_patch.apply()

class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return itertools.repeat(torch.ones(100_000))

accelerator = accelerate.Accelerator(cpu=True)
batches = iter(accelerator.prepare(torch.utils.data.DataLoader(Endless(), num_workers=1)))
next(batches), next(batches)
time.sleep(accelerator.process_index == int(sys.argv[1]))
"""


@pytest.mark.parametrize("late", [0, 1])
def test_the_interpreter_exits_cleanly_in_the_middle_of_a_pass(late, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(LEAVES_A_PASS_OPEN)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launch, "--nproc-per-node=2", script, str(late)], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    assert "terminate called" not in done.stderr


class Opaque:
    def __init__(self, samples):
        self.tensor = torch.stack(samples)


class Image(torch.Tensor):
    pass


def as_image(samples):
    return torch.stack(samples).as_subclass(Image)


@pytest.mark.parametrize("collate", [None, Opaque, as_image, lambda samples: [samples[0].numpy().tobytes()]])
def test_what_is_held_ahead_is_bounded_in_bytes_and_stays_out_of_shared_memory(collate):
    window, fitting = 50, 10

    def run():
        collector.MOST_BYTES = fitting * 800_000
        accelerator = make_accelerator()
        batches = iter(accelerator.prepare(DataLoader(Endless(100_000), 1, num_workers=1, collate_fn=collate)))
        next(batches)
        open_files = len(os.listdir("/dev/fd"))
        for _ in range(2):
            assert sum(1 for _ in islice(batches, window)) == window
            train(accelerator)
        handed_out = 2 * (2 * window + 1)
        assert comes_true(lambda: reads.count >= handed_out + fitting)
        time.sleep(0.5)
        gc.collect()  # torch 2.6 leaves a tensor subclass that it has pickled in a cycle.
        result = reads.count - handed_out, len(os.listdir("/dev/fd")) - open_files
        dist.barrier()
        return result

    reads.reset()
    (ahead, more_files), _ = on_ranks(2, run)
    assert ahead <= 1 + 2 + fitting + 2  # to know the last step, one step, the bytes, and the worker's two tasks
    assert more_files < fitting
