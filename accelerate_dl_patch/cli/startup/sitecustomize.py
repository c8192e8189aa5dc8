"""Python imports this as it starts, because `run` has put this folder first on PYTHONPATH.

Any Python that a command starts comes here, even Python 2, so the syntax is plain.
"""

import os
import sys

if sys.version_info >= (3, 6):  # noqa: UP036 (No Accelerate runs on an older one.)
    import _accelerate_dl_patch_hook

    _accelerate_dl_patch_hook.install()

# Step aside, and repeat the import that Python meant. Python deals with its errors, and with there being no such
# module, as it always does.
_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
_this_module = sys.modules.pop("sitecustomize")  # Python 2 would empty a module that nothing refers to.
__import__("sitecustomize")
