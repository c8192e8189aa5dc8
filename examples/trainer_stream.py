"""A small GPT-2 on streamed JSONL shards, shuffled and packed, killed and resumed.

    python examples/trainer_stream.py FOLDER --kill-at 25    # dies by SIGKILL
    python examples/trainer_stream.py FOLDER                 # resumes, and prints the weights' checksum

A run in a new folder that is never killed prints the same checksum. `torchrun` works too.
"""

import argparse
import hashlib
import json
import os
import random
import signal
from pathlib import Path

import datasets
import torch
import transformers

import accelerate_dl_patch

accelerate_dl_patch.apply()

BLOCK = 32


def write_shards(folder: Path) -> None:
    """Stands in for your corpus."""
    words, chance = "the a cat dog bird sees hears follows small old near far".split(), random.Random(0)  # noqa: SIM905
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(4):
        lines = (json.dumps({"text": " ".join(chance.choices(words, k=chance.randint(5, 40)))}) for _ in range(300))
        (folder / f"part-{shard}.jsonl").write_text("\n".join(lines))


class Preemption(transformers.TrainerCallback):
    def __init__(self, step: int | None) -> None:
        self.step = step

    def on_step_end(self, args: object, state: transformers.TrainerState, control: object, **kwargs: object) -> None:
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kill-at", type=int, metavar="STEP")
    options = parser.parse_args()
    arguments = transformers.TrainingArguments(
        str(options.folder / "run"),
        max_steps=30,
        save_steps=10,
        per_device_train_batch_size=2,
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
    )
    with arguments.main_process_first():
        if not (options.folder / "data").exists():
            write_shards(options.folder / "data")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")

    def pack(rows: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        tokens = [token for ids in tokenizer(rows["text"])["input_ids"] for token in [*ids, tokenizer.eos_token_id]]
        blocks = [tokens[at : at + BLOCK] for at in range(0, len(tokens) - BLOCK + 1, BLOCK)]
        return {"input_ids": blocks, "labels": blocks}

    files = sorted(map(str, (options.folder / "data").glob("*.jsonl")))
    stream = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
    stream = stream.shuffle(seed=0, buffer_size=200).map(pack, batched=True, batch_size=32, remove_columns="text")

    transformers.set_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=BLOCK, n_embd=16, n_layer=2, n_head=2))
    trainer = transformers.Trainer(model, arguments, train_dataset=stream, callbacks=[Preemption(options.kill_at)])
    trainer.train(resume_from_checkpoint=any((options.folder / "run").glob("checkpoint-*")) or None)
    weights = b"".join(weight.detach().cpu().numpy().tobytes() for weight in model.parameters())
    trainer.accelerator.print("weights:", hashlib.sha256(weights).hexdigest()[:16])


if __name__ == "__main__":
    main()
