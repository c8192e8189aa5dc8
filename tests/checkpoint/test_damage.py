"""Damaged and oversized files."""

import hashlib
import os
import shutil
import tracemalloc
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from accelerate_dl_patch.checkpoint.encoding import to_bytes
from accelerate_dl_patch.checkpoint.stored import FORMAT
from tests.support.harness import (
    Script,
    alone,
    loads_without_a_random_state,
    make_accelerator,
    messages,
    on_ranks,
    outcome,
)
from tests.support.loaders import ALL
from tests.support.saves import rewrite, save_at

pytestmark = pytest.mark.matrix


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def plant_trap(path):
    body = to_bytes({"position": Trap(path.parent / "sprung")})
    old, new = path.read_bytes().split()[2], hashlib.sha256(body).hexdigest().encode()
    path.write_bytes(b"accelerate_dl_patch %d %s\n%s" % (FORMAT, new, body))
    rewrite(path.parent / "dl_complete_rank1.json", lambda record: record.replace(old, new))


DAMAGE = {
    "truncated": (lambda path: rewrite(path, lambda data: data[:-9]), "truncated or damaged"),
    "empty": (lambda path: path.write_bytes(b""), "truncated or damaged"),
    "flipped": (lambda path: rewrite(path, lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:]), "checksum"),
    "missing": (Path.unlink, "rank1.bin is missing"),
    "newer": (
        lambda path: rewrite(path, lambda data: data.replace(b"patch %d " % FORMAT, b"patch %d " % (FORMAT + 1), 1)),
        "Upgrade",
    ),
    "code": (plant_trap, "cannot be loaded safely"),
    "unfinished": (lambda path: (path.parent / "dl_complete_rank0.json").unlink(), "never finished"),
    "a folder": (lambda path: (path.unlink(), path.mkdir()), "rank1.bin cannot be read"),
    "a dead link": (lambda path: (path.unlink(), path.symlink_to("gone")), "rank1.bin cannot be read"),
    "mixed": (lambda path: shutil.copy(path.parent.parent / "later" / path.name, path), "different saves"),
    "random state": (lambda path: (path.parent / "random_states_1.pkl").write_bytes(b"x"), "random_states_1.pkl"),
}


def contents_of(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.glob("*/*")}


def test_damage_on_one_rank_raises_on_all_and_changes_nothing(tmp_path):
    script = Script(ALL["drop last"], 2)
    saves = {(0, 2): "good", (0, 3): "later"}
    on_ranks(
        2,
        lambda: script.run(
            save=lambda accelerator, cut: cut in saves and accelerator.save_state(tmp_path / saves[cut])
        ),
    )
    for name, (damage, _) in DAMAGE.items():
        damage(shutil.copytree(tmp_path / "good", tmp_path / name) / "dl_position_0_rank1.bin")
    before = contents_of(tmp_path)

    def run():
        accelerator, loader = script.start()
        untouched = loader.state_dict(), torch.get_rng_state().tolist()
        errors = {name: outcome(accelerator.load_state, tmp_path / name) for name in DAMAGE}
        return errors, untouched == (loader.state_dict(), torch.get_rng_state().tolist())

    for errors, unchanged in on_ranks(2, run):
        assert all(
            error.startswith("CheckpointError") and DAMAGE[name][1] in error for name, error in errors.items()
        ), errors
        assert unchanged
    assert contents_of(tmp_path) == before


@pytest.mark.parametrize("keeps_header", [False, True])
def test_a_gigabyte_of_zeros_is_refused_in_little_memory(keeps_header, tmp_path):
    script = Script(ALL["drop last"])
    alone(lambda: script.run(save=save_at(tmp_path, (0, 2))))
    with (tmp_path / "dl_position_0_rank0.bin").open("r+b") as file:
        file.truncate(len(file.readline()) * keeps_header)
        file.truncate(2**30)

    def run():
        accelerator, _ = script.start()
        tracemalloc.start()
        return outcome(accelerator.load_state, tmp_path), tracemalloc.get_traced_memory()[1]

    error, peak = alone(run)
    assert error.startswith("CheckpointError")
    assert "dl_position_0_rank0.bin is truncated or damaged" in error
    assert peak < 2**25


@loads_without_a_random_state
def test_a_random_state_that_is_whole_but_refused_by_torch_is_only_a_warning(tmp_path):
    def run():
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(DataLoader(range(4)))
        for _ in loader:
            accelerator.save_state(tmp_path)
            break
        torch.save({"numpy_random_seed": Fraction(1, 2)}, tmp_path / "random_states_0.pkl")
        with messages() as heard:
            accelerator.load_state(tmp_path)
        return heard, [batch.item() for batch in loader]

    (warning,), rest = alone(run)
    assert "cannot load" in warning
    assert rest == [1, 2, 3]
