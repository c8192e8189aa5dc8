"""Which step of an old pipeline is which of the new one, what has changed between them, and what cannot change.

Maps and filters may come and go, and so may mixtures and their members. All other steps are *anchors*: they have to be
there in both pipelines, in the same order.
"""

from collections import Counter
from difflib import SequenceMatcher

from ....errors import IncompatibleError
from .outline import CARRIED, FILTER, MAP, MIXTURE, PASSAGE, REBATCH, SHARDS, SHUFFLE, SOURCE, STRIDE, Outline

_FUNCTIONS = (MAP, FILTER)
_IN_A_CHAIN = (*_FUNCTIONS, REBATCH, PASSAGE, CARRIED)
_MOST_LISTED = 8
_WAYS_TO_KNOW_A_SOURCE = 3  # the first of its `marks`


def as_built(outline: Outline) -> Outline:
    """Without the steps on top that an earlier edit has added."""
    return as_built(outline.child) if outline.is_added else outline


class Pairing:
    """Making one raises `IncompatibleError` if the old pipeline's state cannot be carried over."""

    def __init__(self, old: Outline, new: Outline) -> None:
        self.new_of: dict[Outline, Outline] = {}  # for the old functions and anchors that are still there
        self.changes: list[str] = []  # in words for the user
        self.added_functions: set[Outline] = set()
        self.changes_maps = False  # whether one is added or removed
        self._pair(old, new)
        self.drops_sources = any(source not in self.new_of for source in old.sources())
        self.old_of = {new: old for old, new in self.new_of.items()}

    def is_unchanged(self, old: Outline, new: Outline) -> bool:
        """Whether the old step's state fits the new one, given the steps that the patch has added."""
        old = as_built(old)
        is_paired = self.new_of.get(old) is new or (old.kind in (REBATCH, PASSAGE) and old.kind == new.kind)
        if not is_paired or old.settings != new.settings or len(old.children) != len(new.children):
            return False
        return all(map(self.is_unchanged, old.children, new.children))

    def member_for(self, mixture: Outline, other: Outline) -> int | None:
        """In a mixture that only one of the pipelines has: the member that `other`, a step of the other, stands for."""
        wanted = set(other.sources())
        counterpart = self.new_of | self.old_of
        members = enumerate(mixture.children)
        return next((place for place, member in members if wanted & set(map(counterpart.get, member.sources()))), None)

    def _note(self, change: str) -> None:
        if change not in self.changes:  # A shuffle has the same steps once for each of its files.
            self.changes.append(change)

    def _pair(self, old: Outline, new: Outline) -> None:
        old_chain, old = _chain(old)
        new_chain, new = _chain(new)
        while (old.kind == MIXTURE) != (new.kind == MIXTURE):
            if old.kind == MIXTURE:
                more, old = _chain(self._only_member(old, new, "dropped"))
                old_chain += more
            else:
                more, new = _chain(self._only_member(new, old, "added"))
                new_chain += more
        self._pair_functions(old_chain, new_chain)
        self._pair_anchors(old, new)
        for before in old_chain:
            if before.settings["takes_tables"] and not self.is_unchanged(before, self.new_of.get(before, new)):
                raise IncompatibleError(f"the {_named(before)} works on tables, and it or a step before it has changed")

    def _only_member(self, mixture: Outline, other: Outline, fate: str) -> Outline:
        kept = _members_in_common(mixture.children, [other])
        if not kept:
            before = mixture if fate == "dropped" else other
            raise IncompatibleError(f"the stream had read {listed(before.sources())}, and has none of that any more")
        (place,) = kept
        for member in mixture.children[:place] + mixture.children[place + 1 :]:
            self._note(f"{listed(member.sources())} is {fate}")
        return mixture.children[place]

    def _pair_functions(self, old: list[Outline], new: list[Outline]) -> None:
        """By their code. Where that has been edited, by their kinds."""
        if [each.kind for each in old] == [each.kind for each in new] and not _are_reordered(old, new):
            self.new_of.update(zip(old, new, strict=True))
        else:
            self._align(old, new, by_code=True)
        paired = set(self.new_of.values())
        for each in old:
            if each not in self.new_of:
                self._note(f"the {_named(each)} is removed")
                self.changes_maps |= each.kind == MAP
            elif each.settings != self.new_of[each].settings:
                self._note(f"the {_named(each)} has other settings")
        for each in new:
            if each not in paired and each.settings["with_indices"]:
                raise IncompatibleError(f"the {_named(each)} is added, and the indices that it takes are not known")
            if each not in paired:
                self._note(f"the {_named(each)} is added")
                self.added_functions.add(each)
                self.changes_maps |= each.kind == MAP

    def _align(self, old: list[Outline], new: list[Outline], by_code: bool) -> None:
        before, now = ([(each.kind, each.marks[0] if by_code else each.label) for each in side] for side in (old, new))
        for verdict, start, stop, new_start, new_stop in SequenceMatcher(None, before, now).get_opcodes():
            if verdict == "equal":
                self.new_of.update(zip(old[start:stop], new[new_start:new_stop], strict=True))
            elif verdict == "replace" and by_code:
                self._align(old[start:stop], new[new_start:new_stop], by_code=False)

    def _pair_anchors(self, old: Outline, new: Outline) -> None:
        if old.kind != new.kind:
            raise IncompatibleError(f"the pipeline had a {_named(old)} where it has a {_named(new)}")
        self.new_of[old] = new
        if old.kind == MIXTURE:
            return self._pair_members(old, new)
        if old.kind == SOURCE and old.shards != new.shards:
            raise IncompatibleError(f"the dataset length was {old.shards} shards and is {new.shards} shards")
        if len(old.children) != len(new.children):
            raise IncompatibleError(f"a {_named(old)} had {len(old.children)} parts and has {len(new.children)}")
        if old.settings != new.settings:
            if old.kind in (SHARDS, STRIDE):
                raise IncompatibleError(f"a {_named(old)} was made with {old.settings} and is with {new.settings}")
            self._note(f"the {_named(old)} has other settings")
        for before, now in zip(old.children, new.children, strict=True):
            self._pair(before, now)
        return None

    def _pair_members(self, old: Outline, new: Outline) -> None:
        kept = _members_in_common(old.children, new.children)
        if not kept and len(old.children) == len(new.children):  # Nothing tells them apart, or all have been renamed.
            kept = {place: place for place in range(len(old.children))}
        for place, member in enumerate(old.children):
            if place in kept:
                self._pair(member, new.children[kept[place]])
            else:
                self._note(f"{listed(member.sources())} is dropped")
        for place, member in enumerate(new.children):
            if place not in kept.values():
                self._note(f"{listed(member.sources())} is added")
        if list(kept.values()) != sorted(kept.values()):
            self._note("the sources have another order")
        if (before := old.settings.get("weights")) != (now := new.settings.get("weights")):
            self._note(f"the weights were {_rounded(before)} and are {_rounded(now)}")
        elif old.settings != new.settings:
            self._note("the mixture has another stopping strategy")


