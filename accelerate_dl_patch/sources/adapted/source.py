"""A loader of another library, iterated as it is and positioned through its adapter.

Such a loader shards, batches and prefetches by itself, so the patch sees only batches. A place is the library's latest
usable state, and the number of batches that were read since.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from ...checkpoint.decide import Resume
from ...checkpoint.layout import BY_THE_DATA, Layout
from ...checkpoint.position import InEpoch
from ...checkpoint.reshard.shards import cursor_of
from ...checkpoint.states import AdaptedCursor, AdaptedHistory, AdaptedPlace
from ...errors import IncompatibleError
from ...state import rng
from ...state.snapshot import Snapshot
from .. import epochs
from ..contract import OpenRequest, Reader, Sharding, Source, Traits
from ..replay import LOGGED_READS
from .adapter import LoaderAdapter
from .history import History, PassRecord
from .reader import AdaptedReader
from .resizable import ResizableAdapter


class AdaptedSource(Source):
    def __init__(self, adapter: LoaderAdapter, sharding: Sharding) -> None:
        self.loader = adapter.loader
        self.traits = Traits(seeks=adapter.has_state(), continues_after_break=adapter.continues)
        self.state_methods = adapter.state_methods
        self._adapter = adapter
        self._own_part = sharding.own_part
        self._history = History(adapter)
        self._settings = adapter.pipeline_settings()
        self._inherited = False

    def layout(self) -> Layout:
        loader = self.loader
        layout = Layout(
            kind=type(loader).__name__,
            batch_size=getattr(loader, "batch_size", None),
            workers=None if self._adapter.elastic else getattr(loader, "num_workers", None),
            length=None,
            elastic=self._adapter.elastic,
            settings=self._settings,
            state_may_hold_samples=self._adapter.state_may_hold_samples,
            label=type(getattr(loader, "dataset", loader)).__name__,
        )
        if self._own_part is None:
            return layout
        rank, world = self._own_part
        return replace(layout, mode=BY_THE_DATA, rank=rank, world=world)

    def epoch_samples(self) -> None:
        """The patch sees only batches."""

    def is_overridden_by_script(self, saved: InEpoch | None) -> bool:
        return False

    def set_epoch(self, epoch: int, reach: epochs.Reach) -> None:
        loader = self.loader
        if hasattr(loader, "set_epoch"):
            self._history.read(loader.set_epoch, epoch)
        elif type(self._adapter) is LoaderAdapter and hasattr(loader, "dataset"):  # Libraries count for themselves.
            self._history.read(epochs.set_epoch, loader, epoch, reach)

    def open(self, request: OpenRequest) -> Reader | None:
        if not request.reads:
            return None
        start: AdaptedHistory | None = request.start
        target = self._target(request)
        earlier_rng_state = request.cursor.rng_log if request.resume and request.resume.exact else ()
        log = rng.RngLog(LOGGED_READS * 2 + request.read_ahead, earlier_rng_state, self._history.read)
        set_epoch = partial(self.set_epoch, reach=request.reach)
        replay = partial(self._history.replay, epoch=request.epoch, set_epoch=set_epoch)
        reader = partial(AdaptedReader, self._adapter, self._history, request)
        if start is not None and target.is_end:
            # This rank was exhausted before the others. `restore` has set the next pass.
            return reader(start, target, log, PassRecord(request.epoch), replay)

        restores = start is not None or self._inherited
        start = start or self.carry_over()
        self._inherited = False
        launch = replay(start, target.snapshot) if restores else None
        return reader(start, target, log, self._history.begin(start, request.epoch), replay, launch)

    def _target(self, request: OpenRequest) -> AdaptedPlace:
        """Where the pass has to begin."""
        cursor: AdaptedCursor | None = request.cursor
        if request.seek and cursor is not None:
            if cursor.is_resharded and not cursor.place.is_end:
                return self._resized_place(cursor, request)
            return cursor.place
        if request.start is not None and request.start.origin is not None:
            return request.start.origin
        return AdaptedPlace()

    def _resized_place(self, cursor: AdaptedCursor, request: OpenRequest) -> AdaptedPlace:
        """A place in an epoch that began with other ranks, workers or batch sizes."""
        adapter = self._adapter
        assert isinstance(adapter, ResizableAdapter)  # `check` has seen to that.
        assert cursor.remainder is not None and request.resume is not None
        place = cursor.place
        if place.snapshot is not None:
            state = adapter.refitted(place.snapshot.thaw(), request.epoch)
            return place._replace(snapshot=Snapshot(state))
        # The draw is one from the epoch's start, and may be the same on all ranks and at every resume.
        seed = f"{rng.draw_seed(None)} {self.layout().rank} {request.epoch} {request.resume.position.step}"
        state = adapter.state_for(cursor.remainder, request.epoch, seed)
        return AdaptedPlace(snapshot=Snapshot(state))

    def check(self, resume: Resume) -> None:
        cursor = cursor_of(resume.position) if resume.position.is_mid_epoch else None
        remainder = cursor.remainder if cursor is not None and cursor.is_resharded else None
        if cursor is None or remainder is None:  # A rank that has nothing left to read has none either.
            return
        try:
            if not isinstance(self._adapter, ResizableAdapter):
                raise IncompatibleError("this loader cannot read a part of a shard")
            if cursor.place.snapshot is None and remainder.incompatibility:
                raise IncompatibleError(remainder.incompatibility)
            self._adapter.check(remainder)
        except IncompatibleError as error:
            raise IncompatibleError(f"the epoch began with other ranks, workers or batch sizes, and {error}") from error

    def carry_over(self) -> AdaptedHistory:
        loaded = None
        if self._history.is_blank and not self._inherited:
            loaded = self._adapter.loaded_state()
        history = self._history.capture()
        if loaded is None:
            return history
        return replace(history, between=Snapshot(loaded))

    def restore(self, resume: Resume, registered: Collection[Any], is_new_load: bool) -> None:
        if isinstance(resume.position.carry_over, AdaptedHistory):
            self._history.adopt(resume.position.carry_over)
            self._inherited = True

    def load_own_state(self, state: Any) -> None:
        """Take a state that the library has made."""
        between = Snapshot(state)
        self._adapter.restore(state)
        self._history.adopt(replace(self._history.capture(), between=between, passes=()))
        self._inherited = False
