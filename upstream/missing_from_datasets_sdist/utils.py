"""Lets `test_iterable_dataset.py` be imported. A test that needs one of the real helpers is skipped."""

from importlib.util import find_spec

import pytest

_NEEDS = {"require_torch": "torch", "require_torchdata_stateful_dataloader": "torchdata"}


def __getattr__(name):
    if not name.startswith(("require_", "assert_", "push_")):
        raise AttributeError(name)
    reason = f"{name} is not in the sdist"
    if name in _NEEDS:
        return pytest.mark.skipif(find_spec(_NEEDS[name]) is None, reason=f"needs {_NEEDS[name]}")
    if name.startswith("require_"):
        return pytest.mark.skip(reason=reason)
    return lambda *args, **kwargs: pytest.skip(reason)
