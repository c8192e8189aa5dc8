"""The position of the last batch that a loader handed out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from ..errors import CheckpointError
from .encoding import decode, encode

FORMAT = 2
FORMAT_KEY = "accelerate_dl_patch_format"

_NAMES = {
    "kind": "kind of data",
    "mode": "way of spreading batches over ranks",
    "workers": "number of workers",
    "world": "world size",
    "batch_size": "batch size",
    "split_batches": "split_batches setting",
    "shares": "number of shares",
    "rank": "rank",
}
_SAME_DATASET = (
    "Resume with the dataset that it was taken on, or delete its dl_position_* files to start the data anew."
)
_RESIZED = ("world", "batch_size", "split_batches", "shares")


@dataclass(frozen=True)
class Position:
    epoch: int
    step: int = 0  # steps of `epoch` that were handed out
    finished: bool = False  # whether the last of them ended the epoch
    samples: int | None = None  # of `epoch`, as far as this rank knows
    layout: dict[str, Any] | None = None  # None if stock Accelerate wrote the position
    carry: dict[str, Any] | None = None  # what later epochs inherit
    under_way: dict[str, Any] | None = None  # all that it takes to go on with `epoch`; None before it began

    @property
    def next_epoch(self) -> int:
        return self.epoch + self.finished

    def to_dict(self) -> dict[str, Any]:
        own = encode({field.name: getattr(self, field.name) for field in fields(self)})
        return {FORMAT_KEY: FORMAT, **own, "_num_yielded": self.step, "_iterator_finished": self.finished}

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> "Position":
        check_format(state[FORMAT_KEY])
        try:
            position = cls(**{field.name: decode(state[field.name]) for field in fields(cls)})
            if state[FORMAT_KEY] == 1:
                _migrate_format_1(position)
            if type(position.epoch) is not int or type(position.step) is not int or position.step < 0:
                raise ValueError(f"epoch {position.epoch!r}, step {position.step!r}")
        except Exception as error:
            raise CheckpointError(
                f"The loader's state is damaged ({type(error).__name__}: {error}). "
                "Pass what state_dict() returned, unchanged, or use an earlier checkpoint."
            ) from error
        return position

    def differences(self, layout: Mapping[str, Any]) -> list[str]:
        return [key for key in _NAMES if self.layout is not None and self.layout[key] != layout[key]]

    def is_resized(self, layout: Mapping[str, Any]) -> bool:
        return any(key in _RESIZED for key in self.differences(layout))

    def check_length(self, length: Any, others: Iterator[Any]) -> None:
        """Raises unless the saved length is the present one, or another that the dataset can have at this position."""
        if self.layout is not None and self.layout["length"] != length and self.layout["length"] not in others:
            change = f"the dataset length was {self.layout['length']} and is {length}"
            raise CheckpointError(f"The checkpoint does not fit this loader: {change}. {_SAME_DATASET}")

    def fitted(self, layout: Mapping[str, Any]) -> "Position":
        """This position for a loader with `layout`. Raises unless that loader can go on without loss."""
        if self.layout is None:
            return self
        mid_epoch = self.step > 0 and not self.finished
        differences = self.differences(layout)
        refused = [key for key in differences if not _may_differ(key, self.layout, layout, mid_epoch)]
        if refused:
            refused = [key for key in refused if key not in ("shares", "rank")] or refused
            changes = ", ".join(f"the {_NAMES[key]} was {self.layout[key]} and is {layout[key]}" for key in refused)
            raise CheckpointError(f"The checkpoint does not fit this loader: {changes}. {_remedy(refused[0])}")
        if mid_epoch:
            _check_settings(self.layout.get("settings", {}), layout.get("settings", {}))
        if mid_epoch or not differences:
            return self
        return replace(self, under_way=None, step=self.step if self.finished else 0)


def _migrate_format_1(position: Position) -> None:
    """It held less of the history of another library's loader."""
    for history in (position.carry, position.under_way and position.under_way["start"]):
        if history and "between" in history:
            history.update(passes=(), generator=None)


def _check_settings(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if changes := [f"{name} {was} became {now[name]}" for name, was in saved.items() if now.get(name, was) != was]:
        raise CheckpointError(
            f"The checkpoint does not fit this loader's pipeline: {', '.join(changes)}. Its position counts batches, "
            "so resume with the checkpoint's settings."
        )


def _may_differ(key: str, saved: Mapping[str, Any], now: Mapping[str, Any], mid_epoch: bool) -> bool:
    if key == "kind":
        return False
    if not mid_epoch and now["kind"] in ("indexed", "stream"):
        return True
    if key == "mode":
        return saved["elastic"] and now["elastic"] and "dispatched" not in (saved["mode"], now["mode"])
    if key == "workers":
        return now["kind"] == "indexed"
    if key == "rank" and now["mode"] == "dispatched":
        return now["rank"] > 0
    return bool(saved["elastic"] and now["elastic"]) or (key == "rank" and saved["shares"] > 1)


def _remedy(key: str) -> str:
    if key == "kind":
        return _SAME_DATASET
    if key == "workers":
        return "Each worker reads its own part of a stream, so resume with the same num_workers."
    if key == "rank":
        return "Save and load the loader's state on every rank, each in a file of its own."
    return (
        "Each rank holds a position in its own part of this data, and those cannot be dealt out anew. "
        "Resume with the checkpoint's settings; a dispatched stream or a map-style dataset could change them."
    )


def check_format(version: Any) -> None:
    if type(version) is not int or version > FORMAT:
        raise CheckpointError(
            f"The checkpoint has format {version}, newer than the {FORMAT} that this release reads. "
            "Upgrade accelerate_dl_patch."
        )
