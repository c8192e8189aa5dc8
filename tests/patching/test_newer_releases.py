"""What a later release of Accelerate or of a back end may add or change."""

import functools
import inspect

import accelerate
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

from accelerate_dl_patch import already_sharded, apply, status
from tests.support.harness import alone, make_accelerator, messages, outcome


class OwnLoader:
    def __iter__(self):
        return iter(range(6))


# New releases


def with_new_option(function):
    @functools.wraps(function, assigned=("__name__", "__qualname__"), updated=())
    def newer(*args, new_option=False, **kwargs):
        return function(*args, **kwargs)

    signature = inspect.signature(function)
    parameters = [
        *signature.parameters.values(),
        inspect.signature(newer, follow_wrapped=False).parameters["new_option"],
    ]
    newer.__signature__ = signature.replace(parameters=sorted(parameters, key=lambda parameter: parameter.kind))
    return newer


@pytest.mark.matrix
@pytest.mark.parametrize("value", [False, True])
def test_an_option_that_accelerate_adds_is_warned_about_only_in_use(value):
    def run():
        module = accelerate.data_loader
        for owner, name in [
            (module.DataLoaderShard, "__init__"),
            (module.DataLoaderDispatcher, "__init__"),
            (module, "prepare_data_loader"),
            (module, "skip_first_batches"),
            (accelerate.Accelerator, "_prepare_one"),
            (accelerate.Accelerator, "gather_for_metrics"),
        ]:
            setattr(owner, name, with_new_option(getattr(owner, name)))
        accelerate.accelerator.prepare_data_loader = module.prepare_data_loader
        apply()
        accelerator = make_accelerator()
        with messages() as heard:
            loaders = [
                module.DataLoaderShard(range(6), new_option=value),
                module.DataLoaderDispatcher(range(6), new_option=value),
                module.prepare_data_loader(already_sharded(OwnLoader()), new_option=value),
                module.skip_first_batches(accelerator.prepare(DataLoader(range(6))), 0, new_option=value),
                accelerator._prepare_one(already_sharded(OwnLoader()), True, new_option=value),
            ]
            gathered = accelerator.gather_for_metrics(torch.arange(6), new_option=value)
        return [[int(batch) for batch in loader] for loader in (*loaders, gathered)], heard

    batches, heard = alone(run, patched=False)
    assert batches == [list(range(6))] * 6
    assert ["'new_option'" in message for message in heard] == [True] * 6 * value


def test_a_back_end_that_no_longer_fits_is_left_alone_with_a_warning():
    def run():
        del dcp.state_dict_loader._load_state_dict
        with messages() as heard:
            error = outcome(apply)
        return error, heard, [name for name in status().patched if name.startswith("torch.distributed.checkpoint")]

    error, (warning,), patched = alone(run, patched=False)
    assert (error, patched) == ("no error", [])
    assert "cannot save a loader" in warning
