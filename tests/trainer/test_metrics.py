"""What the patch adds to Trainer's logs."""

import pytest

from tests.support.harness import alone
from tests.support.trainer import make_trainer, stream

pytestmark = pytest.mark.matrix


def test_the_wait_for_data_is_in_the_training_logs_and_the_final_metrics(tmp_path):
    def run():
        trainer = make_trainer(tmp_path, stream, max_steps=3, eval_strategy="steps", eval_steps=3)
        trainer.args.logging_strategy, trainer.args.logging_steps = "steps", 1
        return trainer.train().metrics, trainer.state.log_history

    metrics, history = alone(run)
    waits = [entry.get("data_wait_seconds") for entry in history if "eval_runtime" not in entry]
    assert len(waits) == 4
    assert 0 < waits[0] <= waits[1] <= waits[2] <= waits[3] == metrics["data_wait_seconds"]
    assert sum("data_wait_seconds" not in entry for entry in history) == 1
