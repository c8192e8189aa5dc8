"""Snapshots that nothing can change afterwards, and whose big parts cross a process boundary only once."""

import copyreg
import io
import pickle
import uuid
from collections import ChainMap
from typing import Any

from ..errors import CheckpointError


def _part(index: int) -> "Frozen":
    raise AssertionError("only a name in a snapshot; Frozen.thaw resolves it")


class _Thawer(pickle.Unpickler):
    parts: list["Frozen"]

    def find_class(self, module: str, name: str) -> Any:
        return self.parts.__getitem__ if (module, name) == (__name__, "_part") else super().find_class(module, name)


class Frozen:
    """A value as it was when this was made. Copies share it, and so does a `Frozen` that contains it.

    The pickle inside never reaches a checkpoint: `checkpoint.encoding` thaws it first.
    """

    def __init__(self, value: Any) -> None:
        self.key = uuid.uuid4().int
        self.parts: list[Any] = []
        self._problem = ""
        stream = io.BytesIO()
        pickler = pickle.Pickler(stream, pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = ChainMap({Frozen: self._refer}, copyreg.dispatch_table)  # type: ignore[arg-type]
        try:
            pickler.dump(value)
        except Exception as error:  # A run that never saves must not fail over this.
            self._problem = f"{type(error).__name__}: {error}"
        self._pickled = stream.getvalue()

    def _refer(self, part: "Frozen") -> tuple[Any, ...]:
        self.parts.append(part)
        return _part, (len(self.parts) - 1,)

    def __deepcopy__(self, memo: object) -> "Frozen":
        return self

    @property
    def is_whole(self) -> bool:
        return not self._problem

    def thaw(self) -> Any:
        if self._problem:
            raise CheckpointError(
                f"The dataset's state cannot be pickled ({self._problem}). "
                "Keep open files, locks and lambdas out of its state_dict() and out of shuffle buffers."
            )
        thawer = _Thawer(io.BytesIO(self._pickled))
        thawer.parts = self.parts
        return thawer.load()

    def without(self, known: "Frozen | None") -> "Frozen":
        """A copy to send to someone who has `known`: parts that they share are cut down to their keys."""
        keys = {part.key for part in known.parts} if known else set()
        slim = object.__new__(Frozen)
        vars(slim).update(vars(self), parts=[part.key if part.key in keys else part for part in self.parts])
        return slim

    def rejoin(self, known: "Frozen | None") -> "Frozen":
        """Undo `without` at the receiving end."""
        parts = {part.key: part for part in known.parts} if known else {}
        self.parts = [parts[part] if isinstance(part, int) else part for part in self.parts]
        return self
