"""Real ranks, and the check that every test of exactness comes down to."""

import contextlib
import dataclasses
import inspect
import logging
import multiprocessing
import os
import queue
import random
import sys
import threading
import warnings
from collections.abc import Callable
from unittest import mock

import accelerate
import numpy as np
import pytest
import torch
from accelerate.utils import set_seed
from packaging.version import Version

import accelerate_dl_patch
from accelerate_dl_patch import PatchWarning, batches
from accelerate_dl_patch.cli.verify.launch import run_on_ranks
from accelerate_dl_patch.patching import registry

FORK = multiprocessing.get_context("fork")
# The packages that may have imported a patched function by its name.
USERS_OF_PATCHED_NAMES = {
    *("accelerate", "transformers", "trl", "datasets", "deepspeed", "torch_xla"),
    *("tests", "benchmarks", "__main__"),
}


def accelerate_has(version):
    return Version(accelerate.__version__) >= Version(version)


def needs_accelerate(version):
    return pytest.mark.skipif(not accelerate_has(version), reason=f"new in accelerate {version}")


loads_without_a_random_state = pytest.mark.skipif(
    accelerate.__version__.startswith("0.33."), reason="stock's load_state raises KeyError('step') then"
)


def thorough_except(cases, *quick):
    """Parameters of which only the `quick` ones run in `nox -s tests`. The others run in `nox -s thorough`."""
    assert all(case in cases for case in quick)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]), marks=() if case in quick else pytest.mark.thorough
        )
        for case in cases
    ]


def apply_quickly():
    """`apply()`, without its search through all other modules, which takes longer than most tests do.

    The tests of `apply` and of the command line run the whole search.
    """
    others = {name.partition(".")[0] for name in sys.modules} - USERS_OF_PATCHED_NAMES
    with mock.patch.object(registry, "_NOT_REBOUND", others):
        accelerate_dl_patch.apply()


def on_ranks(world, function, *args, patched=True, timeout=90):
    def task():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "The first batch after the resume", PatchWarning)
        if patched:
            apply_quickly()
        return function(*args)

    return run_on_ranks(task, world, timeout, "fork")


def alone(function, *args, **options):
    return on_ranks(1, function, *args, **options)[0]


def make_accelerator(stateful=False, cpu=True, **options):
    """An `Accelerator` with these loader options, in any version's spelling."""
    configuration = getattr(accelerate.utils, "DataLoaderConfiguration", None)
    known = inspect.signature(configuration).parameters if configuration else {}
    if "use_stateful_dataloader" in known:
        options["use_stateful_dataloader"] = stateful
    elif accelerate_dl_patch.status().applied:
        accelerate_dl_patch.apply(stateful=stateful)
    if configuration:
        loading = {name: options.pop(name) for name in list(options) if name in known}
        options["dataloader_config"] = configuration(**loading)
    return accelerate.Accelerator(cpu=cpu, **options)


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def world_size():
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def in_step(loader):
    """The loader's batches, with a collective after each, as in training."""
    for batch in loader:
        yield batch
        accelerate.PartialState().wait_for_everyone()


def prefetched(batches):
    """As a script's own prefetcher hands them out, from a thread."""
    ready = queue.Queue(2)

    def read():
        try:
            for batch in batches:
                ready.put(batch)
        finally:
            ready.put(None)

    threading.Thread(target=read, daemon=True).start()
    return iter(ready.get, None)


def on_own_node(root, swapped=False):
    """Make this rank a machine of its own, and return its disk."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    return root / f"node{int(os.environ['RANK']) ^ swapped}"


def count_no_collectives():
    """As MPI and XLA do not."""

    def refuse(group):
        raise RuntimeError("This back end has no sequence numbers.")

    torch.distributed.ProcessGroup._get_sequence_number_for_group = refuse


def plain(batch):
    return [leaf.tolist() if hasattr(leaf, "tolist") else leaf for _, leaf in batches.leaves(batch)]


def draws():
    """What a model with dropout would draw."""
    return torch.rand(()).item(), random.random(), np.random.randn()


def outcome(function, *args):
    """The error that a call raises, as text, for a test to compare across ranks."""
    try:
        function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


@contextlib.contextmanager
def messages():
    """Collects the patch's warnings and log lines, apart from the one that says that it is active."""
    heard = []
    handler = logging.Handler()
    handler.addFilter(lambda record: not record.getMessage().startswith("The patch is active"))
    handler.emit = lambda record: heard.append(record.getMessage())
    logging.getLogger("accelerate_dl_patch").addHandler(handler)
    with warnings.catch_warnings():
        warnings.simplefilter("always", PatchWarning)
        warnings.showwarning = lambda message, *_: heard.append(str(message))
        yield heard
    logging.getLogger("accelerate_dl_patch").removeHandler(handler)


