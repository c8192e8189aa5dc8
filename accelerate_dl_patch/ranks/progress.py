"""How far this rank has come in the script, in counts that other ranks can compare with their own.

All ranks run their collectives in the same order. So a rank that has begun more of them than this one is further on in
the script, and will not come to the place where this one stands. That holds however late it is, and whether or not its
collectives have finished. The counts can be read from any thread, also while the script is blocked.
"""

import functools
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from ..patches import Function

Counts = Mapping[str, int]

# What the patch counts itself. The first two stand in where the back end counts no collectives.
GATHERS = "gathers"  # Accelerate's gathers and barriers
TRAINING = "training"  # calls of `backward`, and optimizer steps
METRICS = "metrics"  # exchanges of sizes in `gather_for_metrics`
_CLOSED = "closed "

calls: Counter[str] = Counter()
joint_steps: dict[str, int] = {}  # for each open pass in which the ranks wait for each other, the steps begun
closed_steps: deque[tuple[str, int]] = deque(maxlen=4)  # the same for the latest passes whose steps were sent ahead

_uncounted: Counter[str] = Counter()  # by group: what the back end has counted, although not all ranks take part
_held_at: dict[str, int] = {}  # by group: its count during such a call


def _collectives_on(group: Any) -> int | None:
    """None if the back end does not count them, as MPI does not."""
    try:
        count = group._get_sequence_number_for_group()
    except (AttributeError, RuntimeError):
        return None
    return _held_at.get(group.group_name, count - _uncounted[group.group_name])


def _collectives() -> dict[str, int]:
    groups = [group for group in list(dist.distributed_c10d._world.pg_map) if group.size() > 1]
    by_group = {f"group {group.group_name}": _collectives_on(group) for group in groups}
    return {name: count for name, count in by_group.items() if count is not None}


def collective_count() -> int:
    """Equal on all ranks at the same place in the script."""
    collectives = _collectives_on(dist.group.WORLD)
    return calls[GATHERS] if collectives is None else collectives


def counts() -> Counts:
    closed = {_CLOSED + name: steps for name, steps in list(closed_steps)}
    found = {**_collectives(), **joint_steps, **closed, METRICS: calls[METRICS]}
    if _collectives_on(dist.group.WORLD) is None:
        found |= {GATHERS: calls[GATHERS], TRAINING: calls[TRAINING]}
    return found


def is_ahead(theirs: Counts, ours: Counts) -> bool:
    own = {name: count for name, count in ours.items() if not name.startswith(_CLOSED)}
    return any(theirs.get(name, theirs.get(_CLOSED + name, count)) > count for name, count in own.items())


def activity() -> tuple[int, ...]:
    """Changes whenever the script trains or runs a collective. It means nothing to another rank."""
    return sum(_collectives().values()), calls[GATHERS], calls[TRAINING], calls[METRICS]


def counted_as(collectives: int, method: Function) -> Function:
    """For a method of `ProcessGroup` that moves its count unevenly. gloo counts each send and receive, for example."""

    @functools.wraps(method)
    def counted(group: Any, *args: Any, **kwargs: Any) -> Any:
        before = _collectives_on(group)
        if before is None:
            return method(group, *args, **kwargs)
        name = group.group_name
        _held_at[name] = before + collectives
        try:
            return method(group, *args, **kwargs)
        finally:
            _uncounted[name] = group._get_sequence_number_for_group() - before - collectives
            _held_at.pop(name, None)

    return counted
