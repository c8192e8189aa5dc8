"""A checkpoint from each format version still resumes. The fixtures are never written again."""

import json
from pathlib import Path

import datasets
import pytest
from torch.utils.data import DataLoader

from accelerate_dl_patch.checkpoint.position import FORMAT

from . import library_data
from .data import StatefulStream, noisy_collate
from .harness import Script, on_ranks
from .loaders import ALL

FIXTURES = Path(__file__).parent / "fixtures"
CUT = (1, 2)


def shuffled_rows():
    return DataLoader(
        datasets.Dataset.from_dict({"id": range(24)}).to_iterable_dataset(2).shuffle(seed=1, buffer_size=6), 3
    )


SCRIPTS = {
    "indexed": Script(lambda: ALL["generator"](num_workers=1), 2),
    "stream": Script(lambda: DataLoader(StatefulStream(23), 3, collate_fn=noisy_collate)),
    "datasets": Script(shuffled_rows),
    "nodes": Script(lambda: library_data.nodes(12, 3, 0)),
    "nodes-last-batch": Script(lambda: library_data.nodes(6, 3, 0)),
}


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize("name", SCRIPTS)
def test_it_resumes_to_what_the_saving_release_went_on_to(name, version):
    folder, script = FIXTURES / f"format{version}" / name, SCRIPTS[name]
    rest = on_ranks(script.world, script.run, folder, CUT)
    assert json.loads(json.dumps(rest)) == json.loads((folder / "rest.json").read_text())
