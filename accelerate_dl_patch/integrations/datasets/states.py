"""A stream's state as a checkpoint keeps it: a quick copy, with the outline of the steps that it was made for."""

from typing import Any
from weakref import WeakKeyDictionary

OUTLINE = "outline"  # its key, which `datasets` overlooks

outlines: "WeakKeyDictionary[Any, bytes]" = WeakKeyDictionary()  # of each stream's latest pass


def kept(stream: Any) -> dict[str, Any]:
    state = _copied(stream._state_dict)
    state[OUTLINE] = outlines.get(stream)
    return state


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    """A step's earlier states are copies already, which it replaces and never changes. They are most of the whole."""
    copy = state.copy()
    for key, part in state.items():
        if type(part) is dict and key != "previous_state":
            copy[key] = _copied(part)
        elif type(part) is list:
            copy[key] = part.copy() if key != "ex_iterables" else list(map(_copied, part))
    return copy
