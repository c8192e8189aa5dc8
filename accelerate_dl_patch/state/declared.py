"""The `state_dict` / `load_state_dict` convention, by which an object says what its state is."""

import inspect
import math
from typing import Any

from .values import measure
from .walk import attributes_of, set_attribute


def declares_state(thing: Any) -> bool:
    """Having the methods is not enough: some libraries' `state_dict` wants arguments that only their loader knows."""
    if not (callable(getattr(thing, "state_dict", None)) and callable(getattr(thing, "load_state_dict", None))):
        return False
    try:
        inspect.signature(thing.state_dict).bind()
    except TypeError:
        return False
    return True


class Declared:
    """One object's declared state. Stock would never have asked for it, so a failure must not stop the training."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.works = declares_state(owner)
        self.problem: str | None = None  # for a warning at the next save

    def state(self) -> Any:
        """None if there is none."""
        if not self.works:
            return None
        try:
            return self.owner.state_dict()
        except Exception as error:
            self.works = False
            self.problem = f"{type(self.owner).__name__}.state_dict() raised {error!r}"
            return None

    def flags(self) -> dict[str, bool]:
        return {name: value for name, value in attributes_of(self.owner).items() if isinstance(value, bool)}

    def put_back_flags(self, before: dict[str, bool], loaded: Any) -> None:
        """Undo what loading a state has done to the object's flags, unless they are part of that state.

        Many samplers note in a flag that their next pass is to go on in the middle. After a state from between two
        passes, it has to start at the top.
        """
        after = self.flags()
        wanted = measure(loaded)
        can_compare = math.isfinite(wanted.size)
        if after == before or not can_compare:
            return
        self._set(before)
        if measure(self.state()).checksum != wanted.checksum:
            self._set(after)

    def _set(self, flags: dict[str, bool]) -> None:
        for name, flag in flags.items():
            set_attribute(self.owner, name, flag)
