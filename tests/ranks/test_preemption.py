"""`preempted()`."""

import signal
import time
from unittest import mock

import pytest
import torch.distributed as dist

import accelerate_dl_patch
from accelerate_dl_patch.ranks import progress
from tests.support.harness import FORK, alone, make_accelerator, on_ranks, rank

pytestmark = pytest.mark.matrix


def answers(signalled, number=signal.SIGTERM, late=None):
    make_accelerator()
    given = []
    for step in range(6):
        time.sleep(0.05 * (rank() == late))
        if (rank(), step) == (signalled, 2):
            signal.raise_signal(number)
        given.append(accelerate_dl_patch.preempted())
    return given


@pytest.mark.parametrize(("signalled", "number", "late"), [(0, signal.SIGTERM, 0), (2, signal.SIGUSR1, 1)])
def test_it_turns_true_on_all_ranks_at_the_next_call(signalled, number, late):
    assert on_ranks(3, answers, signalled, number, late) == [[False] * 3 + [True] * 3] * 3


def test_a_single_process_knows_at_once():
    assert alone(answers, 0) == [False] * 2 + [True] * 4


def test_it_runs_no_collective_on_the_jobs_own_group():
    def run():
        make_accelerator()
        before = progress.collective_count()
        return any(answers(None)), progress.collective_count() - before

    assert on_ranks(2, run) == [(False, 0)] * 2


def test_ranks_that_gloo_cannot_connect_agree_all_the_same():
    def run():
        make_accelerator()
        with mock.patch.object(dist, "ProcessGroupGloo", side_effect=RuntimeError("no interface")):
            return answers(1)

    assert on_ranks(2, run) == [[False] * 2 + [True] * 4] * 2


@pytest.mark.parametrize("is_set_first", [True, False])
def test_the_scripts_own_handler_still_runs(is_set_first):
    def run():
        heard = []
        if not is_set_first:
            accelerate_dl_patch.preempted()
        signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
        return answers(0)[-1], heard

    assert alone(run) == (True, [signal.SIGTERM])


def test_a_process_that_is_forked_later_can_still_be_terminated():
    def run():
        accelerate_dl_patch.preempted()
        has_begun = FORK.Event()
        child = FORK.Process(target=lambda: (has_begun.set(), time.sleep(600)))
        child.start()
        has_begun.wait()
        child.terminate()
        child.join(20)
        return child.exitcode

    assert alone(run) == -signal.SIGTERM
