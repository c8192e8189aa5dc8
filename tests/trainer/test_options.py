"""Trainer's options that reach into the batches or the evaluation."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.data import Stream
from tests.support.harness import alone, make_accelerator, on_ranks

# What works on stock


def test_split_batches_splits_the_rows_that_the_collator_has_made():
    def run():
        def one_row_per_rank(samples):
            return torch.tensor([[samples[0], 0], [samples[0], 1]])

        loader = DataLoader(Stream(3), 1, collate_fn=one_row_per_rank)
        return [batch.tolist() for batch in make_accelerator(split_batches=True).prepare(loader)]

    assert on_ranks(2, run) == [[[[sample, each]] for sample in range(3)] for each in range(2)]


def test_the_evaluation_that_a_resume_makes_up_for_ignores_the_same_keys(tmp_path):
    pytest.importorskip("transformers", "5.0")
    from tests.support import trainer as helpers

    def run(resume):
        options = {"max_steps": 4, "save_steps": 2, "eval_strategy": "epoch"}
        trainer = helpers.make_trainer(tmp_path, lambda: helpers.table(4), **options)
        ignored = []
        trainer.evaluate = lambda ignore_keys: ignored.append(ignore_keys) or {}
        trainer.train(resume, ignore_keys_for_eval=["extra"])
        return ignored

    assert alone(run, None) == alone(run, str(tmp_path / "checkpoint-2")) == [["extra"]] * 2
