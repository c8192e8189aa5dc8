"""The state that samplers, streams and collators keep in their attributes without declaring it.

Hand-written samplers count their epochs and shuffle their lists in place. Restoring that makes them resume exactly.

The loader and the script take turns, so a glance at the attributes at each change of turn tells who has changed one.

A load merges three versions of each: as prepared, as saved, and as it is now. If this run started from other values
than the saved one, or the script has set a value since, the script wins. What the saved run's script had set is for
this run's script to set again, which it may well do by adding to it. It is restored only to go on with an epoch that
depended on it, and only if the script has not touched it by then.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
import torch

from ..messages import warn_inexact
from .changes import Attributes, copy_of, generators_lost_with, record
from .declared import Declared, declares_state
from .generators import EMPTY, EPOCH, Generators, is_generator
from .handles import Numbers, open_files
from .snapshot import Snapshot
from .values import FOR_EACH_PASS, MUTABLE, Change, Limit, Tracked, mark_of, measure
from .walk import SCALARS, Owners, Slot, is_stage, library_of, own_attributes_of, parts_of, stage_of

T = TypeVar("T")

_SLOT = attrgetter("slot")
_SETTINGS = frozenset({"PreTrainedTokenizerBase", "ProcessorMixin"})  # They change only by filling caches.
# Those of torch's and Accelerate's samplers, and of `SimpleNamespace`. Their objects open no files.
_STOCK_MODULES = frozenset(
    {"torch.utils.data.sampler", "torch.utils.data.distributed", "accelerate.data_loader", "types"}
)


def _is_left_to_others(value: Any, skip: Any, skip_types: tuple[type, ...]) -> bool:
    kind = type(value)
    if value is skip or library_of(kind):
        return True
    if isinstance(value, torch.nn.Module):  # One with weights is a model, and any other is a transform.
        return any(True for _ in value.parameters())
    return any(base in skip_types or base.__name__ in _SETTINGS for base in kind.__mro__)


def _glance(owner: Any) -> dict[str, Any]:
    return {name: each if type(each) in SCALARS else mark_of(each) for name, each in own_attributes_of(owner).items()}


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.number)) and not isinstance(value, bool)


class ChangedAttributes:
    """Of `root` and its parts. Made at `prepare`.

    Args:
        root: A sampler, stream or collator, or a tuple of them.
        skip: An object that is none of its parts, such as a sampler's dataset.
        declared: Whether the parts' own `state_dict`s are captured too.
        limit: How much is saved.
        skip_types: Classes whose objects someone else follows.
    """

    def __init__(
        self,
        root: Any,
        skip: Any = None,
        declared: bool = False,
        limit: Limit = FOR_EACH_PASS,
        skip_types: tuple[type, ...] = (),
    ) -> None:
        self._root = root
        self._skip = skip
        self._limit = limit
        self.generators = Generators(self._parts())
        self.owners = parts_of(root, partial(_is_left_to_others, skip=skip, skip_types=skip_types))
        self._stages = {path: stage_of(path, self.owners) for path in self.owners}
        self._declared = {
            path: Declared(each) for path, each in self.owners.items() if declared and declares_state(each)
        }
        self.were_restored = False
        self.withheld: list[Any] = []  # the generators that the latest capture has left out with their objects

        self._tracked: dict[Slot, Tracked] = {}
        self._room = limit.room  # that is left for copies of initial values
        self._note_initial(self._all())
        self._marks = {path: _glance(owner) for path, owner in self.owners.items()}
        may_open_files = any(type(owner).__module__ not in _STOCK_MODULES for owner in self.owners.values())
        self._open_before = open_files() if may_open_files else None
        self._is_reading = False  # whose turn it is
        self._was_read = False
        self._as_left: dict[Slot, int] | None = self._checksums(self._all())  # None once reading may have changed them
        self._touched: set[Tracked] = set()  # all that anyone has been seen to change
        self._examined: set[Tracked] = set()  # all that had ever changed by the latest thorough capture
        # What the script has set lately, each with a copy once a pass has begun, because reading may change it too.
        self._kept: dict[Tracked, Attributes | None] = {}
        self._set_between_passes: set[Tracked] = set()
        self._set_in_saved_run: set[Slot] = set()  # by its script

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._news()  # In a copy, every value has a new identity.

    def _parts(self) -> Owners:
        return parts_of(self._root, lambda value: value is self._skip)

    def _at(self, slot: Slot) -> Tracked:
        if slot not in self._tracked:
            self._tracked[slot] = Tracked(slot, self.owners[slot[0]], self._stages[slot[0]], self._limit)
        return self._tracked[slot]

    def _all(self) -> set[Tracked]:
        """Those that there were at `prepare`, and those that there are."""
        present = {self._at((path, name)) for path, owner in self.owners.items() for name in own_attributes_of(owner)}
        return present | {each for each in self._tracked.values() if each.initial}

    def _whole(self, paths: Iterable[str]) -> set[str]:
        """These objects, and all that stand or fall with them."""
        stages = set(map(self._stages.get, paths))
        return {path for path, stage in self._stages.items() if stage in stages}

    def _note_initial(self, attributes: set[Tracked]) -> None:
        for each in sorted(attributes, key=_SLOT):
            self._room = each.note_initial(self._room)

    def _checksums(self, attributes: set[Tracked]) -> dict[Slot, int]:
        return {each.slot: each.measure().checksum for each in attributes}

    def _changes(self, among: set[Tracked]) -> list[Change]:
        changes = (each.change(self._was_read) for each in sorted(among, key=_SLOT) if each.is_state)
        return list(filter(None, changes))

    # Whose turn it is

    def _news(self) -> set[Tracked]:
        """The attributes that have changed since the latest glance. They are put down to nobody."""
        changed: set[Tracked] = set()
        for path, owner in self.owners.items():
            before = self._marks[path]
            now = self._marks[path] = _glance(owner)
            if now != before:
                changed.update(self._at((path, name)) for name, _ in now.items() ^ before.items())
        return changed

    def _look(self) -> set[Tracked]:
        """Put the news down to whoever's turn it is. Returns the script's."""
        changed = self._news()
        if not changed:
            return changed
        if not self._is_reading:
            return self._note_as_the_scripts(changed)
        self._note_as_readings(changed)
        return set()

    def _credit(self, changed: set[Tracked], by_script: Collection[Tracked] = ()) -> None:
        """The rest is the doing of reading."""
        self._touched |= changed
        for each in changed:
            if each in by_script:
                each.by_script = True
            else:
                each.by_reading = True

    def _note_as_readings(self, changed: set[Tracked]) -> None:
        self._credit(changed)
        for each in changed:
            each.numbers = each.numbers.after(each.value, self._open_before)

    def _note_as_the_scripts(self, changed: set[Tracked]) -> set[Tracked]:
        scripts = {each for each in changed if each.name != EPOCH}
        self._credit(changed, scripts)
        self._kept |= dict.fromkeys(scripts)
        return scripts

    def _note_open_files(self) -> None:
        if self._open_before is not None:
            self._open_before = open_files()

    def begin_reading(self) -> None:
        """A pass begins. Changes are the loader's own doing until the end of its first `read`, or `end_reading`."""
        self._notice_the_script()
        self._kept = {each: copy or copy_of(each, self._limit.room) for each, copy in self._kept.items()}
        self._as_left = None
        self._is_reading = True
        self._was_read = True
        self._note_open_files()

    def end_reading(self) -> None:
        self._look()
        self._is_reading = False

    def read(self, function: Callable[..., T], *args: Any) -> T:
        """Call the script's objects on the loader's behalf."""
        if not self.owners:
            return function(*args)
        self._look()
        self._is_reading = True
        try:
            return function(*args)
        finally:
            self.end_reading()

    def tell_epoch(self, set_epoch: Callable[..., None], *args: Any) -> None:
        """Like `read`, for the call that comes between two passes."""
        self._set_between_passes |= self._look()
        if any(hasattr(owner, "set_epoch") for owner in self.owners.values()):
            self._note_open_files()
        set_epoch(*args)
        changed = self._news()
        self._note_as_readings(changed)
        self._accept(changed)

    def begin_in_worker(self) -> None:
        """What a `worker_init_fn` has done is part of building the objects. It is done again in a resumed run."""
        if not self._was_read:
            changed = self._news()
            self._note_initial(changed)
            self._accept(changed)

    def _accept(self, changed: set[Tracked]) -> None:
        """These are not the script's doing."""
        if self._as_left is not None:
            self._as_left |= self._checksums(changed)

    def _notice_the_script(self) -> None:
        """Between passes. Until the first one begins, checksums show what a glance would miss."""
        self._set_between_passes |= self._look()
        if self._as_left is not None:
            now = self._checksums(self._all())
            missed = {self._at(slot) for slot, _ in now.items() - self._as_left.items()}
            self._set_between_passes |= self._note_as_the_scripts(missed)
            self._as_left = now

    def forget_the_script(self) -> None:
        """At a load, or at a pass that has nothing to do with one: what the script had set before is history."""
        if self._as_left is None:
            self._look()
            self._kept = {}
            self._set_between_passes = set()

    @property
    def set_by_script(self) -> set[Slot]:
        """What the script has set outside of a pass, and may have told a sampler or a stream where to start by."""
        self._notice_the_script()
        return {each.slot for each in self._set_between_passes if self._may_override(each)}

    def _may_override(self, attribute: Tracked) -> bool:
        value = attribute.value
        is_feedback = attribute.slot in self._set_in_saved_run and isinstance(value, MUTABLE)  # each sample's loss, say
        is_epoch = attribute.name.endswith(EPOCH) and hasattr(attribute.owner, "set_epoch")
        return attribute.is_state and not (is_feedback or is_epoch or is_generator(value))

    def are_set_unlike(self, start: Attributes | None) -> bool:
        """Whether the script has set such a value otherwise than the saved run's had, as its epoch began."""
        saved = {slot: value for slot, value in start.values.items() if slot in start.by_script} if start else {}
        now = {slot: measure(self._at(slot).value) for slot in self.set_by_script}
        return any(slot not in saved or measure(saved[slot]) != now[slot] for slot in now)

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
        return is_stage(self.owners[path]) or any(each.path == path and each.by_reading for each in self._touched)

    @property
    def have_changed(self) -> bool:
        """As far as is known without a thorough capture."""
        return bool(self._examined or self._touched)

    def capture_values(self, thorough: bool = True) -> Attributes:
        """Unless it is `thorough`, it searches all attributes only when one more has been seen to change."""
        self._look()
        thorough = thorough or not self._touched <= self._examined
        changes = self._changes(self._all() if thorough else self._examined)
        if thorough:
            self._examined.update(self._touched, (change.attribute for change in changes))
            self.generators.look_again(self._parts())
        self.withheld = []
        if not changes:
            return Attributes()
        declared = [self._stages[path] for path in self._declared]
        saved, unsavable = record(changes, self._tracked.values(), self._limit.room, declared)
        if unsavable:
            self.withheld = generators_lost_with(unsavable, changes, self.generators.found())
        return saved

    # Loading

    def restore(self, saved: Attributes, leave: Collection[Any] = (), for_its_epoch: bool = False) -> None:
        """Merge `saved` in. Another call undoes the reading since.

        Args:
            saved: What `capture` has given, in this run or the saved one.
            leave: Objects that restore themselves.
            for_its_epoch: Whether its epoch goes on now, so that what the script had set for that is restored too.
        """
        self.were_restored = True
        self._notice_the_script()
        registered = {path for path, owner in self.owners.items() if any(owner is each for each in leave)}
        untouched = self._started_otherwise(saved) | self._whole(registered)
        with_own_offset = {path for path, _ in self.set_by_script}
        to_load = saved.declared.keys() & self._declared.keys() - untouched - with_own_offset
        flags = {path: self._declared[path].flags() for path in to_load}
        for path in to_load:
            self._declared[path].owner.load_state_dict(saved.declared[path].thaw())
        self._credit(self._news())

        self._restore_values(saved, untouched | self._whole(saved.left_out), for_its_epoch)
        for path in to_load:
            self._declared[path].put_back_flags(flags[path], saved.declared[path].thaw())
        self._restore_generators(saved, untouched)
        self._news()
        self._is_reading = False
        self._as_left = self._checksums(self._all())

    def _started_otherwise(self, saved: Attributes) -> set[str]:
        """The paths of the objects that this run has built from other settings than the saved run."""
        paths = self.generators.reseeded(saved.seeds)
        paths |= {slot[0] for slot in saved.starts.keys() - saved.by_script if self._began_otherwise(slot, saved)}
        with_state = {path for path, name in [*saved.values, *saved.orders, *saved.generators] if name != EPOCH}
        for path in paths & with_state & self.owners.keys():
            warn_inexact(
                f"This run's {type(self.owners[path]).__name__} has another seed or other contents than the "
                "saved run's. It is left as the script has made it, so its order does not go on from the checkpoint. "
                "Build it as before to resume exactly."
            )
        return paths | self._whole(paths)

    def _began_otherwise(self, slot: Slot, saved: Attributes) -> bool:
        return slot in self._tracked and self._tracked[slot].began_otherwise(saved.starts.get(slot, 0))

    def _held_in(self, saved: Attributes, untouched: set[str]) -> set[Tracked]:
        """The attributes that `saved` has a value for which holds in this run."""
        paths = self.owners.keys() - untouched
        slots = [slot for slot in [*saved.values, *saved.orders] if slot[0] in paths]
        return {self._at(slot) for slot in slots if not self._began_otherwise(slot, saved)}

    def _restore_values(self, saved: Attributes, untouched: set[str], with_the_scripts: bool) -> None:
        to_undo = [change for change in self._changes(self._all()) if self._is_to_undo(change, saved)]
        by_reading = [change for change in to_undo if not change.attribute.is_only_the_scripts]
        stuck = [change.attribute.path for change in by_reading if not change.attribute.can_undo(change)]
        untouched = untouched | self._whole(stuck)

        for change in to_undo if with_the_scripts else by_reading:
            if change.attribute.path not in untouched:
                change.attribute.undo(change)
        for each, copy in self._kept.items():
            if copy is not None and each.by_reading and each.path not in untouched:
                _put(copy, each)
        self._set_in_saved_run.update(saved.by_script)
        held = self._held_in(saved, untouched)
        self._set_values(saved, {each for each in held if with_the_scripts or each.slot not in saved.by_script})

    def _is_to_undo(self, change: Change, saved: Attributes) -> bool:
        """Whether it is a change that the saved run had not made, and that nothing else is going to overwrite."""
        slot = change.attribute.slot
        is_saved = slot in saved.values or slot in saved.orders or saved.generators.get(slot, EMPTY) != EMPTY
        is_declared_flag = slot[0] in self._declared and isinstance(change.value, bool)
        return not (is_saved or is_declared_flag or change.attribute in self._kept)

    def _set_values(self, saved: Attributes, attributes: set[Tracked]) -> None:
        """Apart from those that the script has set."""
        attributes = attributes - self._kept.keys()
        if not attributes:
            return
        for each in sorted(attributes, key=lambda each: (each.slot in saved.orders, each.slot)):
            _put(saved, each)
        self._news()
        self._credit(attributes, {each for each in attributes if each.slot in saved.by_script})

    def _restore_generators(self, saved: Attributes, untouched: set[str]) -> None:
        self.generators.look_again(self._parts())
        found = self.generators.found().keys()
        left_out = self._whole(saved.left_out)
        not_to_make = {slot for slot in saved.generators.keys() - found if slot[0] in left_out}
        left_alone = not_to_make | (found & {each.slot for each in self._kept})
        states = {slot: state for slot, state in saved.generators.items() if slot not in left_alone}
        self.generators.restore(states, untouched)

    # Reading an epoch again

    def rewind(self, start: Attributes) -> dict[Slot, int]:
        """Go back to `start`, to read an epoch again. Pass the result to `catch_up` afterwards."""
        self.restore(start, for_its_epoch=True)
        rewound = self._as_left or {}
        self.begin_reading()
        return rewound

    def _restorable(self, saved: Attributes) -> set[Tracked]:
        self._look()
        held = self._held_in(saved, self._started_otherwise(saved) | self._whole(saved.left_out))
        return {each for each in held if each.numbers is not Numbers.DESCRIPTORS}

    def catch_up(self, rewound: dict[Slot, int], saved: Attributes) -> None:
        """What reading again has not changed, someone else had: the script's loss weights, or another loader."""
        unchanged = {each for each in self._restorable(saved) if each.measure().checksum == rewound.get(each.slot, 0)}
        self._set_values(saved, unchanged)

    def overrule(self, saved: Attributes, counters: bool) -> None:
        """For a reading that has got exactly as far as the saved run's. What still differs, a nested pass had done."""
        numbers = [slot for slot, value in saved.values.items() if counters and _is_number(value)]
        slots = {*saved.orders, *numbers}
        self._set_values(saved, {each for each in self._restorable(saved) if each.slot in slots})
        self._restore_generators(saved, self._started_otherwise(saved))
        self._news()


def _put(saved: Attributes, attribute: Tracked) -> None:
    if attribute.slot in saved.values:
        attribute.put(saved.values[attribute.slot])
    elif attribute.slot in saved.orders:
        attribute.put_order(saved.orders[attribute.slot])