def _chain(outline: Outline) -> tuple[list[Outline], Outline]:
    """The maps and filters from here down, and the anchor or the mixture that they read from."""
    functions = []
    while outline.kind in _IN_A_CHAIN:
        functions += [outline] if outline.kind in _FUNCTIONS else []
        outline = outline.child
    return functions, outline


def _are_reordered(old: list[Outline], new: list[Outline]) -> bool:
    """Whether a function is in both chains, but in different places. Else each has at most been edited."""
    before, now = ([each.marks for each in chain] for chain in (old, new))
    return any(mark != other and mark in now for mark, other in zip(before, now, strict=True))


def _members_in_common(old: list[Outline], new: list[Outline]) -> dict[int, int]:
    """For each old member that reads a source of a new one, the place of that. They are known by their files.

    Files may have moved, so a name counts too where the path does not match, unless two sources share that name.
    """
    kept: dict[int, int] = {}
    for way in range(_WAYS_TO_KNOW_A_SOURCE):
        before, now = ([{each.marks[way] for each in member.sources()} for member in side] for side in (old, new))
        counts = [Counter(mark for marks in side for mark in marks) for side in (before, now)]
        shared = {mark for count in counts for mark, times in count.items() if times > 1} if way else set()
        for place, marks in enumerate(before):
            free = (other for other in range(len(new)) if other not in kept.values())
            match = next((other for other in free if marks & now[other] - shared), None)
            if place not in kept and match is not None:
                kept[place] = match
    _check_not_regrouped(old, new, kept)
    return dict(sorted(kept.items()))


def _check_not_regrouped(old: list[Outline], new: list[Outline], kept: dict[int, int]) -> None:
    """A source that has moved to another member would be taken for a new one."""
    before, now = ([{each.marks[0] for each in member.sources()} for member in side] for side in (old, new))
    followed = {mark for place, other in kept.items() for mark in before[place] & now[other]}
    if moved := set().union(*before) & set().union(*now) - followed:
        source = next(each for member in old for each in member.sources() if each.marks[0] in moved)
        raise IncompatibleError(f"{source.label} has moved into or out of a nested mixture")


def _named(outline: Outline) -> str:
    if outline.kind in _FUNCTIONS:
        return f"{outline.kind} {outline.label}"
    return {SHARDS: SHUFFLE, STRIDE: "split by rows"}.get(outline.kind, outline.kind)


def listed(sources: list[Outline]) -> str:
    labels = list(dict.fromkeys(each.label for each in sources))
    return ", ".join(labels[:_MOST_LISTED]) + (" and others" if len(labels) > _MOST_LISTED else "")


def _rounded(weights: list[float] | None) -> str:
    return "none" if weights is None else "/".join(f"{weight:.3g}" for weight in weights)
