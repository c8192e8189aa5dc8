"""A job for `torchrun` that trains one epoch on a split stream, resumes if it can, and may be killed.

resized_job.py FOLDER KILL_AT
"""

import json
import os
import signal
import sys
from pathlib import Path

import datasets
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

import accelerate_dl_patch

accelerate_dl_patch.apply(stateful=True)
folder, kill_at = Path(sys.argv[1]), int(sys.argv[2])
accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
rows = datasets.Dataset.from_dict({"id": range(200)}).to_iterable_dataset(12).shuffle(seed=0, buffer_size=8)
loader = accelerator.prepare(DataLoader(rows, 3, num_workers=1))

steps = []
if checkpoint := accelerate_dl_patch.latest_checkpoint(folder):
    accelerator.load_state(checkpoint)
    steps = json.loads(Path(checkpoint, "steps.json").read_text())
for batch in loader:
    steps.append(accelerator.gather_for_metrics(batch["id"]).tolist())
    if len(steps) == kill_at and accelerator.is_last_process:
        os.kill(os.getpid(), signal.SIGKILL)
    if len(steps) % 5 == 0:
        checkpoint = folder / f"step_{len(steps)}"
        checkpoint.mkdir(exist_ok=True)
        if accelerator.is_main_process:
            (checkpoint / "steps.json").write_text(json.dumps(steps))
        accelerator.save_state(checkpoint)
if accelerator.is_main_process:
    (folder / "steps.json").write_text(json.dumps(steps))
accelerator.end_training()
