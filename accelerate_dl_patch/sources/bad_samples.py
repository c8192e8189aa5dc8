"""Leaving out the samples that cannot be read, up to `apply(skip_errors=N)` of them in a run.

The run keeps a set of those samples, and not a count. So one that is read again counts once: in a later epoch, after a
resume, as padding, or by several ranks. Only a rank's training process has the set, and its workers report to it.
"""

import zlib
from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from torch._utils import ExceptionWrapper

from ..messages import logger
from ..process import process_rank
from ..settings import settings
from .faults import add_note, may_pass, summary_of

_NAMING = "The sample is"
_ADVICE = " To leave out such samples, call accelerate_dl_patch.apply(skip_errors=N)."


class BadSample(NamedTuple):
    key: int  # the same in every process and run
    name: str
    cause: str
    error: ExceptionWrapper  # as torch sends a worker's


class Tally:
    def __init__(self) -> None:
        self.keys: set[int] = set()
        # It tells the other ranks of some keys, and returns those that they have told of.
        self.exchange: Callable[[Collection[int]], Collection[int]] = lambda keys: ()
        self.is_in_worker = False
        self._unreported: deque[BadSample] = deque()  # in a worker, where a stream's threads may add to it

    def add(self, keys: Collection[int]) -> None:
        if new := set(keys) - self.keys:
            self.keys |= new.union(self.exchange(new))

    def leave_out(self, error: Exception, name: str, identity: object) -> None:
        """In the `except` block of a sample's error. Raises that, with the sample's name, unless it may be left out.

        The `repr` of `identity` tells the sample from all others.
        """
        if not may_leave_out(error):
            advice = "" if may_pass(error) or settings.skip_errors else _ADVICE
            add_note(error, f"{_NAMING} {name}.{advice}")
            raise error
        text = repr(identity).encode()
        key = zlib.crc32(text) << 31 ^ zlib.adler32(text)
        sample = BadSample(key, name, summary_of(error), ExceptionWrapper(where="in reading a sample"))
        if self.is_in_worker:
            self._unreported.append(sample)
            is_allowed = len({each.key for each in list(self._unreported)}) <= settings.skip_errors
        else:
            is_allowed = self._admits(sample)
        if not is_allowed:
            add_note(error, _one_too_many(name))
            raise error

    def take_report(self) -> list[BadSample]:
        """In a worker."""
        return [self._unreported.popleft() for _ in range(len(self._unreported))]

    def receive(self, report: list[BadSample]) -> None:
        for sample in report:
            if self._admits(sample):
                continue
            try:
                sample.error.reraise()
            except Exception as error:
                add_note(error, _one_too_many(sample.name))
                raise

    def _admits(self, sample: BadSample) -> bool:
        is_new = sample.key not in self.keys
        self.add([sample.key])
        if is_new and len(self.keys) > settings.skip_errors:
            self.keys.discard(sample.key)  # A checkpoint that is saved now must not let it pass.
            return False
        logger.warning(
            f"Rank {process_rank()} leaves out {sample.name} ({sample.cause}). The run has now left out "
            f"{len(self.keys)} of the {settings.skip_errors} samples that skip_errors allows."
        )
        return True


def may_leave_out(error: Exception) -> bool:
    """A lost connection or a lack of memory says nothing about the sample."""
    return settings.skip_errors > 0 and not may_pass(error) and not isinstance(error, MemoryError)


def is_named(error: BaseException) -> bool:
    return any(note.startswith(_NAMING) for note in getattr(error, "__notes__", ()))


def _one_too_many(name: str) -> str:
    return f"{_NAMING} {name}. It is one more than skip_errors={settings.skip_errors} allows in a run."


tally = Tally()