def warnings_in(function, *args):
    """A call's result, and the patch's warnings apart from the one about replays."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PatchWarning)
        result = function(*args)
    told = [str(each.message) for each in caught if each.category is PatchWarning]
    return result, [text for text in told if "no state to seek by" not in text]


@dataclasses.dataclass
class Script:
    """A training script. `style` is how it resumes: "stateful", "skip", or "by hand" with `continue`."""

    make_loader: Callable
    world: int = 1
    style: str = "stateful"
    options: dict = dataclasses.field(default_factory=dict)
    epochs: int = 3
    sets_epoch: bool = True
    seed_by_rank: bool = False
    describe: Callable = plain
    cap: int | None = None  # the step at which each epoch's loop is broken off

    def start(self):
        accelerator = make_accelerator(self.style == "stateful", **self.options)
        set_seed(5 + rank() * self.seed_by_rank)
        return accelerator, accelerator.prepare(self.make_loader())

    def run(self, load=None, at=(0, 0), save=lambda accelerator, cut: None):
        """One entry for each step after the cut `at`, which is (epoch, steps done)."""
        accelerator, loader = self.start()
        if load is not None:
            draws()
            accelerator.load_state(str(load))
        log, (first_epoch, done) = [], at
        if load is not None and self.style == "stateful" and not self.sets_epoch:
            first_epoch, done = loader.iteration, done * (loader.iteration == first_epoch)
        if done == self.cap:
            first_epoch, done = first_epoch + 1, 0
        for epoch in range(first_epoch, self.epochs):
            if self.sets_epoch and hasattr(loader, "set_epoch"):
                loader.set_epoch(epoch)
            active = accelerator.skip_first_batches(loader, done) if done and self.style == "skip" else loader
            for step, batch in enumerate(active, 1 if self.style == "by hand" else done + 1):
                if self.options.get("even_batches", True):
                    accelerator.wait_for_everyone()  # as the gradients do
                if step > done:
                    log.append(
                        ((epoch, step), self.describe(batch), accelerator.gradient_state.end_of_dataloader, draws())
                    )
                    save(accelerator, (epoch, step))
                if step == self.cap:
                    break
            done = 0
        return log


def check_every_cut(script, folder, every=1):
    """Resume after each step of all but the last epoch, save again one step later, and resume from that too."""

    def saver(name, wanted):
        def save(accelerator, cut):
            if wanted(cut):
                accelerator.save_state(str(folder / f"{name}{cut}"))

        return save

    def record():
        return script.run(), script.run(save=saver("first", lambda cut: cut[0] < max(script.epochs - 1, 1)))

    logs = on_ranks(script.world, record)
    for undisturbed, saving in logs:
        assert saving == undisturbed, "saving changed the run"
    cuts = [entry[0] for entry in logs[0][0]]
    chosen = [place for place, cut in enumerate(cuts) if cut[0] < max(script.epochs - 1, 1)]
    chosen = [place for place in chosen if place % every == 0 or logs[0][0][place][2]]
    assert len(chosen) > 2

    def resume_all():
        rests = []
        for place in chosen:
            again = cuts[place + 1] if place + 1 < len(cuts) and place % 3 == 0 else None
            rests.append(
                (
                    place,
                    script.run(
                        folder / f"first{cuts[place]}",
                        cuts[place],
                        saver("second", again.__eq__ if again else lambda _: False),
                    ),
                )
            )
            if again:
                accelerate.PartialState().wait_for_everyone()
                rests.append((place + 1, script.run(folder / f"second{again}", again)))
        return rests

    for (whole, _), rests in zip(logs, on_ranks(script.world, resume_all, timeout=200), strict=True):
        for place, rest in rests:
            assert [entry[:3] for entry in rest] == [entry[:3] for entry in whole[place + 1 :]], f"after {cuts[place]}"
            assert rest == whole[place + 1 :], f"other random draws after {cuts[place]}"
    return [whole for whole, _ in logs]


def straight_and_resumed(script, folder):
    """`script(save, load)` returns what it saw after its checkpoint."""
    return alone(script, folder, None), alone(script, None, folder)
