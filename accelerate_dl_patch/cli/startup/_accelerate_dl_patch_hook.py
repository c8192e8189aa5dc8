"""In a child interpreter of `run`: applying the patch as soon as Accelerate has been imported.

Every child loads this file, also one that has another environment or never trains. So it stands apart from the
package, keeps to the syntax of Python 3.6, and imports only what Python has loaded anyway.
"""

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow every child down.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def install() -> None:
    finder = _WaitingFinder()
    sys.meta_path.insert(0, finder)
    finder.apply_if_ready()  # A .pth file may have imported Accelerate already.


def _is_needed_whole(name: str) -> bool:
    """`apply` uses these modules, so it has to wait if one of them is what imports Accelerate."""
    return name in ("accelerate", "transformers.trainer") or name.startswith("accelerate_dl_patch.")


class _WaitingFinder:
    """Waits among Python's import finders, and follows the imports of the modules that `apply` needs."""

    def __init__(self) -> None:
        self.importing: list[str] = []
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        """Let the other finders find the module, and wrap its loader. That search comes past here again."""
        if not _is_needed_whole(name) or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = _search(name, path, target)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _ReportingLoader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def apply_if_ready(self) -> None:
        is_ready = sys.modules.get("accelerate") is not None and not self.importing
        if is_ready and self in sys.meta_path:
            sys.meta_path.remove(self)
            _apply()


def _search(name: str, path: "Any", target: "Any") -> "ModuleSpec | None":
    specs = (finder.find_spec(name, path, target) for finder in list(sys.meta_path) if hasattr(finder, "find_spec"))
    return next((spec for spec in specs if spec is not None), None)


class _ReportingLoader:
    """A module's loader that tells the finder while the module's code runs."""

    def __init__(self, loader: "Any", finder: _WaitingFinder) -> None:
        self._loader = loader
        self._finder = finder

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        # The module keeps no trace of this wrapper.
        module.__loader__ = self._loader
        module.__spec__.loader = self._loader  # type: ignore[union-attr]
        name = module.__name__
        self._finder.importing.append(name)
        try:
            self._loader.exec_module(module)
        except BaseException:
            sys.modules.pop(name, None)  # Python would drop the half-made module only after `apply` has seen it.
            raise
        finally:
            self._finder.importing.remove(name)
            self._finder.apply_if_ready()


def _apply() -> None:
    try:
        import accelerate_dl_patch

        accelerate_dl_patch.apply(**_options())
    except Exception as error:
        # Not a warning, which a filter could hide, or turn into a failure.
        print(
            f"[accelerate_dl_patch] {sys.executable} imports Accelerate, but runs WITHOUT the patch "
            f"({type(error).__name__}: {error}). Install accelerate_dl_patch and a version of Accelerate that it "
            "supports in that environment.",
            file=sys.stderr,
        )


def _options() -> "dict[str, Any]":
    """What `cli/run.py` has written. Of two values for one option, the later one counts."""
    options: dict[str, Any] = {}
    for word in os.environ.get("ACCELERATE_DL_PATCH_OPTIONS", "").split(","):
        name, _, value = word.partition("=")
        if name:
            options[name] = int(value) if value.isdecimal() else value or True
    return options
