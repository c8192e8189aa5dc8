"""Walking and copying the tree of steps that a `datasets` stream is made of.

Streams that were derived from one another share their steps. So a step is never changed in place: it is copied, and
the stream is given the new tree.
"""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any

# The methods with which a step builds a variant of itself. They name the stock class, and so undo a swap.
_REBUILDERS = ("shift_rngs", "shuffle_data_sources", "shard_data_sources", "reshard_data_sources")


def children(step: Any) -> list[Any]:
    """The steps that this one reads from."""
    if hasattr(step, "ex_iterable"):
        return [step.ex_iterable]
    return list(getattr(step, "ex_iterables", ()))


def walk(step: Any) -> Iterator[Any]:
    """The step, and then all below it."""
    yield step
    for child in children(step):
        yield from walk(child)


def sources(step: Any) -> list[Any]:
    """The leaves below a step, which read files or run a generator."""
    return [leaf for leaf in walk(step) if not children(leaf)]


def shards_of(step: Any) -> int:
    """Of a step or a stream. 0 if it cannot tell, as after `repeat` in `datasets` 3."""
    try:
        return step.num_shards
    except NotImplementedError:
        return 0


def with_children(step: Any, new_children: list[Any]) -> Any:
    """A copy of the step that reads from other steps."""
    step = copy(step)
    if hasattr(step, "ex_iterable"):
        (step.ex_iterable,) = new_children
    elif new_children:
        step.ex_iterables = new_children
    return step


def rebuilt(step: Any, change: Callable[[Any], Any] = lambda step: step) -> Any:
    """A copy of the whole tree. From the leaves up, each copied step is replaced by what `change` makes of it."""
    return change(with_children(step, [rebuilt(child, change) for child in children(step)]))


def loaded(step: Any, state: Any) -> Any:
    """The step, with a new state that has these entries."""
    step._init_state_dict()
    step.load_state_dict(state)
    return step


def keep_class(ours: type, stock: type) -> None:
    """Make the variants that a step of our subclass builds of itself belong to that subclass too."""
    swap_rebuilt(ours, stock, lambda step: setattr(step, "__class__", ours))


def swap_rebuilt(ours: type, stock: type, swap: Callable[[Any], None]) -> None:
    """Call `swap` on each variant that a step of our subclass builds of itself."""

    def swapping(method: Callable[..., Any]) -> Callable[..., Any]:
        def rebuild(step: Any, *args: Any, **kwargs: Any) -> Any:
            variant = method(step, *args, **kwargs)
            swap(variant)
            return variant

        return rebuild

    for name in _REBUILDERS:
        if hasattr(stock, name):
            setattr(ours, name, swapping(getattr(stock, name)))
