"""What the sharding and the dispatching loader have in common: the loop and the position."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from typing import Any

from accelerate.state import GradientState
from torch.utils.data import DataLoader, IterableDataset

from ..batches import guess_rows, to_device
from ..checkpoint import stock
from ..checkpoint.position import FORMAT_KEY, Position
from ..errors import CheckpointError
from ..messages import warn_once
from ..ranks.feed import Feed
from ..ranks.lookahead import Lookahead
from ..ranks.metrics import RealRows
from ..settings import settings
from ..sources.base import Source
from ..sources.indexed import IndexedSource
from ..sources.libraries import LoaderAdapter
from ..sources.native import NativeSource
from ..sources.stream import StreamSource
from .epoch import Epoch, Plan
from .facade import Facade, as_torchdata
from .progress import Progress, samples_per_step


class Loader(Facade):
    skip_batches: int
    _source: Source
    _first_step: int | None = None  # set by `skip_first_batches`
    _measures = True  # whether a stream may be asked for its length

    def _set_up(
        self, base: Any, stateful: bool, skip_batches: int, drop_last: bool, non_blocking: bool, iteration: int
    ) -> None:
        self.skip_batches, self._drop_last, self._non_blocking = skip_batches, drop_last, non_blocking
        self.use_stateful_dataloader = stateful or settings.stateful
        self.gradient_state = GradientState()
        self.end_of_dataloader, self.remainder = False, -1
        self._progress = Progress(iteration)
        self._read_from(base)

    def _read_from(self, base: DataLoader | LoaderAdapter) -> None:
        if isinstance(base, LoaderAdapter):
            self.base_dataloader, self._source = base.loader, NativeSource(base)
            return
        self.base_dataloader = base = as_torchdata(base) if self.use_stateful_dataloader else base
        streams = isinstance(base.dataset, IterableDataset)
        self._source = StreamSource(base, self._measures) if streams else IndexedSource(base)

    # What the two kinds of loader fill in.

    def _feed(self, lookahead: Lookahead, plan: Plan) -> Feed:
        raise NotImplementedError

    def _spread(self) -> dict[str, Any]:
        """The layout's "mode", "world", "rank" and "split_batches"."""
        raise NotImplementedError

    def _target_device(self) -> Any:
        raise NotImplementedError

    def _expected_remainder(self) -> int:
        return -1

    def _synchronize(self) -> None:
        """Before a new pass."""

    # The loop.

    def __iter__(self) -> Iterator[Any]:
        progress, source = self._progress, self._source
        first_step = self._first_step if self._first_step is not None else self.skip_batches or None
        if progress.take_empty_rest(first_step):
            return
        plan = progress.plan(first_step, self._layout, source.continues)
        previous = progress.latest
        goes_on = source.continues and previous is not None and not previous.finished
        feed = self._feed(previous.feed.lookahead if previous and goes_on else Lookahead(), plan)
        if plan.saved is None:
            self._synchronize()
        source.set_epoch(progress.iteration, asked=False)
        epoch = Epoch(progress.iteration, source, feed, plan)
        progress.open.append(epoch)
        self.begin()
        try:
            epoch.start()
            device, non_blocking = self._target_device(), self._non_blocking
            while not epoch.finished:
                step = epoch.rerun_step() if epoch.step < epoch.rerun_until else feed.step()
                if step is None:
                    epoch.finished = epoch.step > 0
                    progress.advance(epoch)
                    break
                batch, keep, last, remainder = step
                if device is not None:
                    batch = to_device(batch, device, non_blocking)
                epoch.step, epoch.keep, epoch.finished = epoch.step + 1, keep, last
                if progress.latest is not epoch:
                    progress.advance(epoch)
                if last:
                    self.end_of_dataloader, epoch.last_rows = True, guess_rows(batch)
                    self.remainder = self.remainder if remainder is None else remainder
                yield batch
        finally:
            if epoch.finished or not source.continues:
                feed.lookahead.close()
            progress.close(epoch)
            if progress.open and progress.latest is progress.open[-1]:
                self.end_of_dataloader = progress.latest.finished
            self.end()

    def begin(self) -> None:
        self.end_of_dataloader, self.remainder = False, self._expected_remainder()
        self.gradient_state._add_dataloader(self)

    def end(self) -> None:
        # A script may have reset Accelerate's state, or be exiting, by the time an abandoned loop is collected.
        with suppress(AttributeError, ValueError, TypeError):
            state = self.gradient_state
            # Stock removes every entry of a loader, also that of an outer loop over the same one.
            remaining = list(state.dataloader_references)
            del remaining[max(place for place, loader in enumerate(remaining) if loader is self)]
            state.dataloader_references = remaining
            if "active_dataloader" in vars(state):  # before it became a property
                state.active_dataloader = remaining[-1]

    def set_epoch(self, epoch: int) -> None:
        self._progress.iteration = epoch
        if not self._source.continues:
            self._progress.forget_look()
        self._source.set_epoch(epoch)

    @property
    def iteration(self) -> int:
        return self._progress.iteration

    @iteration.setter
    def iteration(self, epoch: int) -> None:
        self._progress.iteration = epoch

    def _whole_length(self) -> int:
        return len(self.base_dataloader)

    def __len__(self) -> int:
        whole, loaded = self._whole_length(), self._progress.loaded
        if self._first_step and loaded and loaded.samples and loaded.is_resized(layout := self._layout):
            per_step = samples_per_step(layout)
            return max(whole - (loaded.samples // per_step if per_step else self._first_step), 0)
        return max(whole - (self._first_step or 0), 0)

    def __bool__(self) -> bool:
        return not hasattr(self.base_dataloader, "__len__") or len(self) > 0

    def _real_rows(self) -> RealRows:
        epoch = self._progress.latest
        assert epoch is not None
        if epoch.last_rows is None:
            return RealRows(epoch.keep)
        layout = self._layout
        usual = (samples_per_step(layout) or 0) // layout["world"]
        return RealRows(epoch.keep, (usual, epoch.last_rows) if epoch.last_rows < usual else None)

    # The position.

    @property
    def _layout(self) -> dict[str, Any]:
        layout, spread = self._source.layout(), self._spread()
        by_rank = spread["mode"] == "sharded by the data" and not isinstance(self._source, NativeSource)
        return layout | spread | ({"elastic": False} if by_rank else {})

    def _mark(self) -> Callable[[], Position]:
        """The position as of now, worked out only when the result is called."""
        progress = self._progress
        if progress.latest is None and (loaded := progress.loaded) is not None:
            return lambda: loaded
        epoch = progress.resumable_pass(self._source.continues, self.gradient_state.in_dataloader and not progress.open)
        if epoch is None:
            fresh = Position(progress.iteration, layout=self._layout, carry=self._source.carry())
            return lambda: fresh
        fields = epoch.mark()
        return lambda: Position(**fields(), layout=self._layout, carry=self._source.carry())

    def state_dict(self) -> dict[str, Any]:
        """This rank's position after the last batch handed out. `torch.load(weights_only=True)` can read it back."""
        return self._mark()().to_dict()

    @property
    def dl_state_dict(self) -> dict[str, Any]:
        return self.state_dict()

    def __getattr__(self, name: str) -> Any:
        found, source = super().__getattr__(name), vars(self).get("_source")
        if not (isinstance(source, NativeSource) and name in source.adapter.state_methods):
            return found

        @wraps(found)
        def warning(*args: Any, **kwargs: Any) -> Any:
            if (latest := self._progress.latest) is not None and latest.feed.lookahead.items:
                warn_once(
                    f"The prepared loader has read ahead, so {name}() is off by those batches. Use "
                    "accelerator.save_state, or the prepared loader's state_dict() and load_state_dict()."
                )
            return found(*args, **kwargs)

        return warning

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration continue at a position from `state_dict`."""
        own_format = isinstance(state_dict, Mapping) and FORMAT_KEY in state_dict
        if not own_format and isinstance(self._source, NativeSource):
            self._source.load_own(state_dict)
        else:
            self._adopt(self._read_state(state_dict), continues=True)

    def _read_state(self, state: Mapping[str, Any]) -> Position:
        if isinstance(state, Mapping) and FORMAT_KEY in state:
            return self._fit(Position.from_dict(state))
        if isinstance(state, Mapping) and stock.is_stock_state(state):
            return stock.position_of(state, self.iteration, self._spread())
        found = f"a dict with the keys {list(state)}" if isinstance(state, Mapping) else type(state).__name__
        raise CheckpointError(f"load_state_dict takes what a prepared loader's state_dict() returned, not {found}.")

    def _fit(self, position: Position) -> Position:
        fitted = position.fitted(layout := self._layout)
        position.check_length(layout["length"], self._lengths_around(position.epoch))
        return fitted

    def _lengths_around(self, epoch: int) -> Iterator[Any]:
        """The dataset's length as `set_epoch` may make it for `epoch` or the one before."""
        for each in (epoch, max(epoch - 1, 0)):
            self._source.set_epoch(each)
            length = self._layout["length"]
            self._source.set_epoch(self.iteration)
            yield length

    def _adopt(self, position: Position, continues: bool) -> None:
        if position.carry is not None:
            self._source.inherit(position.carry, exact=not position.differences(self._layout))
        self._progress.load(position, continues)

    def _relabel(self, step: int) -> None:
        """Count the loaded position as `step`, for a caller that numbers steps differently."""
        assert self._progress.loaded is not None
        self._progress.loaded = replace(self._progress.loaded, step=step)

    def _starting_at(self, step: int) -> "Loader":
        view = object.__new__(type(self))
        vars(view).update(vars(self), _first_step=step, skip_batches=step, end_of_dataloader=False, remainder=-1)
        return view
