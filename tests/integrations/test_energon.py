"""Which of Energon's states are worth asking for, and safe to resume from."""

from functools import partial
from unittest.mock import patch

import pytest

from tests.support import library_data as make
from tests.support.harness import Script, alone
from tests.support.libraries import needs_libraries, saver
from tests.support.library_data import ids_in

pytestmark = needs_libraries

BLEND = """
__module__: megatron.energon
__class__: MetadatasetV2
splits:
  train:
    blend_epochized:
      - {{path: {tars}, repetitions: {0}}}
      - {{path: {tars}, repetitions: {1}}}
"""


@pytest.mark.parametrize(("every_sec", "states", "read_again"), [(0, 3, 33), (36_000, 1, 129)])
def test_energons_workers_are_asked_only_when_they_may_have_a_newer_state(
    every_sec, states, read_again, root, tmp_path
):
    def run(*resume):
        native = make.energon(root, 1, 2, endless=True, checkpoint_every_sec=every_sec)
        script = Script(lambda: native, epochs=1, describe=ids_in, cap=140)
        with patch.object(native, "save_state_rank", wraps=native.save_state_rank) as asked:
            log = script.run(*resume, save=saver(tmp_path, (0, 130)))
        return log, asked.call_count - 1, native._global_sample_idx  # One call precedes the workers.

    whole, asked, _ = alone(run)
    rest, _, read = alone(run, tmp_path / "(0, 130)", (0, 130))
    assert rest == whole[130:]
    assert (asked, read - len(rest)) == (states, read_again)


def buffered(path, workers):
    from megatron.energon import WorkerConfig, get_savable_loader, get_train_dataset

    options = {"batch_size": 1, "shuffle_buffer_size": 30, "max_samples_per_sequence": None, "repeat": False}
    dataset = get_train_dataset(path, worker_config=WorkerConfig(rank=0, world_size=1, num_workers=workers), **options)
    return get_savable_loader(
        dataset, watchdog_timeout_seconds=None, checkpoint_every_sec=0, gc_collect_every_n_steps=0
    )


def blend(root, folder, *repetitions):
    (folder / "blend.yaml").write_text(BLEND.format(*repetitions, tars=root / "tars"))
    return folder / "blend.yaml"


@pytest.mark.parametrize(("workers", "repetitions"), [(0, None), (2, None), (0, (0.5, 0.5))])
def test_a_resume_while_the_buffer_drains_ends_the_epoch(workers, repetitions, root, tmp_path):
    path = blend(root, tmp_path, *repetitions) if repetitions else root / "tars"
    script, cut = Script(partial(buffered, path, workers), epochs=2, describe=ids_in), (0, 65)
    whole = alone(lambda: script.run(save=saver(tmp_path, cut)))
    assert alone(script.run, tmp_path / str(cut), cut) == whole[65:]


def test_a_blend_seeks_after_one_of_its_datasets_has_run_out(root, tmp_path):
    def run(*resume):
        native = buffered(blend(root, tmp_path, 0.1, 3), 0)
        script = Script(lambda: native, epochs=1, describe=ids_in)
        return script.run(*resume, save=saver(tmp_path, (0, 150))), native._global_sample_idx

    whole, _ = alone(run)
    rest, read = alone(run, tmp_path / "(0, 150)", (0, 150))
    assert rest == whole[150:]
    assert read - len(rest) <= 48
