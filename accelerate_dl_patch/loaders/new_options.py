"""Options that a release of Accelerate has added since the patch was written.

Stock passes its own options around whether or not a script uses them. So one that the patch does not know is ignored
in silence while it has its default value, and with a warning once it has another.
"""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from torch.utils.data import DataLoader

from ..messages import warn_once
from ..patches import Function


def in_use(stock: Function, given: Mapping[str, Any], known: Collection[str]) -> list[str]:
    """The options in `given` that `stock` takes, that are not `known`, and that differ from their defaults."""
    parameters = inspect.signature(stock).parameters
    new = [name for name in given if name in parameters and name not in known]
    return [name for name in new if not _is_default(given[name], parameters[name].default)]


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (type(value) is type(default) and (value == default) is True)


def warn_if_used(stock: Function, given: Mapping[str, Any], known: Collection[str] = ()) -> None:
    for name in in_use(stock, given, known):
        warn_once(
            f"accelerate_dl_patch does not know the option {name!r} of {stock.__qualname__}, and ignores it. "
            "Upgrade accelerate_dl_patch, or leave that option at its default."
        )


def for_dataloader(stock_class: Any, rest: dict[str, Any]) -> dict[str, Any]:
    """Of the arguments that a loader's constructor has left over, those that are meant for the `DataLoader`."""
    of_torch = inspect.signature(DataLoader.__init__).parameters
    of_stock = inspect.signature(stock_class.__init__).parameters
    warn_if_used(stock_class.__init__, rest, known=of_torch)
    return {name: value for name, value in rest.items() if name in of_torch or name not in of_stock}
