"""Finding what has changed in some objects since `prepare`, and how much of that can be saved.

A stage is saved whole or not at all, together with the parts that hold things for it. Half of it can be worse than
none: the number of the shard that is cached, without the cache.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .authors import Authors
from .baseline import Baseline, Change
from .generators import EPOCH, GeneratorStates, Seeds, is_generator
from .handles import is_handle
from .snapshot import Snapshot
from .values import Limit, measure
from .walk import SCALARS, Owners, Slot, is_stage, stage_of


@dataclass(frozen=True)
class Attributes:
    values: dict[Slot, Any] = field(default_factory=dict)
    generators: GeneratorStates = field(default_factory=dict)
    orders: dict[Slot, np.ndarray] = field(default_factory=dict)  # of lists that were shuffled, as permutations
    declared: dict[str, Snapshot] = field(default_factory=dict)  # of the parts that have a `state_dict`
    starts: dict[Slot, int] = field(default_factory=dict)  # checksums of what the saved run began with
    seeds: Seeds = field(default_factory=dict)
    by_script: tuple[Slot, ...] = ()  # the values and orders that reading had no part in
    left_out: tuple[str, ...] = ()  # the paths of the objects that had changed, but are not saved
    lost: tuple[str, ...] = ()  # the attributes that were the reason, for a warning

    @property
    def slots(self) -> set[Slot]:
        return {*self.values, *self.orders}

    def only(self, slots: Collection[Slot]) -> "Attributes":
        return replace(
            self,
            values={slot: value for slot, value in self.values.items() if slot in slots},
            orders={slot: order for slot, order in self.orders.items() if slot in slots},
        )

    def without(self, slots: Collection[Slot]) -> "Attributes":
        """A load then leaves the rest of their objects alone too."""
        paths = sorted({path for path, _ in slots})
        return replace(self.only(self.slots - set(slots)), left_out=(*self.left_out, *paths))

    def for_any_rank(self) -> "Attributes":
        """Another rank starts from other values, which is no sign that the script wants something else."""
        return replace(self, starts={}, seeds={})

    def for_other_sizes(self) -> "Attributes":
        """An integer that differs is then no sign of another seed."""
        return replace(self, seeds={slot: seed for slot, seed in self.seeds.items() if slot in self.generators})

    def for_other_data(self) -> "Attributes":
        """Only the generators. Lists of indices, and places in them, would mean nothing."""
        changed = sorted({path for path, _ in self.slots})
        kept = Attributes(generators=self.generators, seeds=self.seeds, left_out=(*self.left_out, *changed))
        return kept.for_other_sizes()


class Changes:
    def __init__(self, owners: Owners, limit: Limit) -> None:
        self.owners = owners
        self.baseline = Baseline(owners, limit)
        self.authors = Authors(owners)
        self.was_read = False
        self._room = limit.room
        self._stages = {path for path, owner in owners.items() if is_stage(owner)}
        self._stage_of = {path: stage_of(path, owners) for path in owners}

    def whole(self, paths: Collection[str]) -> set[str]:
        """These objects, and all that stand or fall with them."""
        stages = {self._stage_of[path] for path in paths if path in self.owners}
        return {path for path, stage in self._stage_of.items() if stage in stages}

    def is_state(self, slot: Slot) -> bool:
        """What the script alone changes in a part that is no stage, such as `args`, is for the script to look after."""
        return slot[0] in self._stages or not self.authors.is_only_the_scripts(slot)

    def find(self, among: Collection[Slot] | None = None) -> dict[Slot, Change]:
        touched = self.authors.touched
        changes = {}
        for slot in sorted(filter(self.is_state, self.baseline.slots() if among is None else among)):
            change = self.baseline.change_of(slot, slot in touched, self.was_read)
            if change is not None:
                changes[slot] = change
        return changes

    def record(self, changes: dict[Slot, Change], declared: Collection[str]) -> tuple[Attributes, set[Slot]]:
        """What can be saved of `changes`, and the obstacles to the rest. The `declared` objects have another way."""
        by_stage: defaultdict[str, set[Slot]] = defaultdict(set)
        for slot in changes:
            by_stage[self._stage_of[slot[0]]].add(slot)
        copies = self._copies(changes)
        saved: set[Slot] = set()
        obstacles: set[Slot] = set()
        for slots in by_stage.values():
            by_reading = {slot for slot in slots if not self.authors.is_only_the_scripts(slot)}
            obstacles |= by_reading - copies.keys()
            if by_reading <= copies.keys():
                saved |= slots if slots <= copies.keys() else by_reading

        stored = sorted(slot for slot in saved if not is_generator(changes[slot].value))  # `Generators` has those.
        by_script = tuple(filter(self.authors.is_only_the_scripts, stored))
        unsaved = {slot for slot in obstacles if slot[0] not in self.whole(declared)}
        record = Attributes(
            values={slot: copies[slot] for slot in stored if changes[slot].order is None},
            orders={slot: copies[slot] for slot in stored if changes[slot].order is not None},
            starts=self._starts_behind(stored, changes),
            by_script=by_script,
            left_out=tuple(sorted({path for path, _ in obstacles})),
            lost=tuple(self._name(slot) for slot in sorted(unsaved) if self._is_a_loss(slot, changes)),
        )
        return record, unsaved

    def generators_lost_with(
        self, obstacles: set[Slot], changed: Collection[Slot], generators: Collection[Slot]
    ) -> set[Slot]:
        """Those from `prepare` go on if their object lacks only what it will build or open again."""
        paths = self.whole([path for path, _ in obstacles])
        lacking = {slot[0] for slot in obstacles if not (self.baseline.is_lazy(slot) or self._is_opened(slot))}
        return {slot for slot in generators if slot[0] in lacking or (slot[0] in paths and slot in changed)}

    def copy_of(self, slot: Slot) -> Attributes:
        """One attribute as it is now. Empty if that cannot be saved."""
        change = self.baseline.change_of(slot, was_touched=True, was_read=False)
        if change is None:
            value = self.baseline.value_of(slot)
            change = Change(value, measure(value))
        if is_generator(change.value):
            return Attributes()
        copies = self._copies({slot: change})
        return Attributes(values=copies) if change.order is None else Attributes(orders=copies)

    def _copies(self, changes: dict[Slot, Change]) -> dict[Slot, Any]:
        """Of those that can be saved."""
        copies: dict[Slot, Any] = {}
        room = self._room
        for slot, (value, measured, order) in sorted(changes.items(), key=lambda item: item[1].measure.size):
            if measured.size > room or not measured.is_storable or self._leads_outside(slot, changes[slot]):
                continue
            room -= measured.size
            if order is not None:
                copies[slot] = order
            elif type(value) in SCALARS or is_generator(value):
                copies[slot] = value
            elif (snapshot := Snapshot(value)).is_whole:
                copies[slot] = snapshot.thaw()
        return copies

    def _leads_outside(self, slot: Slot, change: Change) -> bool:
        """Text that is found only as reading goes may be a temporary folder, a token, or a list of today's files."""
        if change.measure.has_text and self.baseline.is_lazy(slot):
            return not isinstance(change.value, dict) or measure(list(change.value.values())).has_text
        return slot in self.authors.descriptors.slots

    def _is_opened(self, slot: Slot) -> bool:
        value = self.baseline.value_of(slot)
        entries = value.values() if isinstance(value, dict) else value
        handles = [each for each in (entries if isinstance(value, (list, dict)) else [value]) if each is not None]
        return slot in self.authors.descriptors.slots or (bool(handles) and all(map(is_handle, handles)))

    def _is_a_loss(self, obstacle: Slot, changes: dict[Slot, Change]) -> bool:
        """Nothing is lost of a stage that has only opened files, because it will open them again."""
        together = self.whole([obstacle[0]])
        for slot in changes:
            is_told_again = slot[1] == EPOCH and hasattr(self.owners[slot[0]], "set_epoch")
            is_by_reading = slot[0] in together and not self.authors.is_only_the_scripts(slot)
            if is_by_reading and not (is_told_again or self._is_opened(slot)):
                return True
        return False

    def _name(self, slot: Slot) -> str:
        return f"{type(self.owners[slot[0]]).__name__}.{slot[1]}"

    def _starts_behind(self, saved: list[Slot], changes: dict[Slot, Change]) -> dict[Slot, int]:
        """Of the attributes that `saved` mean something else without: themselves, and what they may come from."""
        baseline = self.baseline
        slots = set(saved)
        for slot in saved:
            if not self.authors.is_only_the_scripts(slot):
                is_built = baseline.is_lazy(slot) and type(changes[slot].value) not in SCALARS
                slots.update(baseline.settings_of(slot[0], only_lists=not is_built))
        starts = {slot: baseline.start_of(slot) for slot in sorted(slots) if slot[1] != EPOCH}
        return {slot: start for slot, start in starts.items() if start is not None}
