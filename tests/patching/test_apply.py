"""`apply`, `revert` and `status`."""

import subprocess
import sys
import textwrap
import types

import accelerate
import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import accelerate_dl_patch
from accelerate_dl_patch import already_sharded, apply, revert, status
from tests.support.harness import Script, alone, check_every_cut, make_accelerator, messages, outcome
from tests.support.paths import ROOT

pytestmark = pytest.mark.matrix


def every_name():
    owners = [module for name, module in sys.modules.items() if name.split(".")[0] in ("accelerate", "their_script")]
    return {(owner, name): value for owner in [*owners, accelerate.Accelerator] for name, value in vars(owner).items()}


def test_apply_is_idempotent_and_revert_restores_every_name():
    def run():
        script = sys.modules["their_script"] = types.ModuleType("their_script")
        script.skip = accelerate.skip_first_batches
        before = every_name()
        assert not status().applied
        apply(stateful=True)
        patched = every_name()
        assert script.skip is accelerate.accelerator.skip_first_batches is not before[script, "skip"]
        apply()
        assert all(value is patched[key] for key, value in every_name().items())
        report = status()
        revert()
        return report, [key[1] for key, value in before.items() if vars(key[0])[key[1]] is not value], status()

    during, not_restored, after = alone(run, patched=False)
    assert during.stateful
    assert "accelerate.data_loader.DataLoaderShard" in during.patched
    assert during.versions["accelerate"] == accelerate.__version__
    assert (not_restored, after.applied, after.stateful, after.patched) == ([], False, False, ())


def test_a_fresh_interpreter_imports_nothing_optional_until_the_user_does():
    code = """
        import importlib.util, sys, torch
        def order():
            torch.manual_seed(0)
            return [batch.item() for batch in torch.utils.data.DataLoader(range(9), shuffle=True)]
        before = order()
        import accelerate_dl_patch
        assert "accelerate" not in sys.modules
        accelerate_dl_patch.apply(stateful=True)
        import accelerate
        loader = accelerate.Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(range(4)))
        assert isinstance(loader, accelerate_dl_patch.StatefulDataLoaderShard) and len(list(loader)) == 4
        assert loader.state_dict()["_iterator_finished"] and order() == before
        assert not {"datasets", "transformers"} & set(sys.modules)
        if importlib.util.find_spec("transformers"):
            from transformers import Trainer
            assert "transformers.trainer.Trainer.train" in accelerate_dl_patch.status().patched
            accelerate_dl_patch.revert()
            assert not hasattr(Trainer.train, "__wrapped__")
            assert not hasattr(sys.modules["transformers.trainer"].skip_first_batches, "__wrapped__")
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], cwd=ROOT, check=True, timeout=120)


def test_an_untested_version_warns():
    def run():
        accelerate.__version__ = "9.0.0"
        with messages() as heard:
            apply()
        return heard, status().applied

    heard, applied = alone(run, patched=False)
    assert applied
    assert "not 9.0.0" in heard[0]


def test_a_version_that_does_not_fit_raises_and_stays_untouched():
    def run():
        accelerate.Accelerator.load_state = lambda self, path: None
        before = every_name()
        return outcome(apply), all(value is before[key] for key, value in every_name().items()), status().applied

    error, untouched, applied = alone(run, patched=False)
    assert error.startswith("PatchError")
    assert "load_state has no parameter 'input_dir'" in error
    assert untouched
    assert not applied


def test_a_loader_from_before_apply_still_skips_as_a_prepared_one(tmp_path):
    def run():
        accelerator = make_accelerator()
        loader = accelerator.prepare(DataLoader(range(6), 2))
        apply()
        rest = accelerator.skip_first_batches(loader, 1)
        with messages() as heard:
            accelerator.save_state(tmp_path)
        return (
            isinstance(loader, accelerate.data_loader.DataLoaderShard),
            [(b.tolist(), rest.end_of_dataloader) for b in rest],
            heard,
        )

    is_shard, rest, heard = alone(run, patched=False)
    assert is_shard
    assert rest == [([2, 3], False), ([4, 5], True)]
    assert "prepared before" in heard[0]


def test_attribute_writes_reach_the_loader_that_reads():
    def run():
        loader = make_accelerator().prepare(DataLoader(range(2), 2))
        loader.collate_fn = sum
        return list(loader), isinstance(loader, DataLoader), loader.base_dataloader.collate_fn

    assert alone(run) == ([1], True, sum)


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


def test_a_subclass_keeps_its_behaviour_or_the_user_is_told():
    def run():
        with messages() as heard:
            loaders = make_accelerator().prepare(Doubling([1, 2]), already_sharded(Doubling([1, 2])))
        return [[batch.item() for batch in loader] for loader in loaders], heard

    batches, heard = alone(run)
    assert batches == [[1, 2], [2, 4]]
    assert len(heard) == 1
    assert "without its own __iter__" in heard[0]


@pytest.mark.parametrize("world", [1, 2])
def test_a_users_stateful_loader_keeps_its_settings_and_resumes(world, tmp_path):
    def loader():
        return StatefulDataLoader(range(23), 3, shuffle=True, snapshot_every_n_steps=5)

    def settings():
        prepared = make_accelerator().prepare(loader())
        return (
            isinstance(prepared, StatefulDataLoader),
            prepared.snapshot_every_n_steps,
            prepared.use_stateful_dataloader,
        )

    assert alone(settings) == (True, 5, True)
    check_every_cut(Script(loader, world), tmp_path)


def test_wrong_arguments_are_named():
    assert "not 0" in outcome(lambda: apply(timeout=0))
    assert "not a range" in outcome(already_sharded, range(3))
    assert "subclass of LoaderAdapter" in outcome(accelerate_dl_patch.register_adapter, DataLoader)
