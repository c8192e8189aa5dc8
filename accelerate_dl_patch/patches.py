"""How a replaced name is described. `patching/table.py` lists Accelerate's, and each integration its own.

A patch also says what it relies on in the original. All patches of a group are checked before any is installed, so a
release that does not fit is never left half patched.
"""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from .errors import PatchError

Function = Callable[..., Any]  # of another library, whose signature differs from version to version


class Patch(NamedTuple):
    """One replaced name. A second patch of the same name wraps the first."""

    module: str
    name: str  # a global, or `Class.method`
    replace: Callable[[Any], Any]  # from the original to its replacement
    parameters: tuple[str, ...] = ()  # that the original must have

    @property
    def full_name(self) -> str:
        return f"{self.module}.{self.name}"

    @property
    def is_method(self) -> bool:
        return "." in self.name

    def _owner(self) -> Any:
        module = import_module(self.module)
        return getattr(module, self.name.partition(".")[0]) if self.is_method else module

    def get(self) -> Any:
        # `getattr` would give a C++ class's method in a form that cannot be put back.
        get = inspect.getattr_static if self.is_method else getattr
        return get(self._owner(), self.name.rpartition(".")[2])

    def set(self, value: Any) -> None:
        setattr(self._owner(), self.name.rpartition(".")[2], value)

    def check(self) -> None:
        """Raises `PatchError` if the original cannot be replaced. A parameter that it has gained does no harm."""
        try:
            original = self.get()
            if inspect.isclass(original):
                original = original.__init__
            found = inspect.signature(original).parameters if self.parameters else ()  # A C++ method has none.
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise PatchError(f"{self.full_name} is missing") from error
        for parameter in self.parameters:
            if parameter not in found:
                raise PatchError(f"{self.full_name} has no parameter {parameter!r}")


class PatchGroup(NamedTuple):
    """Patches that go in together once `module` has been imported. If one does not fit, no other group is affected."""

    module: str
    patches: tuple[Patch, ...]
    otherwise: str  # what the user is told then
