"""The state that samplers, streams and collators keep in their attributes without declaring it.

Hand-written samplers count their epochs and shuffle their lists in place. Restoring that makes them resume exactly.
This follows such objects through passes, saves and loads. `merge.py` decides which saved values they get back.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from .changes import Attributes, Changes
from .declared import Declared, declares_state
from .generators import EPOCH, Generators, is_generator
from .merge import Merge
from .snapshot import Snapshot
from .values import FOR_EACH_PASS, MUTABLE, Limit, measure
from .walk import Owners, Slot, is_stage, library_of, parts_of

T = TypeVar("T")

_SETTINGS = frozenset({"PreTrainedTokenizerBase", "ProcessorMixin"})  # They change only by filling caches.


def _is_left_to_others(value: Any, skip: Any, skip_types: tuple[type, ...]) -> bool:
    kind = type(value)
    if value is skip or library_of(kind):
        return True
    if isinstance(value, torch.nn.Module):  # One with weights is a model, and any other is a transform.
        return any(True for _ in value.parameters())
    return any(base in skip_types or base.__name__ in _SETTINGS for base in kind.__mro__)


class ChangedAttributes:
    """Of `root` and its parts. Made at `prepare`."""

    def __init__(
        self,
        root: Any,
        skip: Any = None,
        declared: bool = False,
        limit: Limit = FOR_EACH_PASS,
        skip_types: tuple[type, ...] = (),
    ) -> None:
        """With `declared`, the parts' own `state_dict`s are captured too."""
        self._root = root
        self._skip = skip
        self.generators = Generators(self._parts())
        self.owners = parts_of(root, partial(_is_left_to_others, skip=skip, skip_types=skip_types))
        self._changes = Changes(self.owners, limit)
        self._baseline = self._changes.baseline
        self._authors = self._changes.authors
        self._declared = {
            path: Declared(each) for path, each in self.owners.items() if declared and declares_state(each)
        }
        self._merge = Merge(self._changes, self.generators, self._declared)
        self.were_restored = False
        self.withheld: list[Any] = []  # the generators that the latest capture has left out with their objects

        self._as_left: dict[Slot, int] | None = self._baseline.checksums()  # None once reading may have changed them
        self._examined: set[Slot] = set()  # all that had ever changed by the latest thorough capture
        self._set_between_passes: set[Slot] = set()

    def _parts(self) -> Owners:
        return parts_of(self._root, lambda value: value is self._skip)

    # Whose turn it is

    def begin_reading(self) -> None:
        """A pass begins. Changes are the loader's own doing until the end of its first `read`, or `end_reading`."""
        self._notice_the_script()
        for slot in [slot for slot, copy in self._authors.kept.items() if copy is None]:
            self._authors.kept[slot] = self._changes.copy_of(slot)
        self._as_left = None
        self._authors.is_reading = True
        self._changes.was_read = True
        if self.owners:
            self._authors.descriptors.begin_reading()

    def end_reading(self) -> None:
        self._authors.look()
        self._authors.is_reading = False

    def read(self, function: Callable[..., T], *args: Any) -> T:
        """Call the script's objects on the loader's behalf."""
        if not self.owners:
            return function(*args)
        self._authors.look()
        self._authors.is_reading = True
        try:
            return function(*args)
        finally:
            self.end_reading()

    def tell_epoch(self, set_epoch: Callable[..., None], *args: Any) -> None:
        """Like `read`, for the call that comes between two passes."""
        self._set_between_passes |= self._authors.look()
        if any(hasattr(owner, "set_epoch") for owner in self.owners.values()):
            self._authors.descriptors.begin_reading()
        set_epoch(*args)
        changed = self._authors.news()
        self._authors.note_as_readings(changed)
        self._accept(changed)

    def begin_in_worker(self) -> None:
        """What a `worker_init_fn` has done is part of building the objects. It is done again in a resumed run."""
        if not self._changes.was_read:
            changed = self._authors.news()
            self._baseline.start_from(changed)
            self._accept(changed)

    def _accept(self, changed: set[Slot]) -> None:
        """These are not the script's doing."""
        if self._as_left is not None:
            self._as_left |= self._baseline.checksums(changed)

    def _notice_the_script(self) -> None:
        """Between passes. Until the first one begins, checksums show what a glance would miss."""
        self._set_between_passes |= self._authors.look()
        if self._as_left is not None:
            now = self._baseline.checksums()
            missed = {slot for slot, _ in now.items() - self._as_left.items()}
            self._set_between_passes |= self._authors.note_as_the_scripts(missed)
            self._as_left = now

    def forget_the_script(self) -> None:
        """At a load, or at a pass that has nothing to do with one: what the script had set before is history."""
        if self._as_left is None:
            self._authors.look()
            self._authors.kept = {}
            self._set_between_passes = set()

    @property
    def set_by_script(self) -> set[Slot]:
        """What the script has set outside of a pass, and may have told a sampler or a stream where to start by."""
        self._notice_the_script()
        return set(filter(self._may_steer, self._set_between_passes))

    def are_set_unlike(self, start: Attributes | None) -> bool:
        """Whether any of that differs from what the saved run's script had set as its epoch began."""
        saved = {} if start is None else start.only(start.by_script).values
        return any(
            slot not in saved or measure(saved[slot]) != measure(self._baseline.value_of(slot))
            for slot in self.set_by_script
        )

    def _may_steer(self, slot: Slot) -> bool:
        value = self._baseline.value_of(slot)
        is_feedback = slot in self._merge.set_in_saved_run and isinstance(value, MUTABLE)  # such as each sample's loss
        is_epoch = slot[1].endswith(EPOCH) and hasattr(self.owners[slot[0]], "set_epoch")
        return self._changes.is_state(slot) and not (is_feedback or is_epoch or is_generator(value))

    # Saving

    def capture(self) -> Attributes:
        values = self.capture_values()
        states = {path: each.state() for path, each in self._declared.items() if self._is_the_loaders(path)}
        return replace(
            values,
            generators=self.generators.capture(without=self.withheld),
            seeds=self.generators.seeds,
            declared={path: Snapshot(state) for path, state in states.items() if state is not None},
        )

    def _is_the_loaders(self, path: str) -> bool:
        return is_stage(self.owners[path]) or any(slot[0] == path for slot in self._authors.by_reading)

    @property
    def have_changed(self) -> bool:
        """As far as is known without a thorough capture."""
        return bool(self._examined or self._authors.touched)

    def capture_values(self, thorough: bool = True) -> Attributes:
        """Unless it is `thorough`, it searches all attributes only when one more has been seen to change."""
        self._authors.look()
        touched = self._authors.touched
        thorough = thorough or not touched <= self._examined
        changes = self._changes.find(None if thorough else self._examined)
        self._examined |= touched | changes.keys()
        if thorough:
            self.generators.look_again(self._parts())
        record, obstacles = self._changes.record(changes, self._declared)
        generators = self.generators.found() if obstacles else {}
        lost = self._changes.generators_lost_with(obstacles, changes, generators)
        self.withheld = [generators[slot] for slot in lost]
        return record

    # Loading

    def restore(self, saved: Attributes, leave: Collection[Any] = (), for_its_epoch: bool = False) -> None:
        """Merge `saved` in. Another call undoes the reading since. The objects in `leave` restore themselves."""
        self.were_restored = True
        self._notice_the_script()
        registered = {path for path, owner in self.owners.items() if any(owner is each for each in leave)}
        untouched = self._merge.started_otherwise(saved) | self._changes.whole(registered)
        with_own_offset = {path for path, _ in self.set_by_script}
        to_load = saved.declared.keys() & self._declared.keys() - untouched - with_own_offset
        flags = {path: self._declared[path].flags() for path in to_load}
        for path in to_load:
            self._declared[path].owner.load_state_dict(saved.declared[path].thaw())
        self._authors.by_reading |= self._authors.news()

        left_out = self._changes.whole(saved.left_out)
        self._merge.restore_values(saved, untouched | left_out, for_its_epoch)
        for path in to_load:
            self._declared[path].put_back_flags(flags[path], saved.declared[path].thaw())
        self._restore_generators(saved, untouched)
        self._authors.news()
        self._authors.is_reading = False
        self._as_left = self._baseline.checksums()

    def _restore_generators(self, saved: Attributes, untouched: set[str]) -> None:
        self.generators.look_again(self._parts())
        self._merge.restore_generators(saved, untouched)

    # Reading an epoch again

    def rewind(self, start: Attributes) -> dict[Slot, int]:
        """Go back to `start`, to read an epoch again. Pass the result to `catch_up` afterwards."""
        self.restore(start, for_its_epoch=True)
        rewound = self._as_left or {}
        self.begin_reading()
        return rewound

    def catch_up(self, rewound: dict[Slot, int], saved: Attributes) -> None:
        """What reading again has not changed, someone else had: the script's loss weights, or another loader."""
        now = self._baseline.checksums(self._merge.restorable(saved))
        self._merge.set_values(saved, {slot for slot, checksum in now.items() if rewound.get(slot, 0) == checksum})

    def overrule(self, saved: Attributes, counters: bool) -> None:
        """For a reading that has got exactly as far as the saved run's. What still differs, a nested pass had done."""
        numbers = {slot for slot, value in saved.values.items() if counters and _is_number(value)}
        self._merge.set_values(saved, self._merge.restorable(saved) & {*saved.orders, *numbers})
        self._restore_generators(saved, self._merge.started_otherwise(saved))
        self._authors.news()


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.number)) and not isinstance(value, bool)
