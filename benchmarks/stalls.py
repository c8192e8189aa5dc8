"""How long a step waits for a stream: dispatched by stock, dispatched by the patch, and read by each rank.

A step is a sleep, which leaves the cores free as a GPU does, and an all-reduce.
"""

import json
import sysconfig
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import datasets
import tokenizers
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from accelerate_dl_patch import already_sharded
from tests.support.harness import make_accelerator, on_ranks, rank
from tests.support.trainer import Trainer, TrainingArguments

from .timing import summaries

WORLDS = (2, 4, 8)
CONTENDERS = ("stock", "patched", "each rank reads")
WARM_UP, STEPS = 3, 12
ACCUMULATION = 4
FILES, TOKENS = 16, 512


class Slow(IterableDataset):
    """Endless, and a sample takes a millisecond of sleep."""

    def __init__(self, shape):
        self.sample = torch.ones(shape)

    def __iter__(self):
        number = get_worker_info().id if get_worker_info() else 0
        while True:
            time.sleep(0.001)
            yield {"x": self.sample, "worker": number}


class Case(NamedTuple):
    loader: Callable  # from the number of workers, and whether it is for this rank alone
    step: float  # seconds
    workers: int


def _slow(shape, batch_size, workers, _):
    return DataLoader(Slow(shape), batch_size, num_workers=workers)


def _write_corpus(folder):
    """Python's own library is the text, and a byte-level BPE is trained on it."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(path.read_text(errors="replace") for path in sources)
    texts = [text[start : start + 3000] for start in range(0, len(text), 3000)]
    for number in range(FILES):
        rows = (json.dumps({"text": each}) for each in texts[number::4] + texts[::4])
        (folder / f"{number}.jsonl").write_text("\n".join(rows))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, vocab_size=8000, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))


def _tokenizing(folder, workers, is_own):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    files = [str(folder / f"{number}.jsonl") for number in range(FILES)]
    files = files[rank() :: dist.get_world_size()] if is_own else files
    rows = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
    rows = rows.map(lambda row: {"x": torch.tensor(tokenizer.encode(row["text"]).ids)}, remove_columns="text")
    return DataLoader(rows, 8, num_workers=workers)


def _waits_in_loop(case, is_own):
    accelerator = make_accelerator()
    loader = case.loader(case.workers, is_own)
    batches = iter(accelerator.prepare(already_sharded(loader) if is_own else loader))
    waits = []
    for _ in range(WARM_UP + STEPS):
        asked = time.perf_counter()
        next(batches)
        waits.append(time.perf_counter() - asked)
        accelerator.backward(torch.ones((), requires_grad=True))
        time.sleep(case.step)
        dist.all_reduce(torch.zeros(1))
    return waits


class _Sleeper(torch.nn.Linear):
    def forward(self, x, worker):
        time.sleep(0.1)
        return {"loss": super().forward(x).mean()}


def _waits_in_trainer(folder):
    waits = []

    class Timed(Trainer):
        def get_batch_samples(self, *args, **kwargs):
            asked = time.perf_counter()
            samples = super().get_batch_samples(*args, **kwargs)
            waits.append(time.perf_counter() - asked)
            return samples

        def log(self, *args, **kwargs):
            pass

    arguments = TrainingArguments(
        str(folder),
        use_cpu=True,
        max_steps=WARM_UP + STEPS,
        gradient_accumulation_steps=ACCUMULATION,
        dataloader_num_workers=2,
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to=[],
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    Timed(_Sleeper(1024, 1), arguments, train_dataset=Slow((1024,))).train()
    return waits


def _slowest(world, name, function, *args):
    """The wait of the slowest rank, at each step."""
    waits = on_ranks(world, function, *args, patched=name != "stock", timeout=600)
    return list(map(max, zip(*waits, strict=True)))[WARM_UP:]


def _by_step(waits):
    return summaries([dict(zip(waits, step, strict=True)) for step in zip(*waits.values(), strict=True)])


def title(data, world):
    return f"{data}, {world} ranks"


def run():
    results = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        on_ranks(1, _write_corpus, folder, patched=False, timeout=600)
        cases = {
            "32 KB": Case(partial(_slow, (1024,), 8), 0.1, 2),
            "19 MB": Case(partial(_slow, (3, 224, 224), 32), 0.6, 2),
            "tokenizing": Case(partial(_tokenizing, folder), 0.2, 2),
            "32 KB without workers": Case(partial(_slow, (1024,), 8), 0.1, 0),
            "19 MB without workers": Case(partial(_slow, (3, 224, 224), 32), 0.6, 0),
        }
        for data, case in cases.items():
            for world in WORLDS:
                waits = {
                    name: _slowest(world, name, _waits_in_loop, case, name == "each rank reads") for name in CONTENDERS
                }
                results[title(data, world)] = _by_step(waits)
        for world in WORLDS:
            waits = {name: _slowest(world, name, _waits_in_trainer, folder) for name in CONTENDERS[:2]}
            results[title("Trainer", world)] = _by_step(waits)
    return results


def plot(results, path):
    from matplotlib.figure import Figure

    kinds = ("32 KB", "19 MB", "tokenizing", "Trainer")
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    panels = figure.subplots(1, len(kinds), sharey=True)
    for data, panel in zip(kinds, panels, strict=True):
        for name in results[title(data, WORLDS[0])]:
            medians = [1000 * results[title(data, world)][name]["median"] for world in WORLDS]
            panel.plot(list(map(str, WORLDS)), medians, marker="o", label=name)
        panel.set(title=data, xlabel="ranks", yscale="log")
    panels[0].set_ylabel("wait per step, ms")
    panels[0].legend()
    figure.savefig(path, dpi=90)
