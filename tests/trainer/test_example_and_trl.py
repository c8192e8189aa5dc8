"""The Trainer example and TRL, with the real distilgpt2 tokenizer."""

import contextlib
import io
import runpy
import sys

import datasets
import pytest

from accelerate_dl_patch import RankError
from tests.support.data import reads
from tests.support.harness import alone, messages, on_ranks
from tests.support.paths import ROOT

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.libraries
EXAMPLE = ROOT / "examples" / "trainer_stream.py"


def test_the_example_resumes_to_the_same_weights(tmp_path):
    def run(*arguments):
        sys.argv = [str(EXAMPLE), *map(str, arguments)]
        with contextlib.redirect_stdout(io.StringIO()) as printed, messages() as heard:
            runpy.run_path(str(EXAMPLE), run_name="__main__")
        return printed.getvalue().splitlines()[-1], heard

    whole, _ = alone(run, tmp_path / "whole", patched=False)
    with pytest.raises(RankError, match="died"):
        alone(run, tmp_path / "killed", "--kill-at", 25, patched=False)
    assert whole.startswith("weights:")
    announced = ["Resuming at epoch 0, step 20: the loader seeks straight there."]
    assert alone(run, tmp_path / "killed", patched=False) == (whole, announced)


def test_sft_trainer_resumes_a_stream(tmp_path):
    trl = pytest.importorskip("trl")

    def run(resume):
        texts = datasets.Dataset.from_dict({"text": [f"Number {n} is {'very ' * (n % 5)}nice." for n in range(900)]})
        stream = texts.to_iterable_dataset(4).map(reads.note).shuffle(seed=0, buffer_size=16)
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        transformers.set_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=32, n_embd=8, n_layer=1, n_head=2))
        options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "loss_type": "nll"}
        arguments = trl.SFTConfig(str(tmp_path), max_steps=42, save_steps=40, per_device_train_batch_size=2, **options)
        trl.SFTTrainer(model, arguments, train_dataset=stream, processing_class=tokenizer).train(resume)
        return [weight.double().sum().item() for weight in model.parameters()]

    reads.reset()
    whole, reads_in_all = on_ranks(2, run, None), reads.count
    reads.reset()
    assert on_ranks(2, run, str(tmp_path / "checkpoint-40")) == whole
    assert reads.count < reads_in_all - 100
