"""The state that samplers, streams and collators keep in their attributes without declaring it.

Hand-written samplers count their epochs and shuffle their lists in place. Restoring that makes them resume exactly,
but the objects are the script's, so a load merges three versions of each: as prepared, as saved, and as it is now.
If this run started from other values than the saved one, or the script has set a value since, the script wins.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..messages import explain, warn_once
from .baseline import Baseline, Changes, is_number, stands_alone
from .declared import Declared, declares_state
from .generators import Generators, GeneratorStates, Seeds
from .ownership import shared_paths
from .snapshot import Snapshot
from .values import MOST_BYTES
from .walk import DEPTH, Owners, Slot, parts_of


@dataclass(frozen=True)
class Attributes:
    """What has changed since `prepare`."""

    values: dict[Slot, Any] = field(default_factory=dict)
    generators: GeneratorStates = field(default_factory=dict)
    orders: dict[Slot, np.ndarray] = field(default_factory=dict)  # of lists that were shuffled, as permutations
    declared: dict[str, Snapshot] = field(default_factory=dict)  # of the parts that have a `state_dict`
    starts: dict[Slot, int] = field(default_factory=dict)  # checksums of what the saved run began with
    seeds: Seeds = field(default_factory=dict)
    lost: tuple[str, ...] = ()  # what had changed too, but could not be saved

    def for_any_rank(self) -> "Attributes":
        """Another rank starts from other values, which is no sign that the script wants something else."""
        return replace(self, starts={}, seeds={})

    def for_other_data(self) -> "Attributes":
        """Only the generators and what counts epochs. Lists of indices, and places in them, would mean nothing."""
        counters = {slot: value for slot, value in self.values.items() if stands_alone(slot[1])}
        return Attributes(counters, self.generators, seeds=self.seeds)


class ChangedAttributes:
    """Of `root` and its parts. Made at `prepare`."""

    def __init__(
        self, root: Any, skip: Any = None, numbers_only: bool = False, depth: int = DEPTH, declared: bool = False
    ) -> None:
        """With `declared`, the parts' own `state_dict`s are captured too."""
        self._root = root
        self._skip = skip
        self._depth = depth
        owners = self._owners()
        shared = shared_paths(owners)
        self.generators = Generators(owners)
        self._baselines: dict[str, Baseline] = {}
        room: float = MOST_BYTES
        for path, owner in owners.items():
            if path not in shared:
                is_torch = type(owner).__module__.startswith("torch.")  # Its samplers never change their lists.
                self._baselines[path] = Baseline(owner, numbers_only or is_torch, skip, room)
                room -= self._baselines[path].size
        self._declared = {
            path: Declared(baseline.owner)
            for path, baseline in self._baselines.items()
            if declared and declares_state(baseline.owner)
        }
        self.has_numbers = any(baseline.has_numbers for baseline in self._baselines.values())
        self._as_left: dict[Slot, int] | None = self._checksums()  # None once reading may have changed them
        self.set_by_script: set[Slot] = set()
        self.were_restored = False

    def _owners(self) -> Owners:
        return parts_of(self._root, self._skip, self._depth)

    def _checksums(self) -> dict[Slot, int]:
        return {
            (path, name): checksum
            for path, baseline in self._baselines.items()
            for name, checksum in baseline.checksums().items()
        }

    def capture(self) -> Attributes:
        self.generators.look_again(self._owners())
        states = {path: declared.state() for path, declared in self._declared.items()}
        return replace(
            self.capture_values(),
            generators=self.generators.capture(),
            seeds=self.generators.seeds,
            declared={path: Snapshot(state) for path, state in states.items() if state is not None},
        )

    def capture_values(self) -> Attributes:
        captured = Attributes()
        lost: list[str] = []
        room: float = MOST_BYTES
        for path, baseline in self._baselines.items():
            changes = baseline.changes(room)
            room -= changes.size
            captured.values.update({(path, name): value for name, value in changes.values.items()})
            captured.orders.update({(path, name): order for name, order in changes.orders.items()})
            for name in baseline.settings_behind(changes):
                if (start := baseline.start_of(name)) is not None:
                    captured.starts[path, name] = start
            if path not in self._declared:
                lost += [f"{type(baseline.owner).__name__}.{name}" for name in changes.lost]
        return replace(captured, lost=tuple(lost)) if lost else captured

    def begin_reading(self) -> None:
        """From here on a change may be the loader's own doing."""
        self._notice_the_script()
        self._as_left = None

    def forget_the_script(self) -> None:
        """At a load, or at a pass that has nothing to do with one: what the script had set before is history."""
        if self._as_left is None:
            self.set_by_script = set()

    def _notice_the_script(self) -> None:
        if self._as_left is not None:
            changed = self._checksums().items() - self._as_left.items()
            self.set_by_script |= {slot for slot, _ in changed if slot[1] != "epoch"}  # The loader sets that one.

    def restore(self, saved: Attributes, leave: Collection[Any] = ()) -> None:
        """Merge `saved` in. The objects in `leave` restore themselves."""
        self.were_restored = True
        self._notice_the_script()
        self.generators.look_again(self._owners())
        untouched = self._started_otherwise(saved)
        untouched |= {path for path, each in self._baselines.items() if any(each.owner is own for own in leave)}
        with_own_offset = {path for path, _ in self.set_by_script}
        to_load = saved.declared.keys() & self._declared.keys() - untouched - with_own_offset
        flags = {path: self._declared[path].flags() for path in to_load}
        for path in to_load:
            self._declared[path].owner.load_state_dict(saved.declared[path].thaw())
        by_path = _by_path(saved)
        for path in self._baselines.keys() - untouched:
            baseline = self._baselines[path]
            names = {name for name in baseline.restorable(by_path[path]) if (path, name) not in self.set_by_script}
            baseline.restore(by_path[path], names)
        for path in to_load:
            self._declared[path].put_back_flags(flags[path], saved.declared[path].thaw())
        self.generators.restore(saved.generators, untouched)
        self._as_left = self._checksums()

    def _started_otherwise(self, saved: Attributes) -> set[str]:
        """The paths of the objects that this run has built from other settings than the saved run."""
        paths = self.generators.reseeded(saved.seeds)
        for (path, name), start in saved.starts.items():
            if path in self._baselines and self._baselines[path].start_of(name) not in (None, start):
                paths.add(path)
        with_state = {slot[0] for slot in [*saved.values, *saved.orders, *saved.generators] if slot[1] != "epoch"}
        for path in paths & with_state & self._baselines.keys():
            explain(
                f"This run's {type(self._baselines[path].owner).__name__} has another seed or other contents than the "
                "saved run's. It is left as the script has made it, so its order does not go on from the checkpoint. "
                "Build it as before to resume exactly."
            )
        return paths

    def rewind(self, start: Attributes) -> dict[Slot, int]:
        """Go back to `start`, to read an epoch again. Pass the result to `catch_up` afterwards."""
        self.restore(start)
        rewound = self._as_left or {}
        self.begin_reading()
        return rewound

    def catch_up(self, rewound: dict[Slot, int], saved: Attributes) -> None:
        """What reading again has not changed, someone else had: the script's loss weights, or another loader."""
        unchanged = {slot for slot, checksum in self._checksums().items() if rewound.get(slot) == checksum}
        slots = {slot for slot in [*saved.values, *saved.orders] if slot[0] in self._baselines}
        never_set = {(path, name) for path, name in slots if name not in vars(self._baselines[path].owner)}
        self._set(saved, (slots & unchanged) | never_set)

    def overrule(self, saved: Attributes, counters: bool) -> None:
        """For a reading that has got exactly as far as the saved run's. What still differs, a nested pass had done."""
        numbers = {slot for slot, value in saved.values.items() if counters and is_number(value)}
        self._set(saved, {*saved.orders, *numbers})
        self.generators.restore(saved.generators, self._started_otherwise(saved))

    def _set(self, saved: Attributes, slots: set[Slot]) -> None:
        untouched = self._started_otherwise(saved)
        for path, changes in _by_path(saved).items():
            if path in self._baselines and path not in untouched:
                names = {name for owner, name in slots - self.set_by_script if owner == path}
                self._baselines[path].restore(changes, names)


def _by_path(saved: Attributes) -> defaultdict[str, Changes]:
    by_path: defaultdict[str, Changes] = defaultdict(Changes)
    for (path, name), value in saved.values.items():
        by_path[path].values[name] = value
    for (path, name), order in saved.orders.items():
        by_path[path].orders[name] = order
    return by_path


def warn_of_losses(saved: Attributes | None) -> None:
    """At a save."""
    if saved is not None and saved.lost:
        warn_once(
            f"Reading has changed {', '.join(saved.lost)}, which cannot be saved. If the order of the data depends on "
            "that, a resume is not exact. Give the object state_dict() and load_state_dict()."
        )
