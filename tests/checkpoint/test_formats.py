"""A checkpoint from each format version still resumes. The fixtures are never written again."""

import dataclasses
import shutil

import pytest

from accelerate_dl_patch.checkpoint import migrate, position, remainder, states
from accelerate_dl_patch.checkpoint.layout import BY_THE_DATA, STREAM, UNRECORDED, Layout
from accelerate_dl_patch.checkpoint.stored import FORMAT, as_record
from accelerate_dl_patch.integrations.webdataset import state as webdataset_state
from tests.support.format_cases import (
    CUT,
    SCRIPTS,
    as_json,
    rest_of,
    run_interrupted,
    run_trainer,
    run_without_skipping,
)
from tests.support.harness import alone, on_ranks
from tests.support.paths import FIXTURES


def fixtures(*names):
    found = [folder for folder in sorted(FIXTURES.glob("format*/*")) if folder.name in names]
    return pytest.mark.parametrize("folder", found, ids=lambda folder: f"{folder.parent.name}-{folder.name}")


def test_every_format_has_fixtures():
    assert all(list((FIXTURES / f"format{version}").iterdir()) for version in range(1, FORMAT + 1))


@fixtures(*SCRIPTS)
def test_it_resumes_to_what_the_saving_release_went_on_to(folder):
    script = SCRIPTS[folder.name]
    assert as_json(on_ranks(script.world, script.run, folder, CUT)) == rest_of(folder)


@fixtures("trainer")
def test_trainer_resumes_to_what_the_saving_release_went_on_to(folder, tmp_path):
    pytest.importorskip("transformers.trainer")
    assert alone(run_trainer, tmp_path, folder)["seen"] == rest_of(folder)


@pytest.mark.matrix
@fixtures("no-skip")
def test_the_training_loop_is_recognised_under_any_version_of_python(folder, tmp_path):
    # Stock's own files are written anew, because NumPy 1 cannot load the fixture's random state safely.
    alone(run_without_skipping, tmp_path, False)
    shutil.copytree(folder, tmp_path, ignore=shutil.ignore_patterns("random_states_*"), dirs_exist_ok=True)
    assert alone(run_without_skipping, tmp_path, True) == rest_of(folder) == [[4, 5], [6, 7], [8, 9], [10, 11]]


@fixtures("interrupted")
def test_the_untrained_batch_and_the_bad_samples_are_remembered(folder):
    assert alone(run_interrupted, folder, True) == rest_of(folder) == [[4, 5], [6, 7]]


def test_every_old_key_leads_to_a_field():
    """A record or a field that is renamed again would otherwise take its default, in silence."""
    modules = (position, states, remainder, webdataset_state)
    records = {name: record for module in modules for name, record in vars(module).items()}
    for name, keys in migrate._RENAMED.items():
        assert set(keys.values()) <= {field.name for field in dataclasses.fields(records[name])}
    assert migrate._CONVERTED.keys() <= records.keys()


@pytest.mark.parametrize("label", [{}, {"label": None}], ids=["format 2", "saved again in format 3"])
def test_a_split_that_was_not_recorded_is_marked_as_such(label):
    stored = {"kind": STREAM, "mode": BY_THE_DATA, "batch_size": 2, "workers": 0, "length": None, "elastic": False}
    assert as_record(stored | label, Layout).split == UNRECORDED
    assert as_record(stored | {"label": "Stream"}, Layout).split is None
