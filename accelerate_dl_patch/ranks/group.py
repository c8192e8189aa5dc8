"""The ranks that do a job together, such as loading a checkpoint: all of them, or this one alone."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from . import wire
from .failure import Failure
from .rendezvous import Call, Combine, Rendezvous, first_true, script_rendezvous
from .transport import Messenger, connected_if_possible

T = TypeVar("T")


class Group:
    def __init__(self, rendezvous: Rendezvous | None = None, purpose: str = "") -> None:
        """Without arguments, this rank alone."""
        self._rendezvous = rendezvous
        self._purpose = purpose
        self.everyone = rendezvous is not None
        self.place = 0 if rendezvous is None else rendezvous.rank  # this rank's, in what `gather` returns

    @classmethod
    def of_all(cls, purpose: str) -> "Group":
        """For a call that all ranks make on stock too. `purpose` completes "Rank 1 did not ..."."""
        return cls(script_rendezvous(all_are_here=True), purpose)

    @classmethod
    def of_those_who_come(cls, call: Call) -> "Group":
        """For a call that one rank may make alone."""
        rendezvous = script_rendezvous()
        if rendezvous is None or rendezvous.invite(call) is None:
            return cls()
        return cls(rendezvous, call.purpose)

    def combine(self, value: Any, combine: Combine) -> Any:
        """What `combine` makes of all ranks' values. Only one rank runs it, and only the result goes to the rest."""
        if self._rendezvous is None:
            return combine([value])
        return self._rendezvous.require(self._purpose, value, combine)

    def gather(self, value: T) -> list[T]:
        return self.combine(value, list)

    def wait(self) -> None:
        self.combine(None, len)

    def attempt(self, job: Callable[[], T]) -> T:
        """The result of `job`. If it raises on one rank, it does on all."""
        if not self.everyone:
            return job()
        try:
            result = job()
        except Exception as error:
            self.combine(Failure(error, self.place), first_true)
            raise
        if (failure := self.combine(None, first_true)) is not None:
            failure.reraise()
        return result

    def fetch(self, senders: Mapping[T, int], read: Callable[[T], bytes]) -> dict[T, bytes]:
        """Get each name in `senders` from the rank that it gives, on which `read` is called. All have to call this."""
        wanted = self.gather(senders)
        transfers = [(name, sender, receiver) for receiver, own in enumerate(wanted) for name, sender in own.items()]
        if not transfers:
            return {}
        assert self._rendezvous is not None
        transport = connected_if_possible(self._rendezvous)
        messenger = None if transport is None else Messenger(transport)
        received = {}
        # All ranks go through the transfers in one order, so no two can wait for each other.
        for name, sender, receiver in transfers:
            content = self._attempt_alone(read, name) if sender == self.place else None
            if messenger is None:
                content = self.combine(content, first_true)
            elif sender == self.place:
                messenger.send([(receiver, wire.Message(content))])
            elif receiver == self.place:
                content = messenger.receive(sender)
            if receiver == self.place:
                received[name] = content or b""
        return received

    @staticmethod
    def _attempt_alone(read: Callable[[T], bytes], name: T) -> bytes:
        """The receiver finds an empty file damaged, and says so."""
        try:
            return read(name)
        except OSError:
            return b""
