"""The `state_dict` / `load_state_dict` convention."""

import inspect
from typing import Any


def declares_state(thing: Any) -> bool:
    """Having the methods is not enough: some libraries' `state_dict` wants arguments that only their loader knows."""
    if not (callable(getattr(thing, "state_dict", None)) and callable(getattr(thing, "load_state_dict", None))):
        return False
    try:
        inspect.signature(thing.state_dict).bind()
    except TypeError:
        return False
    return True
