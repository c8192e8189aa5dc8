"""The protocol for loaders of other libraries.

`LoaderAdapter` is public. Every member but `matches` has a default, so that an adapter says only what is special about
its library, and goes on working when the protocol gains a member.
"""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from ...state.declared import declares_state


class LoaderAdapter:
    """Teaches the patch a library whose loaders must be iterated as they are. See `register_adapter`.

    The defaults suit a loader that gives each rank its own data and has `state_dict` and `load_state_dict`. One
    without them is replayed.
    """

    #: Batches between calls of `state`; a resume reads at most that many again. With None, `state` is called only
    #: when a checkpoint is taken, and must work out the state from its argument, as the loader has read further.
    snapshot_every: int | None = 32
    #: Whether a state from one rank also fits other ranks, world sizes and batch sizes.
    elastic = False
    #: Whether `iter(loader)` goes on where a broken-off loop stopped, rather than starting an epoch.
    continues = False
    #: Whether `state_between_epochs` may also be asked during a pass, or after one that was broken off.
    counts_epochs = False
    #: Whether, for want of a `state_between_epochs`, a resume gets to the next epoch by reading on from the last
    #: `state` of the one before.
    retraces = False
    #: Whether the states only speed up a replay. The loader's attributes are then restored as if it had no state, and
    #: a position that holds no state is replayed with the usual warning.
    may_replay = False
    #: Whether one rank alone may call `restore` and `iterate` in the middle of a pass, to get over a passing fault.
    can_be_reopened = False
    #: The loader's own methods that save or restore, if they have other names. They warn after a look-ahead.
    state_methods: tuple[str, ...] = ()
    #: Whether a state may contain samples, as a shuffle buffer's does. If so, it is kept out of uploads to the Hub.
    state_may_hold_samples = True

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    @classmethod
    def matches(cls, loader: Any) -> bool:
        """Whether `loader` belongs to this library. It is asked about everything that is passed to `prepare`."""
        raise NotImplementedError(f"{cls.__name__} must define matches().")

    def is_sharded(self) -> bool | None:
        """Whether each rank reads its own part. If not, rank 0 dispatches. None leaves it to `dispatch_batches`."""
        return None

    def loader_to_compare(self) -> DataLoader | None:
        """If `is_sharded` is False: a loader by which the ranks can find out that the script has split the data."""
        return None

    def pipeline_settings(self) -> dict[str, Any]:
        """Plain values inside the pipeline that decide what a batch is. Inside an epoch, a resume needs the same."""
        return {}

    def iterate(self) -> Iterator[Any]:
        """Begin a pass."""
        return iter(self.loader)

    def has_state(self) -> bool:
        return declares_state(self.loader)

    def state(self, batches: int) -> Any:
        """The state after `batches` batches of the current `iter(loader)`. None asks for a call one batch later."""
        return self.loader.state_dict()

    def can_rely_on_state(self) -> bool:
        """Whether the latest `state` has proved safe to resume from. Asked after each batch until it has."""
        return True

    def state_between_epochs(self) -> Any:
        """The state from which the next epoch starts, asked for once an epoch is over. None if there is none."""
        return None

    def loaded_state(self) -> Any:
        """Before the first pass: the state that it will start from, if the script has loaded one or read already."""
        return None

    def restore(self, state: Any) -> None:
        """Make the next `iter(loader)` start at a state from any of the methods above."""
        self.loader.load_state_dict(state)

    def stop_workers(self) -> None:
        """With `may_replay`: let go of persistent workers that the adapter runs itself, as a checkpoint is loaded."""


ADAPTERS: list[type[LoaderAdapter]] = []  # The first that matches is used. `integrations/` adds the built-in ones.


def register_adapter(adapter: type[LoaderAdapter]) -> type[LoaderAdapter]:
    """Make `accelerator.prepare` use an adapter for the loaders that it matches. Works as a decorator.

    Args:
        adapter: A subclass of `LoaderAdapter`. It wins over the built-in ones, and over those registered earlier.

    Raises:
        TypeError: It is no such subclass, or does not define `matches`.
    """
    if not (isinstance(adapter, type) and issubclass(adapter, LoaderAdapter)):
        raise TypeError(f"register_adapter takes a subclass of LoaderAdapter, not {adapter!r}.")
    if adapter.matches.__func__ is LoaderAdapter.matches.__func__:  # type: ignore[attr-defined]
        raise TypeError(f"{adapter.__name__} must define the class method matches(loader).")
    ADAPTERS.insert(0, adapter)
    return adapter


def adapter_for(loader: Any) -> type[LoaderAdapter] | None:
    return next((adapter for adapter in ADAPTERS if adapter.matches(loader)), None)
