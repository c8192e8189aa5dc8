"""Looking like the `DataLoader` inside, and like the stock class, to scripts and libraries that check.

Accelerate's own loaders fake their `__class__` and pass unknown attributes on, and scripts have come to rely on that.
"""

from typing import Any

from accelerate.state import GradientState
from torch.utils.data import DataLoader

_FORWARDED = frozenset({"collate_fn", "num_workers", "pin_memory", "prefetch_factor", "worker_init_fn"})


class _StandsInForStock(type):
    """Loaders that were prepared before `apply()` still count as instances of the rebound names."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return super().__instancecheck__(instance) or type(instance) is vars(cls).get("_stock")


class Facade(metaclass=_StandsInForStock):
    base_dataloader: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(vars(self).get("base_dataloader", self))

    def __getattr__(self, name: str) -> Any:
        if name == "base_dataloader":
            raise AttributeError(name)
        return getattr(self.base_dataloader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self.base_dataloader if name in _FORWARDED else self, name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (type(self),), {**vars(self), "gradient_state": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, gradient_state=GradientState())


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def as_torchdata(loader: DataLoader) -> DataLoader:
    """The same loader as a `StatefulDataLoader`, which scripts check for. That constructor would swap the samplers."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    stateful = StatefulDataLoader([])
    vars(stateful).update(vars(loader))
    return stateful
