"""Runs one of the scripts that Accelerate ships for testing several ranks, with the patch applied."""

import faulthandler
import sys
from importlib import import_module

import accelerate_dl_patch

# They need DDP's Join, which Accelerate turns on for GPUs only: on CPU ranks they hang or fail in stock too.
JOIN_TESTS = (
    "test_can_join_uneven_inputs",
    "test_join_can_override_even_batches",
    "test_join_can_override_for_mixed_type_dataloaders",
    "test_join_raises_warning_for_iterable_when_overriding_even_batches",
)

if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)
    accelerate_dl_patch.apply()
    script = import_module(f"accelerate.test_utils.scripts.{sys.argv.pop(1)}")
    for name in JOIN_TESTS:
        if hasattr(script, name):
            setattr(script, name, lambda name=name: print(f"left out: {name}"))
    script.main()
    print(f"{script.__name__} passed")
