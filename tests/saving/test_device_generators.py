"""The random generators of devices."""

import torch

from accelerate_dl_patch.state import rng
from tests.support.harness import alone


def test_the_generator_of_any_kind_of_device_is_restored():
    class Device:
        state = torch.tensor([1], dtype=torch.uint8)

        def is_initialized(self):
            return True

        def get_rng_state(self):
            return self.state

        def set_rng_state(self, state):
            self.state = state

    def run():
        device = Device()
        torch.accelerator.current_accelerator = lambda: torch.device("xpu")
        torch.get_device_module = {torch.device("xpu"): device}.get
        rng._accelerator.cache_clear()
        saved = rng.capture()
        device.state = device.state + 1
        rng.restore(saved)
        return device.state.item()

    assert alone(run) == 1
