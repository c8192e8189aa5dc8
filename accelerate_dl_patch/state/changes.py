"""The attributes that have changed since `prepare`, as a checkpoint holds them, and which of them it can hold.

A stage is saved whole or not at all, together with the parts that hold things for it. Half of it can be worse than
none: the number of the shard that is cached, without the cache.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .generators import EPOCH, GeneratorStates, Seeds, is_generator
from .handles import Numbers, is_handle
from .snapshot import Snapshot
from .values import Change, Tracked, measure
from .walk import SCALARS, Slot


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

    def without(self, slots: Collection[Slot]) -> "Attributes":
        """A load then leaves the rest of their objects alone too."""
        return replace(
            self,
            values={slot: value for slot, value in self.values.items() if slot not in slots},
            orders={slot: order for slot, order in self.orders.items() if slot not in slots},
            left_out=(*self.left_out, *sorted({path for path, _ in slots})),
        )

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


def record(
    changes: list[Change], tracked: Iterable[Tracked], room: float, declared: Collection[str]
) -> tuple[Attributes, list[Tracked]]:
    """What can be saved of `changes`, and the attributes that keep the rest from it.

    Args:
        changes: In the order of their slots.
        tracked: All attributes of the same objects, changed or not.
        room: How many bytes may be saved.
        declared: The paths of the stages that have another way, a `state_dict`. Nothing is lost of those.
    """
    copies = _copies(changes, room)
    uncopied = [change.attribute for change in changes if change.attribute.slot not in copies]
    unsavable = [each for each in uncopied if not each.is_only_the_scripts]
    left_out = {each.stage for each in unsavable}
    without_the_scripts = {each.stage for each in uncopied}

    def is_stored(change: Change) -> bool:
        dropped = without_the_scripts if change.attribute.is_only_the_scripts else left_out
        return change.attribute.stage not in dropped and not is_generator(change.value)  # `Generators` has those.

    stored = {change.attribute.slot: change for change in changes if is_stored(change)}
    unsaved = [each for each in unsavable if each.stage not in declared]
    saved = Attributes(
        values={slot: copies[slot] for slot, change in stored.items() if change.order is None},
        orders={slot: change.order for slot, change in stored.items() if change.order is not None},
        starts=_starts_behind(stored, tracked),
        by_script=tuple(slot for slot, change in stored.items() if change.attribute.is_only_the_scripts),
        left_out=tuple(sorted({each.path for each in unsavable})),
        lost=tuple(f"{type(each.owner).__name__}.{each.name}" for each in unsaved if _is_a_loss(each.stage, changes)),
    )
    return saved, unsaved


def generators_lost_with(unsavable: list[Tracked], changes: list[Change], generators: dict[Slot, Any]) -> list[Any]:
    """Those from `prepare` go on if their object lacks only what it will build or open again."""
    stages = {each.stage for each in unsavable}
    replaced = {change.attribute.slot for change in changes if change.attribute.stage in stages}
    lacking = {each.path for each in unsavable if not (each.is_lazy or _is_opened(each))}
    return [generator for slot, generator in generators.items() if slot[0] in lacking or slot in replaced]


def copy_of(attribute: Tracked, room: float) -> Attributes:
    """One attribute as it is now, changed or not. Empty if that cannot be saved."""
    change = attribute.change(was_read=False) or Change(attribute, attribute.value, measure(attribute.value))
    if is_generator(change.value):
        return Attributes()
    copies = _copies([change], room)
    return Attributes(values=copies) if change.order is None else Attributes(orders=copies)


def _copies(changes: list[Change], room: float) -> dict[Slot, Any]:
    """Of those that can be saved, smallest first."""
    copies: dict[Slot, Any] = {}
    for change in sorted(changes, key=lambda change: change.measure.size):
        attribute, value, measured, order = change
        if measured.size > room or not measured.is_storable or _leads_outside(change):
            continue
        room -= measured.size
        if order is not None:
            copies[attribute.slot] = order
        elif type(value) in SCALARS or is_generator(value):
            copies[attribute.slot] = value
        elif (snapshot := Snapshot(value)).is_whole:
            copies[attribute.slot] = snapshot.thaw()
    return copies


def _leads_outside(change: Change) -> bool:
    """Text that is found only as reading goes may be a temporary folder, a token, or a list of today's files."""
    if change.measure.has_text and change.attribute.is_lazy:
        return not isinstance(change.value, dict) or measure(list(change.value.values())).has_text
    return change.attribute.numbers is Numbers.DESCRIPTORS


def _is_opened(attribute: Tracked) -> bool:
    if attribute.numbers is Numbers.DESCRIPTORS:
        return True
    value = attribute.value
    entries = value.values() if isinstance(value, dict) else value
    handles = [each for each in (entries if isinstance(value, (list, dict)) else [value]) if each is not None]
    return bool(handles) and all(map(is_handle, handles))


def _is_a_loss(stage: str, changes: list[Change]) -> bool:
    """Nothing is lost of a stage that has only opened files, because it will open them again."""
    in_stage = [change.attribute for change in changes if change.attribute.stage == stage]
    return not all(each.is_only_the_scripts or each.is_told_again or _is_opened(each) for each in in_stage)


def _starts_behind(stored: dict[Slot, Change], tracked: Iterable[Tracked]) -> dict[Slot, int]:
    """Of the attributes that the `stored` mean something else without: themselves, and what they may come from."""
    by_reading = [change for change in stored.values() if not change.attribute.is_only_the_scripts]
    moved = {change.attribute.path for change in by_reading}
    built = {each.path for each, value, _, _ in by_reading if each.is_lazy and type(value) not in SCALARS}
    starts = {}
    for each in tracked:
        if each.initial is None or each.name == EPOCH:
            continue
        is_its_list = each.path in moved and each.initial.entries
        is_its_setting = each.path in built and not each.initial.measure.has_text  # The data may be in another folder.
        if each.slot in stored or is_its_list or is_its_setting:
            starts[each.slot] = each.initial_checksum
    return {slot: checksum for slot, checksum in sorted(starts.items()) if checksum}
