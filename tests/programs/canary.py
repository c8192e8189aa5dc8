"""Which of the upstream code that the patch replaces or mirrors has changed since someone last read it."""

import ast
import hashlib
import inspect
import json
import pkgutil
import sys
import textwrap
from pathlib import Path

import accelerate_dl_patch
from accelerate_dl_patch.patching import table
from accelerate_dl_patch.trainer import hooks

RECORD = Path(__file__).with_name("canary.json")
WATCHED = [
    *(f"{row.module}:{row.name}" for row in (*table.ACCELERATE, table.TRAINER)),
    *(f"transformers.trainer:Trainer.{name}" for name in [*hooks.HOOKS, "_run_epoch", "_init_training_state"]),
    *(
        f"accelerate.data_loader:{name}"
        for name in ("BatchSamplerShard", "IterableDatasetShard", "SeedableRandomSampler")
    ),
    *(f"accelerate.checkpointing:{verb}_accelerator_state" for verb in ("save", "load")),
    *(f"torch.utils.data.dataloader:_{kind}DataLoaderIter" for kind in ("Base", "MultiProcessing")),
    *(f"torch.utils.data:{name}" for name in ("RandomSampler", "BatchSampler", "DistributedSampler")),
    "accelerate.state:GradientState",
    "datasets.iterable_dataset:BufferShuffledExamplesIterable",
]


def digest(name):
    """Of the code alone, without comments, docstrings or layout."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(pkgutil.resolve_name(name))))
    except (AttributeError, ImportError):
        return "gone"
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and ast.get_docstring(node):
            node.body[0] = ast.Pass()
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:16]


if __name__ == "__main__":
    now = {"versions": accelerate_dl_patch.status().versions, "code": {name: digest(name) for name in WATCHED}}
    if "--accept" in sys.argv:
        RECORD.write_text(json.dumps(now, indent=2) + "\n")
    checked = json.loads(RECORD.read_text())
    changed = [name for name in WATCHED if checked["code"].get(name) != now["code"][name]]
    print(f"last checked: {checked['versions']}\ninstalled:    {now['versions']}")
    print(f"{len(changed)} of {len(WATCHED)} watched definitions have changed", *changed, sep="\n  ")
