"""A stream's state as a checkpoint keeps it: a quick copy, with the outline of the steps that it was made for."""

from typing import Any
from weakref import WeakKeyDictionary

OUTLINE = "outline"  # its key, which `datasets` overlooks
_REPLACED = ("previous_state", "random")  # copies already, which a step replaces and never changes

outlines: "WeakKeyDictionary[Any, bytes]" = WeakKeyDictionary()  # of each stream's latest pass


def kept(stream: Any) -> dict[str, Any]:
    state = _copied(stream._state_dict)
    state[OUTLINE] = outlines.get(stream)
    return state


def of_step(step: Any) -> dict[str, Any]:
    """A step's `state_dict`, in half the time. An interleaving asks its sources for that after every example."""
    return _copied(step._state_dict)


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    """It shares a step's earlier states, which are most of the whole."""
    copy = state.copy()
    for key, part in state.items():
        if type(part) is dict and key not in _REPLACED:
            copy[key] = _copied(part)
        elif type(part) is list:
            copy[key] = part.copy() if key != "ex_iterables" else list(map(_copied, part))
    return copy
