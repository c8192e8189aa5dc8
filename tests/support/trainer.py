"""A tiny model, its data and a `Trainer` for them. Importing this skips the test if Transformers is missing."""

import itertools

import datasets
import pytest
import torch

from tests.support.data import reads

transformers = pytest.importorskip("transformers")
from transformers import Trainer, TrainingArguments  # noqa: E402

# On CPU ranks, Transformers 4 asks torch to load onto "cpu:0".
if transformers.__version__.startswith("4."):
    torch.serialization.register_package(9, lambda _: None, lambda storage, place: storage if "cpu" in place else None)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Embedding(64, 6), torch.nn.Dropout(0.3), torch.nn.Linear(6, 64))
        self.seen = []

    def forward(self, input_ids, labels):
        self.seen += labels[:, 0].tolist() if self.training else []
        return {"loss": torch.nn.functional.cross_entropy(self.layers(input_ids).transpose(1, 2), labels)}


def tokenize(row):
    return {"tokens": [reads.note(row["id"]) % 64, *range(row["id"] % 4)]}


def pack(rows):
    tokens = list(itertools.chain(*rows["tokens"]))
    return {"tokens": [tokens[at : at + 3] for at in range(0, len(tokens) - 2, 3)]}


def pad_and_mask(rows):
    """Dynamic padding, and a random mask as for masked language modelling."""
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["tokens"]) for row in rows], batch_first=True)
    return {"input_ids": labels * (torch.rand(labels.shape) > 0.2), "labels": labels}


def table(size=44):
    return [tokenize({"id": index}) for index in range(size)]


def stream(size=44, first=0):
    return (
        datasets.Dataset.from_dict({"id": range(first, first + size)})
        .to_iterable_dataset(4)
        .map(tokenize, remove_columns="id")
    )


def make_trainer(folder, data, kind=Trainer, callbacks=(), **options):
    torch.manual_seed(0)
    defaults = {"max_steps": 12, "save_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 0.05}
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "dataloader_pin_memory": False}
    arguments = TrainingArguments(str(folder), use_cpu=True, remove_unused_columns=False, **quiet, **defaults | options)
    return kind(Model(), arguments, pad_and_mask, data(), table(5), callbacks=list(callbacks))


def train(folder, data, resume=None, **options):
    trainer = make_trainer(folder, data, **options)
    trainer.train(resume_from_checkpoint=resume if resume in (None, True) else str(resume))
    return {"weights": [weight.tolist() for weight in trainer.model.parameters()], "seen": trainer.model.seen}


def shuffled():
    return stream().shuffle(seed=1, buffer_size=8)
