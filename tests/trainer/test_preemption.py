"""A signal under `enable_jit_checkpoint`."""

import os
import signal

import pytest

from tests.support.harness import alone, on_ranks, rank, thorough_except
from tests.support.trainer import make_trainer, shuffled, table, train, transformers

pytestmark = [
    pytest.mark.matrix,
    pytest.mark.skipif(not hasattr(transformers.TrainingArguments, "enable_jit_checkpoint"), reason="new in version 5"),
]
OPTIONS = {"save_strategy": "no", "gradient_accumulation_steps": 3, "max_steps": 7}


class Scheduler(transformers.TrainerCallback):
    """Signals the last rank alone."""

    def __init__(self, event, step, number=signal.SIGTERM):
        def send(args, state, control, **_):
            if state.global_step == step and rank() == args.world_size - 1:
                os.kill(os.getpid(), number)

        setattr(self, event, send)


def preempted(folder, data, scheduler, **options):
    trainer = make_trainer(folder, data, callbacks=[scheduler], enable_jit_checkpoint=True, **options)
    trainer.callback_handler.callbacks[1].jit_manager.kill_wait = 0  # The process would wait for its timer.
    trainer.train()
    return trainer.state.global_step


# The event and the step at which the signal comes, and the checkpoint that follows. An epoch has four steps.
MOMENTS = [
    ("on_substep_end", 0, 1),
    ("on_substep_end", 2, 3),
    ("on_step_end", 2, 2),
    ("on_step_end", 4, 4),
    ("on_epoch_end", 4, 4),
    ("on_epoch_begin", 4, 4),
    ("on_step_begin", 2, 2),
]


@pytest.mark.parametrize(("event", "step", "saved"), thorough_except(MOMENTS, *MOMENTS[1::2]))
def test_a_signal_to_one_rank_gives_one_checkpoint_that_resumes_to_the_same_weights(event, step, saved, tmp_path):
    whole = on_ranks(2, lambda: train(tmp_path / "whole", shuffled, **OPTIONS))
    on_ranks(2, lambda: preempted(tmp_path, shuffled, Scheduler(event, step), **OPTIONS))
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == [f"checkpoint-{saved}"]
    assert not list(tmp_path.glob("*/checkpoint-is-incomplete.txt"))
    assert on_ranks(2, lambda: train(tmp_path, shuffled, True, **OPTIONS))[0]["weights"] == whole[0]["weights"]


@pytest.mark.parametrize(("strategy", "step"), [("steps", 2), ("steps", 8), ("epoch", 8)])
def test_the_evaluation_that_a_notice_has_put_off_runs_after_the_resume(strategy, step, tmp_path):
    options = OPTIONS | {"max_steps": 11, "eval_strategy": strategy, "eval_steps": 2, "save_strategy": strategy}
    options["save_steps"] = 100
    whole = alone(lambda: train(tmp_path / "whole", table, **options))
    assert alone(lambda: preempted(tmp_path, table, Scheduler("on_step_end", step, signal.SIGUSR1), **options)) == step
    assert alone(lambda: train(tmp_path, table, True, **options))["weights"] == whole["weights"]


def test_a_script_that_handles_sigusr1_trains_on_and_gets_its_handlers_back(tmp_path):
    def run():
        heard = []
        signal.signal(signal.SIGUSR1, lambda *_: heard.append("signal"))
        steps = preempted(tmp_path, table, Scheduler("on_step_end", 2, signal.SIGUSR1), **OPTIONS)
        return steps, heard, signal.getsignal(signal.SIGTERM)

    assert alone(run) == alone(run, patched=False) == (7, ["signal"], signal.SIG_DFL)


def test_a_notice_during_a_regular_save_does_not_write_that_checkpoint_again(tmp_path):
    class Counting(transformers.Trainer):
        saved = ()

        def _save_checkpoint(self, *args, **kwargs):
            Counting.saved += (self.state.global_step,)
            super()._save_checkpoint(*args, **kwargs)

    def run():
        options = OPTIONS | {"save_strategy": "steps", "save_steps": 2}
        return preempted(tmp_path, table, Scheduler("on_save", 2), kind=Counting, **options), Counting.saved

    assert alone(run) == (2, (2,))


def test_the_notices_checkpoint_outlasts_the_best_one(tmp_path):
    best = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    options = OPTIONS | best | {"load_best_model_at_end": True, "save_total_limit": 1}
    alone(lambda: preempted(tmp_path, table, Scheduler("on_step_end", 3), **options))
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]
