"""Snapshot, then replay: how a reader gets back to a place in data that has no index.

The state of a sampler, a stream or a loader may be costly, and it has read ahead by the time of a save. So a reader
takes a snapshot of it every few reads. A place is the latest snapshot and the number of reads since, and a resume
restores the one and repeats the others. Without any snapshot, that means reading the epoch from its top.
"""

from collections.abc import Iterable

from ..errors import CheckpointError
from ..messages import replaying, warn_once

# How many reads before the position keep their random state, for sources that can only start over.
LOGGED_READS = 64

REPLAY_ADVICE = (
    "This stream has no state to seek by, so it is read again from the top of the epoch. To resume at once, give "
    "the dataset or its iterator state_dict() and load_state_dict(), and copy checkpoints with their .cache folder."
)


class SnapshotSchedule:
    """A snapshot is due after a pass's first read, and then after every few. It stays due until one is taken."""

    def __init__(self, every: int, reads_since_snapshot: int | None = None) -> None:
        """`reads_since_snapshot` is for a pass that goes on from one."""
        self._every = every
        self._reads_left = 1 if reads_since_snapshot is None else every - reads_since_snapshot

    def count_read(self) -> bool:
        """Returns whether a snapshot is due after it."""
        self._reads_left -= 1
        return self._reads_left <= 0

    def note_snapshot(self) -> None:
        self._reads_left = self._every


def repeated_reads(count: int, unit: str, from_the_top: bool) -> Iterable[int]:
    """`range(count)`. The user hears of a replay that is `from_the_top`, because that may take hours."""
    if not from_the_top:
        return range(count)
    warn_once(REPLAY_ADVICE)
    return replaying(count, unit)


def ended_early(found: int, wanted: int, unit: str) -> CheckpointError:
    return CheckpointError(
        f"The data ended after {found} {unit}, but the checkpoint was taken after {wanted}. "
        "Resume with the data that it was taken on, or start the epoch anew."
    )
