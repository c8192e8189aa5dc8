"""A job for a real launcher. It trains until a notice comes, and writes down what it has seen."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import accelerate_dl_patch

SIZE = 2000


def main(folder, mode):
    accelerate_dl_patch.apply()
    accelerator = Accelerator(cpu=True)
    torch.manual_seed(0)
    loader = accelerator.prepare(DataLoader(range(SIZE), 4, shuffle=True, num_workers=1))
    if mode == "resume":
        accelerator.load_state(folder / "checkpoint")
    if mode == "outstay":  # This shows how long the launcher waits.
        signal.signal(signal.SIGTERM, lambda *_: None)
    seen = []
    for step, batch in enumerate(loader, 1):
        accelerator.backward(torch.ones((), requires_grad=True))
        accelerator.wait_for_everyone()
        seen += batch.tolist()
        if mode != "outstay" and accelerate_dl_patch.preempted():
            accelerator.save_state(folder / "checkpoint")
            break
        if step == 3:
            (folder / f"ready {accelerator.process_index}").write_text(str(os.getpid()))
        time.sleep(0 if mode == "resume" else 0.2)
    (folder / f"{mode} {accelerator.process_index}").write_text(json.dumps(seen))
    accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
