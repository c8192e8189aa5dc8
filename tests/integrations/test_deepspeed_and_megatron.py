"""What DeepSpeed and Megatron do with a loader, as far as it needs neither installed."""

import accelerate
from accelerate.utils import DistributedType

from accelerate_dl_patch import already_sharded, apply
from tests.support.harness import alone, make_accelerator, messages


class OwnLoader:
    def __iter__(self):
        return iter(range(6))


def test_deepspeed_prepares_a_loader_that_is_no_dataloader(tmp_path):
    def run(resume):
        accelerate.Accelerator._prepare_deepspeed = lambda self, *things: things  # as stock, for such a loader
        apply(stateful=True)
        accelerator = make_accelerator(stateful=True)
        loader, other = accelerator._prepare_deepspeed(already_sharded(OwnLoader()), "other")
        if resume:
            accelerator.load_state(tmp_path)
            return list(loader), other
        batches = iter(loader)
        next(batches)
        accelerator.save_state(tmp_path)

    alone(run, False, patched=False)
    assert alone(run, True, patched=False) == ([1, 2, 3, 4, 5], "other")


def test_a_save_under_megatron_warns(tmp_path):
    def run():
        accelerate.Accelerator.save_state = lambda self, output_dir: "saved"  # Stock's would import Megatron-LM.
        apply()
        accelerator = make_accelerator()
        accelerator.state.distributed_type = DistributedType.MEGATRON_LM
        with messages() as heard:
            return accelerator.save_state(tmp_path), heard

    result, (warning,) = alone(run, patched=False)
    assert result == "saved"
    assert "does not save the position" in warning
