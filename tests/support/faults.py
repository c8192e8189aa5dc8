"""Faults at chosen samples, and a loop that shows what the script gets."""

import os
import signal
import time

import pytest
import torch
from accelerate.utils import set_seed

from accelerate_dl_patch.ranks import retries
from tests.support.harness import draws, make_accelerator, plain, rank


def without_pauses():
    retries.PAUSES = (0,) * len(retries.PAUSES)


class Faults:
    """Each sample in `at` fails the first `times` times that any process reads it."""

    def __init__(self, folder, at=(), how="drops", times=1):
        self.folder, self.at, self.how, self.times = folder, at, how, times

    def __call__(self, number):
        for attempt in range(self.times if number in self.at else 0):
            try:
                (self.folder / f"fault {number} {attempt}").touch(exist_ok=False)
            except FileExistsError:
                continue
            self._fail(attempt)
        return number

    def _fail(self, attempt):
        if self.how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.how == "hangs":
            time.sleep(600)
        raise {"drops": ConnectionResetError, "times out": TimeoutError, "other": OSError}[self.how](f"try {attempt}")

    @property
    def count(self):
        return len(list(self.folder.glob("fault *")))


def backward(accelerator):
    accelerator.backward(torch.ones((), requires_grad=True))


def trained_on(make_loader, epochs=2, save=None, load=None, seed_by_rank=False, **options):
    """Each step's batch and the model's draws. `save` is a step and a folder."""
    accelerator = make_accelerator(stateful=True, **options)
    set_seed(rank() * seed_by_rank)
    loader = accelerator.prepare(make_loader())
    if load is not None:
        accelerator.load_state(load)
    seen = []
    for _ in range(loader.iteration, epochs):
        for batch in loader:
            seen.append((plain(batch), draws()))
            backward(accelerator)
            accelerator.wait_for_everyone()
            if save is not None and len(seen) == save[0]:
                accelerator.save_state(save[1])
    return seen


def gathered(make_loader, epochs=2, save=None, load=None, **options):
    """For each epoch, each step's ids on all ranks. `save` is a step and a folder."""
    accelerator = make_accelerator(stateful=True, **options)
    set_seed(0)
    loader = accelerator.prepare(make_loader())
    if load is not None:
        accelerator.load_state(load)
    seen = []
    for epoch in range(epochs):
        seen.append([])
        for batch in loader:
            backward(accelerator)
            seen[-1].append(accelerator.gather_for_metrics(batch["id"]).tolist())
            if save is not None and (epoch, len(seen[-1])) == (0, save[0]):
                accelerator.save_state(save[1])
    return seen


def told_by(kind, function, *args):
    """The text and the notes of the error that a call has to raise."""
    with pytest.raises(kind) as caught:
        function(*args)
    assert type(caught.value) is kind
    return "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
