"""Putting saved attributes back into objects that are the script's.

A load merges three versions of each: as prepared, as saved, and as it is now. If this run started from other values
than the saved one, or the script has set a value since, the script wins.

What the saved run's script had set is for this run's script to set again, which it may well do by adding to it. It is
restored only to go on with an epoch that depended on it, and only if the script has not touched it by then.
"""

from collections.abc import Collection

from ..messages import explain
from .changes import Attributes, Changes
from .generators import EMPTY, EPOCH, Generators
from .walk import Slot


class Merge:
    def __init__(self, changes: Changes, generators: Generators, declared: Collection[str]) -> None:
        """`declared` are the paths of the objects whose own `state_dict` is saved."""
        self._changes = changes
        self._owners = changes.owners
        self._baseline = changes.baseline
        self._authors = changes.authors
        self._generators = generators
        self._declared = declared
        self.set_in_saved_run: set[Slot] = set()  # by its script

    def started_otherwise(self, saved: Attributes) -> set[str]:
        """The paths of the objects that this run has built from other settings than the saved run."""
        paths = self._generators.reseeded(saved.seeds)
        paths |= {slot[0] for slot in saved.starts.keys() - saved.by_script if self._began_otherwise(slot, saved)}
        with_state = {slot[0] for slot in [*saved.slots, *saved.generators] if slot[1] != EPOCH}
        for path in paths & with_state & self._owners.keys():
            explain(
                f"This run's {type(self._owners[path]).__name__} has another seed or other contents than the "
                "saved run's. It is left as the script has made it, so its order does not go on from the checkpoint. "
                "Build it as before to resume exactly."
            )
        return paths | self._changes.whole(paths)

    def _began_otherwise(self, slot: Slot, saved: Attributes) -> bool:
        return self._baseline.began_otherwise(slot, saved.starts.get(slot))

    def restorable(self, saved: Attributes) -> set[Slot]:
        self._authors.look()
        paths = self._owners.keys() - self.started_otherwise(saved) - self._changes.whole(saved.left_out)
        slots = saved.slots - self._authors.descriptors.slots
        return {slot for slot in slots if slot[0] in paths and not self._began_otherwise(slot, saved)}

    def restore_values(self, saved: Attributes, untouched: set[str], with_the_scripts: bool) -> None:
        authors = self._authors
        present = self._changes.find()
        generators = {slot for slot, state in saved.generators.items() if state != EMPTY}
        to_reset = present.keys() - saved.slots - generators - authors.kept.keys()
        to_reset = {slot for slot in to_reset if not self._is_declared_flag(slot)}
        by_reading = {slot for slot in to_reset if not authors.is_only_the_scripts(slot)}
        stuck = [slot[0] for slot in by_reading if not self._baseline.can_reset(slot, present[slot])]
        paths = self._owners.keys() - untouched - self._changes.whole(stuck)

        for slot in to_reset if with_the_scripts else by_reading:
            if slot[0] in paths:
                self._baseline.reset(slot, present[slot])
                authors.descriptors.slots.discard(slot)
        for slot, copy in authors.kept.items():
            if copy is not None and slot in authors.by_reading and slot[0] in paths:
                self._put(copy, copy.slots)
        self.set_in_saved_run.update(saved.by_script)
        slots = saved.slots if with_the_scripts else saved.slots - set(saved.by_script)
        self.set_values(saved, {slot for slot in slots if slot[0] in paths and not self._began_otherwise(slot, saved)})

    def _is_declared_flag(self, slot: Slot) -> bool:
        return slot[0] in self._declared and isinstance(self._baseline.value_of(slot), bool)

    def restore_generators(self, saved: Attributes, untouched: set[str]) -> None:
        left_out = self._changes.whole(saved.left_out)
        found = self._generators.found()
        states = {slot: state for slot, state in saved.generators.items() if slot in found or slot[0] not in left_out}
        own = {slot for slot in self._authors.kept if slot in found}
        self._generators.restore({slot: state for slot, state in states.items() if slot not in own}, untouched)

    def set_values(self, saved: Attributes, slots: set[Slot]) -> None:
        """Apart from those that the script has set."""
        slots = slots - self._authors.kept.keys()
        if not slots:
            return
        self._put(saved, slots)
        self._authors.news()
        self._authors.by_script |= slots & set(saved.by_script)
        self._authors.by_reading |= slots - set(saved.by_script)

    def _put(self, saved: Attributes, slots: set[Slot]) -> None:
        for slot in slots & saved.values.keys():
            self._baseline.put(slot, saved.values[slot])
            self._authors.descriptors.note_restored(slot, saved.values[slot])
        for slot in slots & saved.orders.keys():
            self._baseline.put_order(slot, saved.orders[slot])
